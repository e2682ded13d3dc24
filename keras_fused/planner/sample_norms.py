"""The rules for layer, RMS and group norm, whose statistics are taken within one sample."""

import functools
from collections.abc import Iterator, Set
from typing import NamedTuple

from keras_fused.ir import nodes
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Value
from keras_fused.ir.plan import Left
from keras_fused.ir.settings import LINEAR
from keras_fused.planner.layout import moved
from keras_fused.planner.program import Match, Passes, Program
from keras_fused.planner.target import Target
from keras_fused.planner.units import takes_activation

LEFT_TO_XLA = "XLA merges it into the layers around it; it is fused when XLA is off"


class _RowNorm(NamedTuple):
    """A layer or RMS norm of `x`, in one node or in several."""

    nodes: tuple[Node, ...]
    x: Value
    epsilon: float
    gamma: Value
    beta: Value | None = None
    centers: bool = False


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each norm, with the sum before a layer norm or the activation after a group norm."""
    for node in graph.nodes:
        if isinstance(node, nodes.GroupNorm):
            match = _with_activation(graph, node)
        elif isinstance(node, nodes.LayerNorm):
            norm = _RowNorm((node,), node.input, node.epsilon, node.gamma, node.beta, node.centers)
            match = _with_sum(graph, target, norm, taken)
        elif isinstance(node, nodes.Rsqrt) and (spelled := _spelled_out(graph, node)):
            match = _with_sum(graph, target, spelled, taken)
        else:
            continue
        yield Left(match.nodes, LEFT_TO_XLA) if target.xla and not target.insist else match


def _spelled_out(graph: Graph, root: nodes.Rsqrt) -> _RowNorm | None:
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
    return _RowNorm(tuple(found), x, shift.amount, scale.factor)


def _with_sum(graph: Graph, target: Target, norm: _RowNorm, taken: Set[Node]) -> Match:
    name, add = "layer norm" if norm.centers else "RMS norm", graph.producers.get(norm.x)
    others = [node for node in graph.readers[norm.x] if node not in norm.nodes]
    is_free = isinstance(add, nodes.Add) and add not in taken and len(set(add.inputs)) == 2
    if not (add and is_free and (target.insist or _follow(graph, norm.nodes[-1], others))):
        return Match(name, norm.nodes, functools.partial(_lower_rows, norm, None, False))
    lower = functools.partial(_lower_rows, norm, add, bool(others))
    return Match(f"sum, {name}", (add, *norm.nodes), lower, passed=add.outputs * bool(others))


def _follow(graph: Graph, source: Node, later: list[Node | None]) -> bool:
    """Returns whether some nodes all depend on another, as a residual stream's next sum does.

    Then the norm's weights have a gradient whenever its input has, as they do in stock.
    """
    if None in later:
        return False
    reached, start = {source}, graph.positions[source]
    end = max((graph.positions[node] for node in later if node), default=start)
    for node in graph.nodes[start + 1 : end + 1]:
        if any(graph.producers.get(x) in reached for x in node.inputs):
            reached.add(node)
    return reached.issuperset(later)


def _lower_rows(norm: _RowNorm, add: Node | None, passes_sum: bool, program: Program) -> Passes:
    x, output = norm.x, norm.nodes[-1].output
    moments = Value((*x.shape[:-1], 2), x.wide)
    gamma = program.reshape(norm.gamma, x.shape[-1:])
    inputs = dict(zip(("x", "x2"), add.inputs if add else [x], strict=False))
    results = {"out": output, "moments": moments} | ({"total": x} if add else {})
    settings = {"gamma": gamma, "centers": norm.centers}
    program.call("LayerNorm", results, **inputs, **settings, beta=norm.beta, epsilon=norm.epsilon)

    def backward(grad: Value, addend: Value | None = None) -> dict[Value, Value]:
        found = {"grad_x": x.like(), "grad_gamma": gamma.like(), "grad_beta": gamma.like()}
        operands = {"grad": grad, "addend": addend, "x": x, "moments": moments}
        program.call("LayerNormGrad", found, **operands, **settings)
        gradients = {norm.gamma: program.reshape(found["grad_gamma"], norm.gamma.shape)}
        gradients |= {norm.beta: found["grad_beta"]} if norm.beta else {}
        return gradients | dict.fromkeys(inputs.values(), found["grad_x"])

    return Passes({output: output} | ({x: x} if passes_sum else {}), backward)


def _with_activation(graph: Graph, norm: nodes.GroupNorm) -> Match:
    after = graph.after(norm.output)
    if isinstance(after, nodes.Activation) and not after.weights and takes_activation(graph, after):
        lower = functools.partial(_lower_groups, norm, after)
        return Match("group norm, activation", (norm, after), lower)
    return Match("group norm", (norm,), functools.partial(_lower_groups, norm, None))


def _lower_groups(
    norm: nodes.GroupNorm, activation: nodes.Activation | None, program: Program
) -> Passes:
    x = moved(program, norm.input, norm.axis, -1)
    out, table = x.like(), Value((6, x.shape[0], x.shape[-1]), x.wide)
    settings = {"groups": norm.groups} | (
        activation.function if activation else LINEAR
    ).attributes()
    weights = {"gamma": norm.gamma, "beta": norm.beta, "epsilon": norm.epsilon}
    program.call("GroupNorm", {"out": out, "table": table}, x=x, **weights, **settings)

    def backward(upstream: Value) -> dict[Value, Value]:
        found = {"grad_x": x.like(), "grad_gamma": norm.gamma.like(), "grad_beta": norm.beta.like()}
        grad = moved(program, upstream, norm.axis, -1)
        program.call("GroupNormGrad", found, grad=grad, x=x, table=table, **settings)
        grad_x = moved(program, found["grad_x"], -1, norm.axis)
        return {norm.input: grad_x, norm.gamma: found["grad_gamma"], norm.beta: found["grad_beta"]}

    return Passes({(activation or norm).output: moved(program, out, -1, norm.axis)}, backward)
