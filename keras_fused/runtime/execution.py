"""Runs a plan: each region at its anchor's turn, and every other node as it was written."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from keras_fused import arguments, native, planner
from keras_fused.ir.nodes import Cast, Node, Norm, Value
from keras_fused.ir.plan import Plan, Region
from keras_fused.native import Tensor
from keras_fused.runtime import reference, regions
from keras_fused.runtime.computation import Computation
from keras_fused.runtime.statistics import moving_average, smallest_size
from keras_fused.runtime.target import current_target


def compute(computation: Computation, *outputs: Value) -> list[Tensor]:
    """Plans and runs what one of this package's own layers or ops has built."""
    graph = computation.graph(outputs)
    if not native.enabled():
        return execute(computation, Plan(graph, [], []), {})
    return execute(computation, planner.plan(graph, current_target(True, insist=True)), {})


def execute(
    computation: Computation,
    plan: Plan,
    inputs: Mapping[Value, Tensor],
    uncast: Callable[[Callable[[], Any]], Any] = lambda function: function(),
) -> list[Tensor]:
    """Returns the outputs of a plan's graph.

    Args:
        uncast: Calls a function where Keras does not cast the variables that it reads.
    """
    execution = _Execution(computation, plan, inputs, uncast)
    for node in plan.graph.nodes:
        execution.visit(node)
    return [execution.read(x) for x in plan.graph.outputs]


class _Execution:
    def __init__(
        self, computation: Computation, plan: Plan, inputs: Mapping[Value, Tensor], uncast: Any
    ) -> None:
        self.computation, self.owners, self.uncast = computation, dict(plan.owners), uncast
        self.values = reference.Values({**computation.constants, **inputs})
        self.done: set[Node] = set()

    def read(self, x: Value) -> Tensor:
        """A cast runs when it is first needed, since a stock layer casts its inputs by itself."""
        if x not in self.values:
            self.values[x] = ops.cast(self.read(self.computation.casts[x].input), x.dtype)
        return self.values[x]

    def visit(self, node: Node) -> None:
        region = self.owners.get(node)
        if region is None:
            self._run_alone(node)
        elif node is region.anchor:
            self._run_region(region)

    def _run_alone(self, node: Node) -> None:
        if isinstance(node, Cast) or node in self.done:
            return
        call = self.computation.calls.get(node)
        if call and not any(each in self.owners for each in call.nodes):
            self.values.update(zip(call.outputs, call.run(self.read), strict=True))
            self.done.update(call.nodes)
            return
        self.values.update({x: self.read(x) for x in node.inputs} | self._weights(node.weights))
        reference.compute(node, self.values)
        self.done.add(node)
        self._update([node])

    def _run_region(self, region: Region) -> None:
        inputs = [self.read(x) for x in region.inputs]
        if not all(map(_is_as_planned, inputs, region.inputs)):
            for node in region.nodes:
                del self.owners[node]
            for node in region.nodes:
                self._run_alone(node)
            return
        self.values.update(
            regions.run(region, inputs, list(self._weights(region.weights).values()))
        )
        if moments := [node.moments for node in region.measuring if node.moments]:
            rows = smallest_size(self.values[region.output])
            self.values.update(
                {each.rows: rows for each in moments if each.rows not in self.values}
            )
        self._update(region.measuring)

    def _weights(self, weights: Sequence[Value]) -> dict[Value, Tensor]:
        def read(weight: Value) -> Tensor:
            source = self.computation.sources[weight]
            if isinstance(source, float):
                return ops.full(weight.shape, source, weight.dtype)
            return arguments.cast(source, weight.dtype)

        return self.uncast(lambda: {weight: read(weight) for weight in weights}) if weights else {}

    def _update(self, nodes: Sequence[Node]) -> None:
        """Moves the statistics of the batch norms among these nodes."""
        for node in nodes:
            if isinstance(node, Norm) and node.moments and node in self.computation.moving:
                *variables, momentum = self.computation.moving[node]
                move = functools.partial(
                    moving_average, momentum=momentum, rows=self.values[node.moments.rows]
                )
                for variable, x in zip(variables, node.moments[:2], strict=True):
                    variable.assign(move(variable, self.values[x]))


def _is_as_planned(tensor: Tensor, x: Value) -> bool:
    """A shape or a dtype that Keras inferred for some layer need not be the one that it gives."""
    if not ops.is_tensor(tensor) or arguments.dtype_of(tensor) != x.dtype:
        return False
    shape = tuple(tensor.shape)
    sizes = zip(shape, x.shape if shape[:1] != (None,) else (None, *x.shape[1:]), strict=False)
    return len(shape) == len(x.shape) and all(planned in (None, size) for size, planned in sizes)
