"""Runs a segment as a pure function of tensors, which the backward pass can call again."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_fused import arguments, native
from keras_fused.ir.nodes import FLOATS, Norm, Value
from keras_fused.ir.plan import Plan, Segment
from keras_fused.native import Tensor
from keras_fused.runtime.computation import Computation, StockCall
from keras_fused.runtime.execution import Execution


class SegmentedExecution(Execution):
    """Runs a plan that may have segments."""

    def run(self) -> list[Tensor]:
        position = 0
        for segment in self.plan.segments:
            start = self.plan.graph.positions[segment.nodes[0]]
            self.run_nodes(self.plan.graph.nodes[position:start])
            with self.placed(segment.nodes[0]):
                self._run_segment(segment)
            for node in segment.nodes:
                self.release(node)
            position = start + len(segment.nodes)
        self.run_nodes(self.plan.graph.nodes[position:])
        return [self.read(x) for x in self.plan.graph.outputs]

    def _run_segment(self, segment: Segment) -> None:
        """Weights and seeds are read once, and moving statistics are moved once."""
        values = {x: self.values[x] for x in segment.inputs if x in self.values}
        values |= self.weights([x for node in segment.nodes for x in node.weights])
        calls = dict.fromkeys(filter(None, map(self.computation.calls.get, segment.nodes)))
        tensors = [*values.values(), *(x for call in calls for x in call.captures)]
        floats = {id(x): x for x in tensors if arguments.dtype_of(x) in FLOATS}
        norms = [node for node in segment.nodes if isinstance(node, Norm)]
        outputs = [x for x in segment.outputs if x.dtype in FLOATS]
        others = [x for x in segment.outputs if x not in outputs]
        for node in norms:
            mean_and_variance, rows = (node.moments or ())[:2], (node.moments or ())[2:]
            (outputs if self.has_read_moments(node) else others).extend(mean_and_variance)
            others += rows

        computation, plan = self.computation, self.plan  # since the backward pass outlives `self`

        def compute(*given: Tensor) -> tuple[list[Tensor], Any]:
            swaps = dict(zip(floats, given, strict=True))
            inner = _Pure(computation, plan, values, swaps)
            inner.run_nodes(segment.nodes)
            return [inner.read(x) for x in outputs], [inner.read(x) for x in others]

        given = list(floats.values())
        found, side = native.backend().checkpoint(compute, given) if outputs else compute(*given)
        self.store(dict(zip([*outputs, *others], [*found, *side], strict=True)))
        self.move_statistics(norms)


class _Pure(Execution):
    """Reads and changes no variable. `swaps` has what stands for some tensors, by their ids."""

    def __init__(
        self,
        computation: Computation,
        plan: Plan,
        values: Mapping[Value, Tensor],
        swaps: dict[int, Tensor],
    ) -> None:
        self.swaps = swaps
        super().__init__(computation, plan, {x: self._swap(y) for x, y in values.items()})

    def _swap(self, tensor: Tensor) -> Tensor:
        return self.swaps.get(id(tensor), tensor)

    def weights(self, weights: Sequence[Value]) -> dict[Value, Tensor]:
        return {x: self.values[x] for x in weights}

    def call_stock(self, call: StockCall) -> Sequence[Tensor] | None:
        return call.repeat(self.read, self._swap) if call.repeat else None

    def move_statistics(self, nodes: Any) -> None:
        """Leaves that to the outer execution."""
