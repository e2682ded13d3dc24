"""Layer and RMS norm, in one node or spelled out in `keras.ops`."""

import functools
from typing import NamedTuple

from keras_fused.ir import nodes
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Value
from keras_fused.planner.addends import Addends
from keras_fused.planner.normed import Normed, SampleNorm
from keras_fused.planner.program import Flows, Program


class _Settings(NamedTuple):
    epsilon: float
    gamma: Value
    beta: Value | None = None
    centers: bool = False


def norm_at(graph: Graph, node: Node) -> SampleNorm | None:
    """Returns the norm that a node is, or whose square root it is."""
    if isinstance(node, nodes.LayerNorm):
        settings = _Settings(node.epsilon, node.gamma, node.beta, node.centers)
        return _norm((node,), node.input, settings)
    return _spelled_out(graph, node) if isinstance(node, nodes.Rsqrt) else None


def _norm(found: tuple[Node, ...], x: Value, norm: _Settings) -> SampleNorm:
    name = "layer norm" if norm.centers else "RMS norm"
    lower = functools.partial(_lower, norm, found[-1].output)
    return SampleNorm([name], found, x, lower, (nodes.Bias, nodes.Add))


def _spelled_out(graph: Graph, root: nodes.Rsqrt) -> SampleNorm | None:
    """Finds `x * rsqrt(mean(x ** 2) + epsilon) * scale` over tokens, and the casts around it."""
    shift, product = graph.before(root.input), graph.after(root.output)
    if not isinstance(shift, nodes.Shift) or not isinstance(product, nodes.Scale):
        return None
    mean = graph.before(shift.input)
    square = graph.before(mean.input) if isinstance(mean, nodes.Mean) else None
    if not isinstance(mean, nodes.Mean) or not isinstance(square, nodes.Square):
        return None
    x = square.input
    if product.inputs != (x, root.output) or root.output.shape != (*x.shape[:-1], 1):
        return None
    scale = graph.after(product.output)
    if not isinstance(scale, nodes.Rescale) or scale.factor.shape != (1, 1, x.shape[-1]):
        return None
    found: list[Node] = [square, mean, shift, root, product, scale]
    first, last = graph.producers.get(x), graph.after(scale.output)
    if isinstance(first, nodes.Cast) and isinstance(last, nodes.Cast):
        returns = (first.input.dtype, x.dtype) == (last.output.dtype, first.input.wide)
        if returns and set(graph.readers[x]) == {square, product}:
            found, x = [first, *found, last], first.input
    return _norm(tuple(found), x, _Settings(shift.amount, scale.factor))


def _lower(norm: _Settings, out: Value, addends: Addends, program: Program) -> Normed:
    x, operands = addends.kept, addends.operands(program)
    moments = Value((*x.shape[:-1], 2), x.wide)
    gamma = program.reshape(norm.gamma, x.shape[-1:])
    results = {"out": out, "moments": moments} | ({"total": x} if addends.is_written else {})
    settings = {"gamma": gamma, "beta": norm.beta, "centers": norm.centers}
    program.call("LayerNorm", results, **operands, **settings, epsilon=norm.epsilon)

    def backward(grad: Value, addend: Value | None) -> tuple[Flows, Value]:
        found = {"grad_x": x.like(), "activated": x.like()}
        found |= {f"grad_{name}": gamma.like() for name in ("gamma", "beta", "shift")}
        given = {"x": x, "shift": None if addends.is_written else operands["shift"]}
        given |= {"grad": grad, "addend": addend, "moments": moments}
        wants = {"want_activated": True, "want_grad_shift": True}
        program.call("LayerNormGrad", found, **given, **settings, **wants)
        flows = [(norm.gamma, program.reshape(found["grad_gamma"], norm.gamma.shape))]
        flows += [(norm.beta, found["grad_beta"])] if norm.beta else []
        flows += [(each, found["grad_shift"]) for each in addends.shifts]
        return flows + [(each, found["grad_x"]) for each in addends.tensors], found["activated"]

    return Normed(out, backward)
