"""Finds `activation(gate) * value`, and the plain activation that an MLP may have in its place."""

from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Cast, Multiply, Node, Split, Value
from keras_fused.ir.settings import GATES, LINEAR, Function
from keras_fused.planner.patterns.blocks import takes_activation


class Gate(NamedTuple):
    """Its inputs are the gate and the value, or one tensor whose halves along `axis` they are.

    A `plain` one is the activation alone.
    """

    nodes: list[Node]
    inputs: tuple[Value, ...]
    function: Function
    axis: int = 0
    plain: bool = False


def gate_at(graph: Graph, node: Node) -> Gate | None:
    """Returns the gate that ends with a node."""
    return _product(graph, node) if isinstance(node, Multiply) else _plain(graph, node)


def _product(graph: Graph, product: Node) -> Gate | None:
    for activated, value in (product.inputs, product.inputs[::-1]):
        nodes, function = _activation_before(graph, activated)
        if not nodes or nodes[0].input is value:
            continue
        inputs = (nodes[0].input, value)
        split = graph.before(inputs[0])
        if isinstance(split, Split) and split.outputs == inputs and graph.after(value):
            return Gate([split, *nodes, product], split.inputs, function, split.axis)
        return Gate([*nodes, product], inputs, function)
    return None


def _plain(graph: Graph, node: Node) -> Gate | None:
    """Takes one over tokens or pixels. A classifier's head is too small to gain."""
    if not isinstance(node, Activation) or node.function not in GATES:
        return None
    gains = len(node.input.shape) > 2 and takes_activation(graph, node)
    return Gate([node], node.inputs, node.function, plain=True) if gains else None


def _activation_before(graph: Graph, x: Value) -> tuple[list[Node], Function]:
    """Returns a gate's, with any casts to float32 and back. The kernels take it so too."""
    last = graph.before(x)
    node = graph.before(last.input) if isinstance(last, Cast) else last
    if not (last and isinstance(node, Activation) and node.function in GATES):
        return [], LINEAR
    if node is last:
        return [node] * takes_activation(graph, node), node.function
    first = graph.before(node.input)
    returns = isinstance(first, Cast) and (first.input.dtype, node.input.dtype) == (x.dtype, x.wide)
    return [first, node, last] if first and returns else [], node.function
