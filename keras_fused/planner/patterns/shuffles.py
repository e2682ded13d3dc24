"""Finds a channel shuffle, and the concatenation before it in a ShuffleNetV2 unit.

In stock layers, a shuffle is a reshape that splits the channels, a swap of the two new axes, and a
reshape back.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Concat, Node, Reshape, Shuffle, Transpose, Value
from keras_fused.ir.plan import Left
from keras_fused.planner.patterns import XLA_IS_AS_FAST, Match
from keras_fused.planner.target import Target


class ChannelShuffle(NamedTuple):
    """Shuffles one input, or the concatenation of two."""

    inputs: tuple[Value, ...]
    output: Value
    groups: int
    axis: int


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each shuffle that is not one pass already."""
    for node in graph.nodes:
        if isinstance(node, Shuffle):
            match = _joined(graph, (node,), node.axis, node.groups)
        else:
            match = _spelled_out(graph, node)
        if match:
            # XLA runs a shuffle at memory speed too, and can merge it with its neighbours.
            yield Left(match.nodes, XLA_IS_AS_FAST) if target.xla else match


def _spelled_out(graph: Graph, merge: Node) -> Match | None:
    swap = graph.before(merge.input) if isinstance(merge, Reshape) else None
    split = graph.before(swap.input) if isinstance(swap, Transpose) else None
    if not isinstance(swap, Transpose) or not isinstance(split, Reshape):
        return None
    nodes, shape, grouped = (split, swap, merge), split.input.shape, split.output.shape
    if not 2 <= len(shape) <= 5 or merge.output.shape[1:] != shape[1:]:
        return None
    for axis in (len(shape) - 1, 1):
        if swap.order == (*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1)):
            groups, rest = (size or 0 for size in grouped[axis : axis + 2])
            if (*grouped[1:axis], groups * rest, *grouped[axis + 2 :]) == shape[1:]:
                parts = (ChannelShuffle(split.inputs, merge.output, groups, axis),)
                return _joined(graph, nodes, axis, groups) or Match("channel shuffle", nodes, parts)
    return None


def _joined(graph: Graph, nodes: tuple[Node, ...], axis: int, groups: int) -> Match | None:
    join = graph.before(x := nodes[0].input)
    if not isinstance(join, Concat) or groups != 2 or not join.axis == axis == len(x.shape) - 1:
        return None
    if len(set(join.inputs)) != 2 or len({y.shape for y in join.inputs}) != 1:
        return None
    shuffle = ChannelShuffle(join.inputs, nodes[-1].output, groups, axis)
    return Match("concatenation, channel shuffle", (join, *nodes), (shuffle,))
