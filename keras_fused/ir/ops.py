"""The ops that a region's nodes are lowered to, and the joint graph of both its passes."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from keras_fused.ir.nodes import Node, Value


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Op:
    """A kernel's call, a call of the backend's ops, or a part of a kernel that is yet to fuse.

    Its first operand is the tensor that it works on. Of an operand named `like`, only the shape is
    read.

    Attributes:
        node: The node that it was lowered from.
        context: What its gradient and the cost model need to know. That is no argument of the call.
        members: The ops that were fused into it.
    """

    name: str
    operands: dict[str, Value]
    settings: dict[str, Any]
    results: dict[str, Value]
    node: Node | None = None
    context: Any = None
    is_kernel: bool = False
    members: tuple["Op", ...] = ()

    @property
    def input(self) -> Value:
        return next(iter(self.operands.values()))

    @property
    def output(self) -> Value:
        return next(iter(self.results.values()))

    @property
    def arguments(self) -> dict[str, Any]:
        return self.operands | self.settings

    @property
    def parts(self) -> tuple["Op", ...]:
        """Its members, or itself if it has none."""
        return self.members or (self,)

    def reading(self, others: Mapping[Value, Value]) -> "Op":
        """Returns the op with other values in the place of some operands."""
        if others.keys().isdisjoint(self.operands.values()):
            return self
        operands = {name: others.get(x, x) for name, x in self.operands.items()}
        members = tuple(member.reading(others) for member in self.members)
        return dataclasses.replace(self, operands=operands, members=members)


def pruned(ops: Sequence[Op], wanted: Iterable[Value], known: Collection[Value] = ()) -> list[Op]:
    """Returns the ops that it takes to get from the known values to the wanted ones."""
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if any(x in needed and x not in known for x in op.results.values()):
            kept.append(op)
            needed.update(op.operands.values())
    return kept[::-1]


def readers_in(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    readers = collections.defaultdict(list)
    for op in ops:
        for x in dict.fromkeys(op.operands.values()):
            readers[x].append(op)
    return readers


@dataclasses.dataclass(frozen=True, eq=False)
class JointGraph:
    """The forward and the backward pass of a region.

    Attributes:
        results: Where `forward` leaves each output of the region, and the moments of each batch
            norm. Their `rows` are there only if they were counted over several replicas.
        cotangents: Where `backward` finds the gradient of each output.
        gradients: Where it leaves that of each input and weight, unless that is zero.
        copies: For some values of the forward pass, a result of the backward pass that is equal.
            A kernel writes that only if something reads it.
    """

    forward: Sequence[Op]
    results: Mapping[Value, Value]
    backward: Sequence[Op] = ()
    cotangents: Sequence[Value] = ()
    gradients: Mapping[Value, Value] = dataclasses.field(default_factory=dict)
    copies: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def kept(self) -> list[Value]:
        """What the forward pass must leave for the backward pass."""
        made = {*self.cotangents, *(x for op in self.backward for x in op.results.values())}
        read = [x for op in self.backward for x in op.operands.values()]
        return [x for x in dict.fromkeys([*read, *self.gradients.values()]) if x not in made]

    def replace(self, **changes: Any) -> "JointGraph":
        """Returns a changed graph, without the ops that it no longer needs."""
        graph = dataclasses.replace(self, **changes)
        graph = dataclasses.replace(
            graph, backward=pruned(graph.backward, graph.gradients.values())
        )
        forward = pruned(graph.forward, [*graph.results.values(), *graph.kept])
        return dataclasses.replace(graph, forward=forward)
