"""A branch's batch norm as a table of per-channel constants, and the gradients of its weights.

The kernels leave out a convolution's bias. Before batch statistics it moves the mean and nothing
else, and otherwise it is part of the table.
"""

from collections.abc import Mapping
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.planner.program import Program
from keras_fused.planner.sources import bias_table, table_for
from keras_fused.planner.units import Branch


class Normalizer:
    """Makes one branch's `table`, which stays `None` if the branch is a plain shortcut.

    Attributes:
        moments: Where the batch's moments are, by the node's values for them.
        fraction: If the statistics span replicas, this one's share of the rows.
        drift: Then also the mean of its rows less that of all, in deviations.
    """

    def __init__(self, program: Program, branch: Branch, values: Mapping[Value, Value]) -> None:
        self.program, self.branch, self.values = program, branch, values
        self.bias = values[branch.bias.bias] if branch.bias else None
        self.table: Value | None = None
        self.moments: dict[Value, Value] = {}
        self.fraction: Value | None = None
        self.drift: Value | None = None
        self.arguments: dict[str, Any] = {}
        self._poison: Value | None = None
        if norm := branch.norm:
            gamma = values[norm.gamma]
            if self.bias and norm.moments:
                # A bias that is not finite must still spoil what it would in stock.
                self._poison = program.call("poison", gamma.like(), x=self.bias)
                gamma = program.call("add", gamma.like(), x=gamma, y=self._poison)
            self.arguments = {"gamma": gamma, "beta": values[norm.beta], "epsilon": norm.epsilon}

    @property
    def takes_moments(self) -> bool:
        return bool(self.branch.norm and self.branch.norm.moments)

    def prepare(self, y: Value) -> None:
        """Makes the table that needs no pass over `y`, the convolution's output."""
        call, norm = self.program.call, self.branch.norm
        if norm:
            given = [self.values[x] for x in norm.statistics]
            frozen = norm.mode == "frozen"
            names = ("mean", "variance") if frozen else ("mean", "inv_std", "scale", "offset")
            operands = dict(zip(names, given, strict=False)) | self.arguments
            self.table = call(f"{norm.mode}_table", table_for(y), bias=self.bias, **operands)
        elif self.branch.conv:
            self.table = bias_table(self.program, y, self.bias)

    def measured(self, table: Value, like: Value) -> None:
        """Takes the table that a kernel made from this replica's rows, those of `like`."""
        norm, call, gamma = self.branch.norm, self.program.call, self.arguments["gamma"]
        assert norm
        assert norm.moments
        # Stock batch norm takes its statistics over all the shards of a JAX array.
        if norm.synchronized or self.program.split:
            rows, self.fraction, self.drift = gamma.like(()), gamma.like(()), gamma.like()
            shared = {"table": table.like(), "rows": rows}
            shared |= {"fraction": self.fraction, "drift": self.drift}
            table = call("synchronize", shared, table=table, like=like, **self.arguments)["table"]
            self.moments[norm.moments.rows] = rows
        found = {"mean": gamma.like(), "variance": gamma.like()}
        call("moments", found, table=table, bias=self.bias, poison=self._poison)
        self.moments |= {norm.moments.mean: found["mean"], norm.moments.variance: found["variance"]}
        self.table = table

    def shared(
        self, grad_gamma: Value, grad_beta: Value, drifts: bool = False
    ) -> tuple[Value, Value]:
        """Returns all replicas' sums, scaled for a kernel that divides by its own rows."""
        if not self.fraction:
            return grad_gamma, grad_beta
        results = {"grad_gamma": grad_gamma.like(), "grad_beta": grad_beta.like()}
        operands = {"grad_gamma": grad_gamma, "grad_beta": grad_beta, "fraction": self.fraction}
        self.program.call("share", results, **operands, drift=self.drift if drifts else None)
        return results["grad_gamma"], results["grad_beta"]

    def gradients(self, grad_gamma: Value, grad_beta: Value) -> dict[Value, Value]:
        """Returns the gradients of the branch's weights, but for its kernel."""
        norm, bias = self.branch.norm, self.branch.bias
        found = {norm.gamma: grad_gamma, norm.beta: grad_beta} if norm else {}
        if bias and norm and not self._poison:
            operands = {"table": self.table, "grad": grad_beta}
            found[bias.bias] = self.program.call("scaled", grad_beta.like(), **operands)
        elif bias:
            found[bias.bias] = self._poison or grad_beta
        return found
