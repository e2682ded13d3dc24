"""Joins each producer to its consumers, where a kernel's declaration allows and the cost falls.

A convolution takes its epilogue first, since that saves most. Then each op in turn goes into all
its consumers, which each compute it again, or into one that writes it for the others.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import JointGraph, Op
from keras_fused.planner.cost.model import seconds
from keras_fused.planner.kernels import BACKEND_OPS, CONVOLUTIONS, REDUCTIONS
from keras_fused.planner.kernels.selection import FUSIBLE, end_of, select
from keras_fused.planner.passes.schedule import Schedule
from keras_fused.planner.target import Target

Fusion = dict[Op, Op]  # for some consumers of a producer, the call that takes each one's place


def fuse_backward(graph: JointGraph, target: Target) -> JointGraph:
    return graph.replace(backward=_fused(graph.backward, graph.gradients.values(), target))


def fuse_forward(graph: JointGraph, target: Target) -> JointGraph:
    """What the backward pass reads by now is written."""
    calls = _fused(graph.forward, [*graph.results.values(), *graph.kept], target)
    return graph.replace(forward=[op for call in calls for op in _with_coefficients(call)])


def _with_coefficients(call: Op) -> list[Op]:
    """Where a kernel offers only moments, an op after it gives the batch norm's coefficients."""
    norm = call.results.get("moments")
    statistics = next((x for x in call.members if (x.name, x.output) == ("statistics", norm)), None)
    if not statistics:
        return [call]
    moments = statistics.output.like()
    operands = {"norm": moments} | {k: x for k, x in statistics.operands.items() if k != "x"}
    rescaled = Op("rescaled", operands, statistics.settings, {"out": statistics.output}, call.node)
    return [dataclasses.replace(call, results=call.results | {"moments": moments}), rescaled]


def is_fusible(op: Op) -> bool:
    return op.parts[0].name in FUSIBLE


def joined(producers: Iterable[Op], consumer: Op, needed: set[Value]) -> Op | None:
    """Returns the call that computes them all, if a kernel can."""
    ops = [each for op in (*producers, consumer) for each in op.parts]
    return select(list(dict.fromkeys(ops)), needed) if is_fusible(consumer) else None


def _fused(ops: Sequence[Op], wanted: Iterable[Value], target: Target) -> list[Op]:
    fuser = _Fuser(ops, wanted, target)
    for op in ops:
        if op.name in FUSIBLE and op.name not in BACKEND_OPS:
            call = select([op], fuser.needed(op))
            assert call, f"No kernel computes {op}"
            fuser.replace(op, call)
    for op in reversed(fuser.ops()):
        grown = fuser.latest(op) if _has_convolution(op) else None
        while grown:
            grown = fuser.fuse(grown, only_epilogues=True)
    for op in fuser.ops():
        if (current := fuser.latest(op)) and is_fusible(current):
            fuser.fuse(current)
    return fuser.ops()


def _has_convolution(op: Op) -> bool:
    return any(each.name in CONVOLUTIONS for each in op.parts)


class _Fuser(Schedule):
    def __init__(self, ops: Sequence[Op], wanted: Iterable[Value], target: Target) -> None:
        super().__init__(ops, wanted)
        self.target = target

    def fuse(self, producer: Op, only_epilogues: bool = False) -> Op | None:
        """Makes the best fusion of an op into its consumers. Returns one of the new calls."""
        options = [each for each in self._options(producer) if self._gain(producer, each) > 0]
        if only_epilogues:  # a reduction could keep a prologue out, which saves more
            options = [x for x in options if all(c.parts[-1].name not in REDUCTIONS for c in x)]
        if len(options) > 1:
            options.sort(key=lambda each: -self._gain_with_next(producer, each))
        for fusion in options:
            first, *others = fusion
            # Whatever else reads the producer must wait for the call that writes it now.
            waiting = [] if others else self.dependents(producer, first)
            if self.can_follow(waiting, first):
                self.move_after(waiting, first)
                self.remove(producer)
                for consumer, call in fusion.items():
                    self.replace(consumer, call)
                return fusion[first]
        return None

    def _options(self, producer: Op) -> Iterator[Fusion]:
        x = end_of(producer.parts)
        consumers = self.readers(x) if x in producer.results.values() else []
        for consumer in consumers:
            if call := joined([producer], consumer, self.needed(producer, consumer)):
                yield {consumer: call}
        can_repeat = not _has_convolution(producer) and self.needed(producer) == {x}
        if len(consumers) > 1 and can_repeat and x not in self.wanted:
            calls = {each: joined([producer], each, self.needed(each)) for each in consumers}
            if all(calls.values()):
                yield calls  # type: ignore[misc]

    def _gain(self, producer: Op, fusion: Fusion) -> float:
        before = sum(seconds(op, self.target) for op in (producer, *fusion))
        return before - sum(seconds(op, self.target) for op in fusion.values())

    def _gain_with_next(self, producer: Op, fusion: Fusion) -> float:
        """Adds what each consumer could then gain as a producer, which a fusion may prevent."""
        x, gain = end_of(producer.parts), self._gain(producer, fusion)
        for consumer in self.readers(x):
            op = fusion.get(consumer, consumer)
            if is_fusible(op) and end_of(op.parts) is not x:
                gain += max([0, *(self._gain(op, each) for each in self._options(op))])
        return gain
