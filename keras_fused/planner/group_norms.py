"""`activation(group_norm(x) * scale + offset + shortcut)`, where all but the norm may be missing.

`scale` and `offset` have a number for each channel of each sample, as a time embedding gives. They
cost no pass, because they only change that sample's gamma and beta.
"""

import functools
from collections.abc import Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Add, Bias, GroupNorm, Node, Offset, Scale, Value
from keras_fused.ir.settings import LINEAR
from keras_fused.planner.addends import Addends, per_channel
from keras_fused.planner.layout import moved
from keras_fused.planner.normed import Normed, SampleNorm
from keras_fused.planner.program import Flows, Program
from keras_fused.planner.units import takes_activation

_SUMS = ("beta", "gamma", "shift")  # whose gradients `GroupNormGrad` gives for each sample


class _Found(NamedTuple):
    norm: GroupNorm
    output: Value
    scale: Value | None
    offset: Value | None
    shortcut: Value | None
    activation: Activation | None


def norm_at(graph: Graph, norm: GroupNorm, taken: Set[Node]) -> SampleNorm:
    """Returns a group norm with all that its kernel can compute after it."""
    nodes: list[Node] = [norm]
    last = len(norm.input.shape) - 1

    def other_operand(kind: type[Node]) -> Value | None:
        x = nodes[-1].output
        node = graph.after(x)
        if not isinstance(node, kind) or node in taken or norm.axis != last:
            return None
        if isinstance(node, Scale | Offset) and (node.axis != last or node.input is not x):
            return None
        nodes.append(node)
        return next(each for each in node.inputs if each is not x)

    scale, offset, shortcut = map(other_operand, (Scale, Offset, Add))
    after, activation = graph.after(nodes[-1].output), None
    if isinstance(after, Activation) and not after.weights and takes_activation(graph, after):
        activation = None if after in taken else after
    nodes += [activation] if activation else []
    named = {"scale": scale, "shift": offset, "sum": shortcut, "activation": activation}
    found = _Found(norm, nodes[-1].output, scale, offset, shortcut, activation)
    needs_input = norm.axis != last or norm.input in (scale, offset, shortcut)
    return SampleNorm(
        ["group norm", *filter(named.get, named)],
        tuple(nodes),
        norm.input,
        functools.partial(_lower, found),
        absorbs=() if needs_input else (Bias, Offset) if shortcut else (Bias, Offset, Add),
        is_plain=norm.axis == last and not (scale or offset or shortcut),
        rebuilds=norm.axis == last and not shortcut,
    )


def _lower(found: _Found, addends: Addends, program: Program) -> Normed:
    norm, shortcut = found.norm, found.shortcut
    x, operands = moved(program, addends.kept, norm.axis, -1), addends.operands(program)
    is_moved = x is not addends.kept
    out = x.like() if is_moved else found.output
    table = Value((5, x.shape[0], x.shape[-1]), x.wide)
    function = found.activation.function if found.activation else LINEAR
    settings = {"groups": norm.groups} | function.attributes()
    scale, offset = (each and per_channel(program, each) for each in (found.scale, found.offset))
    gamma, beta = (program.product(w, scale) for w in (norm.gamma, norm.beta))
    operands |= {"gamma": gamma, "beta": program.sum([beta, offset]), "shortcut": shortcut}
    operands |= {"x": x} if is_moved else {}
    results = {"out": out, "table": table} | ({"total": x} if addends.is_written else {})
    program.call("GroupNorm", results, **operands, **settings, epsilon=norm.epsilon)

    def backward(upstream: Value, addend: Value | None) -> tuple[Flows, Value]:
        grad, sums = moved(program, upstream, norm.axis, -1), table.like((3, *table.shape[1:]))
        grads = {"grad_x": x.like(), "activated": x.like(), "sums": sums}
        given = {"grad": grad, "addend": addend, "x": x, "table": table}
        if shortcut and found.activation:
            given["shortcut"], grads["gated"] = shortcut, x.like()
        program.call("GroupNormGrad", grads, **given, **settings, want_activated=True)
        grad_x = moved(program, grads["grad_x"], -1, norm.axis)
        flows = [(each, grad_x) for each in addends.tensors]
        flows += [(shortcut, grads.get("gated", grad))] if shortcut else []
        return flows + _from_sums(found, addends, scale, sums, program), grads["activated"]

    return Normed(moved(program, out, -1, norm.axis), backward)


def _from_sums(
    found: _Found, addends: Addends, scale: Value | None, sums: Value, program: Program
) -> Flows:
    """Returns the gradients of all that has a number for each channel."""
    weights = {"gamma": found.norm.gamma, "beta": found.norm.beta}
    own = program.call("unstack", {name: sums.like(sums.shape[1:]) for name in _SUMS}, x=sums)
    totals = program.call("batch_totals", {name: found.norm.beta.like() for name in _SUMS}, x=sums)

    def flow(x: Value, grad: Value) -> tuple[Value, Value]:
        return x, program.reshape(program.cast(grad, x.dtype), x.shape)

    flows = [flow(x, (own if x.shape[1:] else totals)["shift"]) for x in addends.shifts]
    flows += [flow(found.offset, own["beta"])] if found.offset else []
    for name, w in weights.items():
        if found.scale:
            flows.append((w, program.call("total", w.like(), x=program.product(own[name], scale))))
            flows.append(flow(found.scale, program.product(own[name], w)))
        else:
            flows.append((w, totals[name]))
    return flows
