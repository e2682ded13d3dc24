"""What a layer, RMS or group norm adds up as it loads: a residual, biases and embeddings."""

import dataclasses
from collections.abc import Sequence, Set

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Add, Bias, Dropout, Node, Offset, Opaque, Value


@dataclasses.dataclass
class Addends:
    """The terms of `total`, which is a norm's input.

    Attributes:
        tensors: One or two of its shape.
        shifts: Those with a number for each channel, of all samples or of each.
        dropout: One that the first tensor and all the shifts go through.
        later: Its other readers, if it is handed on to them. The norm then adds their gradient.
    """

    total: Value
    nodes: list[Node]
    tensors: list[Value]
    shifts: list[Value] = dataclasses.field(default_factory=list)
    dropout: Dropout | None = None
    later: list[Node | None] = dataclasses.field(default_factory=list)

    @classmethod
    def alone(cls, x: Value) -> "Addends":
        return cls(x, [], [x])

    @property
    def words(self) -> list[str]:
        kinds = {Bias: "bias", Offset: "shift", Dropout: "dropout", Add: "sum"}
        return [word for kind, word in kinds.items() if kind in map(type, self.nodes)]

    @property
    def is_written(self) -> bool:
        """Otherwise the backward pass reads the one tensor again."""
        return len(self.tensors) == 2 or bool(self.later and self.nodes)


def find(
    graph: Graph,
    x: Value,
    norm: Sequence[Node],
    taken: Set[Node],
    kinds: tuple[type[Node], ...],
    hands_on: bool,
) -> Addends:
    """Takes the nodes of some `kinds` before a norm. `hands_on` allows other readers of `x`."""
    found = Addends(x, [], [], later=[node for node in graph.readers[x] if node not in norm])
    if found.later and not hands_on:
        return Addends.alone(x)

    def unfold(x: Value, node: Node | None) -> None:
        is_second_sum = isinstance(node, Add) and Add in map(type, found.nodes)
        is_last = getattr(node, "axis", -1) in (-1, len(x.shape) - 1)
        is_taken = node in taken or is_second_sum or isinstance(node, Dropout)
        if not (node and isinstance(node, kinds) and is_last) or is_taken:
            found.tensors.append(x)
            return
        found.nodes.append(node)
        if isinstance(node, Add) and Dropout in kinds and not found.shifts and unfold_dropout(node):
            return
        tensors = node.inputs[: 1 + isinstance(node, Add)]
        found.shifts += [*node.weights, *node.inputs[len(tensors) :]]
        for each in tensors:
            unfold(each, graph.before(each))

    def unfold_dropout(add: Add) -> bool:
        for dropped, other in (add.inputs, add.inputs[::-1]):
            node = graph.before(dropped)
            if (
                isinstance(node, Dropout)
                and node not in taken
                and graph.covers_batch(dropped, other)
            ):
                found.nodes.append(node)
                found.dropout = node
                unfold(node.input, graph.before(node.input))
                found.tensors.append(other)
                return True
        return False

    unfold(x, graph.producers.get(x))
    return found


def paths_meet(graph: Graph, x: Value, norm: Sequence[Node]) -> bool:
    """Returns whether the other readers of `x` come after its norm, and all lead to what that does.

    A residual stream's do. Then a backward pass can be expected to reach both `x` and the norm.
    """
    start, others = graph.positions[norm[-1]], {n for n in graph.readers[x] if n not in norm}
    if not all(node and graph.positions[node] > start for node in others):
        return False
    reached = {norm[-1]}
    for node in graph.nodes[start + 1 :]:
        if not others:
            break
        if any(graph.producers.get(each) in reached for each in node.inputs):
            reached.add(node)
        elif node in others:
            readers = [reader for each in node.outputs for reader in graph.readers[each]]
            if isinstance(node, Opaque) or not readers or None in readers:
                return False
            others.update(readers)
        others.discard(node)
    return True
