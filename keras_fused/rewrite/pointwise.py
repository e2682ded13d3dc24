"""Finds channel shuffles, SwiGLU, and max-pools that only skip pixels."""

import functools
from collections.abc import Iterator

from keras_fused import ops
from keras_fused.native import Tensor
from keras_fused.ops.arguments import Pair
from keras_fused.ops.chain.gradient import subsample
from keras_fused.ops.chain.units import Activation
from keras_fused.rewrite import spellings
from keras_fused.rewrite.graph import Graph, Node
from keras_fused.rewrite.group import Group
from keras_fused.rewrite.spellings import is_a


def find_pointwise(graph: Graph, taken: set[Node]) -> Iterator[Group]:
    """Yields a group for each shuffle and SwiGLU whose nodes no other group has taken."""
    taken = set(taken)
    for node in graph.nodes:
        group = _shuffle(graph, node) or _swiglu(graph, node)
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


def _shuffle(graph: Graph, merge: Node) -> Group | None:
    """Matches a reshape that splits the channels, a swap of the two axes, and a reshape back."""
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
            arguments = (grouped[axis], data_format)
            break
    else:
        return None
    nodes = [split, swap, merge]
    return Group(
        "channel shuffle",
        nodes,
        merge,
        [split.input],
        merge.output,
        lambda values, _: ops.shuffle_channel(values[0], *arguments),
    )


def _swiglu(graph: Graph, product: Node) -> Group | None:
    """Matches `silu(gate) * value`, with the split before it if they are one tensor's halves."""
    if not spellings.is_pairwise(product, "Multiply"):
        return None
    for activated, value in (product.inputs, product.inputs[::-1]):
        silu = graph.before(activated)
        if silu and spellings.activation(silu) == Activation("silu"):
            nodes, inputs, axis = [silu, product], [silu.input, value], -1
            break
    else:
        return None
    split = graph.before(inputs[0])
    if split and is_a(split, "Split") and graph.after(inputs[1]):
        halves = list(map(id, split.outputs)) == list(map(id, inputs))
        if halves and inputs[0].shape[split.op.axis] is not None:
            nodes, inputs, axis = [split, *nodes], [split.input], split.op.axis
    return Group(
        "SwiGLU",
        nodes,
        product,
        inputs,
        product.output,
        lambda values, _: ops.swiglu(values[0], values[1] if values[1:] else None, axis),
    )
