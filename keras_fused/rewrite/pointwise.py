"""Finds channel shuffles, and max-pools that only skip pixels."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from keras_fused import ops
from keras_fused.layers import ShuffleChannel
from keras_fused.native import Tensor
from keras_fused.ops.arguments import Pair
from keras_fused.ops.chain.gradient import subsample
from keras_fused.ops.concat_shuffle import concat_shuffle
from keras_fused.rewrite import spellings
from keras_fused.rewrite.graph import Graph, Node
from keras_fused.rewrite.group import Group
from keras_fused.rewrite.spellings import is_a


def find_shuffles(graph: Graph) -> Iterator[Group]:
    """Yields a group for each shuffle, with the concatenation before it if one pass does both."""
    taken: set[Node] = set()
    for node in graph.nodes:
        shuffle = _shuffle(graph, node)
        group = shuffle and _shuffle_group(graph, shuffle)
        if group and taken.isdisjoint(group.nodes) and len(spellings.dtypes(*group.nodes)) <= 1:
            taken.update(group.nodes)
            yield group


def find_subsamples(graph: Graph, taken: set[Node]) -> Iterator[Group]:
    """Yields a group for each max-pool of size 1 that a chain reads, as a ResNetV2's shortcut is.

    As a slice, its gradient needs no search for the maximum.
    """
    for node in graph.nodes:
        if node in taken or not is_a(node, "MaxPooling2D") or spellings.channel_axis(node) != 3:
            continue
        pool = spellings.pool(node, None)
        if pool.size == (1, 1) and graph.after(node.output) in taken:
            compute = functools.partial(_slice, pool.strides)
            yield Group("max-pool as a slice", [node], node, [node.input], node.output, compute)


def _slice(strides: Pair, values: list[Tensor], _: set[Node]) -> Tensor:
    return subsample(values[0], strides)


def _axis_order(node: Node) -> list[int] | None:
    order = list(range(len(node.input.shape)))
    if is_a(node, "Permute"):
        return [0, *node.op.dims]
    if is_a(node, "Transpose") and node.op.axes is not None:
        return [order[axis] for axis in node.op.axes]
    if is_a(node, "Swapaxes"):
        order[node.op.axis1], order[node.op.axis2] = order[node.op.axis2], order[node.op.axis1]
        return order
    return None


class _Shuffle(NamedTuple):
    nodes: list[Node]
    groups: int
    data_format: str


def _shuffle(graph: Graph, merge: Node) -> _Shuffle | None:
    """Matches our layer, or a reshape that splits the channels, their swap and a reshape back."""
    if type(merge.op) is ShuffleChannel and merge.op.activity_regularizer is None:
        return _Shuffle([merge], merge.op.groups, merge.op.data_format)
    swap = graph.before(merge.input) if is_a(merge, "Reshape") else None
    split = swap and graph.before(swap.input)
    if not swap or not split or not is_a(split, "Reshape") or len(split.inputs + merge.inputs) > 2:
        return None
    shape, grouped = split.input.shape, split.output.shape
    if not 2 <= len(shape) <= 5 or None in shape[1:] + grouped[1:]:
        return None
    if merge.output.shape[1:] != shape[1:]:
        return None
    for axis, data_format in [(len(shape) - 1, "channels_last"), (1, "channels_first")]:
        order = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1)]
        if _axis_order(swap) != order:
            continue
        channels = grouped[axis] * grouped[axis + 1]
        if (*grouped[1:axis], channels, *grouped[axis + 2 :]) == shape[1:]:
            return _Shuffle([split, swap, merge], grouped[axis], data_format)
    return None


def _shuffle_group(graph: Graph, shuffle: _Shuffle) -> Group | None:
    nodes, groups, data_format = shuffle
    x, last = nodes[0].input, nodes[-1]
    join = graph.before(x)
    if (
        join
        and spellings.is_pairwise(join, "Concatenate")
        and (groups, data_format) == (2, "channels_last")
        and join.op.axis in (-1, len(x.shape) - 1)
    ):
        return Group(
            "concatenation, channel shuffle",
            [join, *nodes],
            last,
            join.inputs,
            last.output,
            lambda values, _: concat_shuffle(*values),
        )
    if len(nodes) == 1:
        return None
    return Group(
        "channel shuffle",
        nodes,
        last,
        [x],
        last.output,
        lambda values, _: ops.shuffle_channel(values[0], groups, data_format),
    )
