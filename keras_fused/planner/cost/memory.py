"""What a plan keeps for the backward pass, and the most that its step holds at a time."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_fused.ir.nodes import FLOATS, Bias, Node, Reshape, Value
from keras_fused.ir.ops import Op
from keras_fused.ir.plan import Plan
from keras_fused.ir.sizes import FREE_OPS, bytes_of
from keras_fused.planner.cost.model import kept_by
from keras_fused.planner.target import Target


def kept_at_turns(plan: Plan) -> Iterator[tuple[Node, dict[Value, Node | None]]]:
    """Yields each node with what is kept at its turn, and the node that makes each of those."""
    producers = plan.graph.producers
    for node in plan.graph.nodes:
        if not (region := plan.owners.get(node)):
            own = kept_by(node)
            yield node, {x: producers.get(x) if x in node.inputs else node for x in own}
        elif node is region.anchor:
            calls = region.calls
            outside = {place: x for x, place in calls.results.items()}
            makers = {x: op.node for op in calls.forward for x in op.results.values()}
            found = (x for x in calls.kept if not x.name)
            yield node, {outside.get(x, x): makers.get(x) or producers.get(x) for x in found}
        else:
            yield node, {}


def kept_bytes(plan: Plan, target: Target) -> int:
    """Returns the most that is kept for the backward pass at a time, besides weights."""
    segments = {node: segment for segment in plan.segments for node in segment.nodes}
    held: set[Value] = set()
    inner: set[Value] = set()
    size = peak = 0
    for node, kept in kept_at_turns(plan):
        segment, values = segments.get(node), set(kept)
        if segment:
            inner |= values
            values = set(segment.inputs if node is segment.nodes[0] else ())
        size += bytes_of(values - held, target.batch)
        held |= values
        if segment and node is segment.nodes[-1]:
            peak, inner = max(peak, size + bytes_of(inner - held, target.batch)), set()
    return max(peak, size)


def peak_bytes(plan: Plan, target: Target) -> int:
    """Returns the most that activations and their gradients take at a time in a training step."""
    step, segments = _Step(plan), {node: each for each in plan.segments for node in each.nodes}
    for node in plan.graph.nodes:
        step.forward(node)
    step.use(plan.graph.outputs, plan.graph.outputs)
    for node in reversed(plan.graph.nodes):
        segment = segments.get(node)
        for again in segment.nodes if segment and node is segment.nodes[-1] else ():
            step.forward(again)
        step.backward(node)
    changes = np.zeros(step.time + 2)
    for x, first, last in step.lives:
        size = 0 if x.name else bytes_of([x], target.batch)
        changes[[first, last + 1]] += size, -size
    return int(changes.cumsum().max())


class _Step:
    """Notes when each tensor is made, and when it is last used."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.time = plan, 0
        self.lives: list[list[Any]] = []
        self.latest: dict[Value, list[Any]] = {}
        self.gradients: dict[Value, Value] = {}

    def use(self, values: Iterable[Value], with_gradients: Iterable[Value] = ()) -> None:
        floats = (x for x in with_gradients if x.dtype in FLOATS)
        for x in [*values, *map(self._gradient, floats)]:
            (self.latest.get(x) or self._make(x))[2] = self.time

    def _gradient(self, x: Value) -> Value:
        return self.gradients.setdefault(x, dataclasses.replace(x))

    def _make(self, x: Value, within: Value | None = None) -> list[Any]:
        """Makes a tensor, unless it is a view of another or is written into that."""
        if within in self.latest:
            self.latest[x] = self.latest[within]
        else:
            self.latest[x] = [x, self.time, self.time]
            self.lives.append(self.latest[x])
        return self.latest[x]

    def _run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.time += 1
            self.use(x for name, x in op.operands.items() if name != "like")
            within = op.input if op.name in FREE_OPS else op.operands.get("into")
            for x in op.results.values():
                self._make(x, within if x.shape == op.output.shape else None)

    def forward(self, node: Node) -> None:
        if not (region := self.plan.owners.get(node)):
            self.time += 1
            self.use(node.inputs)
            for x in node.outputs:
                self._make(x, node.input if isinstance(node, Bias | Reshape) else None)
        elif node is region.anchor:
            self._run(region.calls.forward)
            for x, place in region.calls.results.items():
                self._make(x, place)

    def backward(self, node: Node) -> None:
        self.time += 1
        if not (region := self.plan.owners.get(node)):
            if isinstance(node, Bias | Reshape) and self._gradient(node.input) not in self.latest:
                self._make(self._gradient(node.input), self._gradient(node.output))
            self.use(kept_by(node), [*node.inputs, *node.outputs])
        elif node is region.anchor:
            for x, place in zip(region.outputs, region.calls.cotangents, strict=True):
                self._make(place, self._gradient(x))
            self._run(region.calls.backward)
            for x, place in region.calls.gradients.items():
                if x not in region.weights and self._gradient(x) not in self.latest:
                    self._make(self._gradient(x), place)
                self.use([place] * (x not in region.weights))
