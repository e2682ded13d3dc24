"""Keeps less for the backward pass, where that is free or nearly so.

A kept value is let go if its readers can compute it as they load, from what is kept anyway, or find
it in a kept concatenation. Or else a backward kernel that has it in registers may write it again.
"""

import collections
from collections.abc import Sequence

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import JointGraph, Op, readers_in
from keras_fused.planner.cost import model as cost
from keras_fused.planner.passes.fuse import is_fusible, joined
from keras_fused.planner.passes.schedule import Schedule
from keras_fused.planner.target import Target

_PER_CHANNEL = ("slice", "normalize", "scale")


def recompute(graph: JointGraph, target: Target) -> JointGraph:
    """Takes a graph whose backward pass is fused, and whose forward pass is not."""
    backward = _Backward(graph, target)
    outputs, readers = set(graph.results.values()), readers_in(graph.forward)
    slices = _slices_of_concatenations(graph.forward)
    for op in reversed(graph.forward):
        x = op.output
        if not backward.readers(x) or x in outputs or backward.compute_on_load(op):
            continue
        cut = slices.get(x)
        if not (cut and backward.readers(cut.input) and backward.compute_on_load(cut)):
            backward.write_again(op, is_shared=len(readers[x]) > 1)
    return graph.replace(backward=backward.ops())


def _slices_of_concatenations(forward: Sequence[Op]) -> dict[Value, Op]:
    """Returns, for each part, the op that would cut it out of the finished concatenation again."""
    finished: dict[Value | None, Value] = {}
    slices = {}
    for op in (op for op in reversed(forward) if op.name == "insert"):
        whole = finished[op.operands.get("into")] = finished.get(op.output, op.output)
        channels = {"channels": op.settings["into_channels"]}
        slices[op.input] = Op("slice", {"x": whole}, channels, {"out": op.input}, op.node)
    return slices


class _Backward(Schedule):
    def __init__(self, graph: JointGraph, target: Target) -> None:
        super().__init__(graph.backward, graph.gradients.values())
        self.target, self.copies = target, graph.copies
        self.forward = {x: op for op in graph.forward for x in op.results.values()}
        # The calls that compute each value of the backward pass, whether or not they write it.
        self.hosts: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in graph.backward:
            for x in (x for part in op.parts for x in part.results.values()):
                self.hosts[x].append(op)

    def compute_on_load(self, op: Op) -> bool:
        """Makes an op a prologue of all that read it, with any earlier ones that it takes."""
        ops: list[Op] = []
        while not ops or (op.name != "slice" and not self.readers(ops[0].input)):
            earlier = self.forward.get(ops[0].input) if ops else op
            if not earlier or earlier.name not in _PER_CHANNEL:
                return False
            ops.insert(0, earlier)
        calls = {}
        for reader in self.readers(op.output):
            if not (call := joined(ops, reader, self.needed(reader) - self.forward.keys())):
                return False
            calls[reader] = call
        extra = sum(
            cost.seconds(new, self.target) - cost.seconds(old, self.target)
            for old, new in calls.items()
        )
        if extra >= cost.seconds_for_memory(op.output, self.target):
            return False
        for reader, call in calls.items():
            self.replace(reader, call)
        return True

    def write_again(self, op: Op, is_shared: bool) -> None:
        """Has the readers of an op's output read its copy, if a kernel can write that in time."""
        x, readers = op.output, self.readers(op.output)
        copy = self.copies.get(x)
        if not (copy and cost.writes_again(op, readers, op.input not in self.forward, is_shared)):
            return
        if any(self._writes(host, copy, readers) for host in self.hosts[copy]):
            for reader in readers:
                self.replace(reader, reader.reading({x: copy}))

    def _writes(self, original: Op, copy: Value, readers: list[Op]) -> bool:
        """Makes a call write a copy before some readers run, if it can."""
        host = self.latest(original)
        if not host or host in readers:
            return False
        needed = self.needed(host) - self.forward.keys() | {copy}
        writer = joined([], host, needed) if is_fusible(host) else host
        early = [reader for reader in readers if self.precedes(reader, host)]
        waiting = [*early, *(each for reader in early for each in self.dependents(reader, host))]
        if not writer or not self.can_follow(waiting, host):
            return False
        self.move_after(list(dict.fromkeys(waiting)), host)
        if writer is not host:
            self.replace(host, writer)
        return True
