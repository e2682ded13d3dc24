"""Layer and RMS norm."""

import functools

from keras_fused.ir import nodes
from keras_fused.ir.nodes import Node, Value
from keras_fused.planner.addends import Addends
from keras_fused.planner.normed import Normed, SampleNorm
from keras_fused.planner.program import Flows, Program


def norm_at(node: Node) -> SampleNorm | None:
    """Returns the norm that a node is."""
    if not isinstance(node, nodes.LayerNorm):
        return None
    name, lower = "layer norm" if node.centers else "RMS norm", functools.partial(_lower, node)
    return SampleNorm([name], (node,), node.input, lower, (nodes.Bias, nodes.Dropout, nodes.Add))


def _lower(norm: nodes.LayerNorm, addends: Addends, program: Program) -> Normed:
    x, out, operands = addends.kept, norm.output, addends.operands(program)
    moments = Value((*x.shape[:-1], 2), x.wide)
    gamma = norm.gamma
    results = {"out": out, "moments": moments} | ({"total": x} if addends.is_written else {})
    settings = {"gamma": gamma, "beta": norm.beta, "centers": norm.centers}
    program.call("LayerNorm", results, **operands, **settings, epsilon=norm.epsilon)

    def backward(grad: Value, addend: Value | None) -> tuple[Flows, Value]:
        found = {"grad_x": x.like(), "activated": x.like()}
        found |= {f"grad_{name}": gamma.like() for name in ("gamma", "beta", "shift")}
        given = {"x": x, "shift": None if addends.is_written else operands["shift"]}
        given |= {"grad": grad, "addend": addend, "moments": moments}
        if addends.dropout:
            found["grad_dropped"] = x.like()
            given |= {name: operands[name] for name in ("keep", "boost")}
        wants = {"want_activated": True, "want_grad_shift": True}
        program.call("LayerNormGrad", found, **given, **settings, **wants)
        flows = [(gamma, found["grad_gamma"])]
        flows += [(norm.beta, found["grad_beta"])] if norm.beta else []
        flows += [(each, found["grad_shift"]) for each in addends.shifts]
        grads = found.get("grad_dropped", found["grad_x"]), found["grad_x"]
        return flows + list(zip(addends.tensors, grads, strict=False)), found["activated"]

    return Normed(out, backward)
