"""Finds `silu(gate) * value`, and the `Dense` layers around it that make it a gated MLP."""

from collections.abc import Iterator

import keras

from keras_fused import native, ops
from keras_fused.layers.swiglu_feed_forward import run_feed_forward
from keras_fused.ops.chain.units import Activation
from keras_fused.rewrite import spellings
from keras_fused.rewrite.graph import Graph, Node
from keras_fused.rewrite.group import Conditions, Group
from keras_fused.rewrite.spellings import is_a


def find_gated(graph: Graph, conditions: Conditions, taken: set[Node]) -> Iterator[Group]:
    """Yields a group for each gated MLP and lone SwiGLU whose nodes no other group has taken."""
    taken = set(taken)
    for node in graph.nodes:
        if not spellings.is_pairwise(node, "Multiply"):
            continue
        lone = _swiglu(graph, node)
        # XLA runs a lone SwiGLU at memory speed too.
        for group in (
            _mlp(graph, node, lone, conditions),
            None if conditions.against_xla else lone,
        ):
            if group and taken.isdisjoint(group.nodes) and len(spellings.dtypes(*group.nodes)) <= 1:
                taken.update(group.nodes)
                yield group


def _swiglu(graph: Graph, product: Node) -> Group | None:
    """Matches `silu(gate) * value`, with the split before it if they are one tensor's halves."""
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


def _is_dense(node: Node | None, activation: object = keras.activations.linear) -> bool:
    return node is not None and is_a(node, "Dense") and node.op.activation is activation


def _projections(graph: Graph, product: Node, lone: Group | None) -> list[Node]:
    """Returns the `Dense` that gives both gate and value, or that of each, or nothing."""
    if lone:
        found = [graph.before(x) for x in lone.inputs]
        along_width = lone.inputs[0].shape[:-1] == product.output.shape[:-1]
        return list(filter(None, found)) if along_width and all(map(_is_dense, found)) else []
    for operands in (product.inputs, product.inputs[::-1]):
        gate, up = map(graph.before, operands)
        if gate and up and _is_dense(gate, keras.activations.silu) and _is_dense(up):
            return [gate, up]
    return []


def _mlp(graph: Graph, product: Node, lone: Group | None, conditions: Conditions) -> Group | None:
    first, down = _projections(graph, product, lone), graph.after(product.output)
    if not first or first[0].input is not first[-1].input or not down or not _is_dense(down):
        return None
    x = first[0].input
    served = native.dense_kernels_serve
    if conditions.against_xla and not served(
        down.op.compute_dtype, x.shape[-1], *down.op.kernel.shape
    ):
        return None
    nodes = sorted([*first, *(lone.nodes if lone else [product]), down], key=lambda n: n.position)
    layers = [node.op for node in first]
    return Group(
        "gated MLP",
        nodes,
        down,
        [x],
        down.output,
        lambda values, _: run_feed_forward(values[0], layers, down.op),
    )
