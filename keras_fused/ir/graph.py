"""A list of nodes, and who reads what."""

import collections
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from keras_fused.ir.nodes import Attention, Cast, Node, Opaque, Rearrange, Rotary, Transpose, Value

_NEAR = 64  # values, which is more than a block has


def inputs_of(nodes: Sequence[Node]) -> list[Value]:
    """Returns what some nodes read and do not compute, besides their weights."""
    own = {x for node in nodes for x in node.outputs}
    return [*dict.fromkeys(x for node in nodes for x in node.inputs if x not in own)]


def broadcast_inputs_of(nodes: Sequence[Node]) -> set[Value]:
    """Returns the biases, masks and angles of attention, whose batch the kernels broadcast."""
    starts = ((node, {Attention: 3, Rotary: 1}.get(type(node))) for node in nodes)
    return {x for node, start in starts if start for x in node.inputs[start:]}


def batched_inputs_of(nodes: Sequence[Node]) -> list[Value]:
    """Returns the inputs but for those of them that all samples share."""
    broadcast = broadcast_inputs_of(nodes)
    return [x for x in inputs_of(nodes) if x not in broadcast or x.shape[0] != 1]


class Graph:
    """Nodes in the order that the stock model runs them, and the values that the caller reads.

    A node's deadline is a later node that shares state with it, and that it must run before.
    """

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Value], deadlines: Mapping[Node, Node]
    ) -> None:
        self.nodes, self.outputs, self.deadlines = list(nodes), list(outputs), deadlines
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.producers = {x: node for node in nodes for x in node.outputs}
        # `None` stands for the caller.
        self.readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in nodes:
            for x in node.inputs:
                self.readers[x].append(node)
        for x in outputs:
            self.readers[x].append(None)
        self._batches: dict[Value, Value] = {}

    def after(self, x: Value) -> Node | None:
        """Returns the node that reads `x`, if nothing else does."""
        return self.readers[x][0] if len(self.readers[x]) == 1 else None

    def before(self, x: Value) -> Node | None:
        """Returns the node that computes `x`, if just one node reads it."""
        return self.producers.get(x) if self.after(x) else None

    def readers_past_casts(self, x: Value) -> list[Node | None]:
        """Returns the nodes that read `x` in any dtype."""
        found = self.readers[x]
        casts = [node for node in found if isinstance(node, Cast)]
        later = [reader for node in casts for reader in self.readers_past_casts(node.output)]
        return [node for node in found if node not in casts] + later

    def has_one_batch(self, x: Value, y: Value) -> bool:
        """Returns whether two values are sure to have the same batch, even if that is unknown."""
        return None not in (x.shape[0], y.shape[0]) or self._batch_of(x) is self._batch_of(y)

    def covers_batch(self, x: Value, y: Value) -> bool:
        """Returns whether a sum is sure not to broadcast `x` to the batch of `y`."""
        found = [x]
        for each in found:
            node = self.producers.get(each)
            if node and not isinstance(node, Opaque | Rearrange | Transpose) and len(found) < _NEAR:
                found += [earlier for earlier in node.inputs if earlier not in found]
        return y in found or self.has_one_batch(x, y)

    def _batch_of(self, x: Value) -> Value:
        """Returns the earliest value that is sure to have the batch of `x`."""
        if not self._batches:
            for node in self.nodes:
                first, *others = {self._batches.get(y, y) for y in node.inputs} or [None]
                if first and not others and not isinstance(node, Opaque):
                    self._batches |= dict.fromkeys(node.outputs, first)
        return self._batches.get(x, x)

    def deadline(self, nodes: Iterable[Node]) -> float:
        """Returns the position before which all these nodes must have run."""
        later = (self.deadlines[node] for node in nodes if node in self.deadlines)
        return min((self.positions[node] for node in later), default=math.inf)

    def cut_at(self, positions: Collection[int]) -> "Graph":
        """Returns the graph in which every node must run before the next of these positions."""
        deadlines, following = dict(self.deadlines), None
        for position, node in reversed([*enumerate(self.nodes)]):
            if following and self.positions[following] < self.deadline([node]):
                deadlines[node] = following
            following = node if position in positions else following
        return Graph(self.nodes, self.outputs, deadlines)

    def ordered(self, *nodes: Node | None) -> tuple[Node, ...]:
        """Returns those of the nodes that exist, in the graph's order."""
        return tuple(sorted(filter(None, nodes), key=self.positions.__getitem__))
