"""Layer, RMS and group norm, with the sums before them.

A group norm's scale and offset cost no pass, because they only change each sample's gamma and beta.
"""

from typing import Any

from keras_fused.ir.nodes import GroupNorm, Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import LINEAR
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings.tables import gradient, lower
from keras_fused.planner.patterns.sample_norms import SampleNorm

_SUMS = ("beta", "gamma", "shift")  # whose gradients `GroupNormGrad` gives for each sample


@lower.register
def _sample_norm(found: SampleNorm, e: Emitter) -> None:
    norm, addends = found.norm, found.addends
    operands: dict[str, Any] = dict(zip(("x", "x2"), addends.tensors, strict=False))
    operands["shift"] = e.add([_per_channel(e, x) for x in addends.shifts])
    total = {"total": addends.total} if addends.is_written else {}
    if isinstance(norm, GroupNorm):
        return _group_norm(e, found, norm, operands, total)
    if dropout := addends.dropout:
        operands |= {"keep": e.keep_mask(dropout, operands["x"]), "boost": dropout.boost}
    moments = Value((*norm.output.shape[:-1], 2), norm.output.wide)
    operands |= {"gamma": norm.gamma, "beta": norm.beta, "centers": norm.centers}
    results = {"out": norm.output, "moments": moments, **total}
    e.kernel("LayerNorm", results, found, **operands, epsilon=norm.epsilon)
    return None


def _group_norm(
    e: Emitter,
    found: SampleNorm,
    norm: GroupNorm,
    operands: dict[str, Any],
    total: dict[str, Value],
) -> None:
    x = e.move_axis(operands["x"], norm.axis, -1)
    scale, offset = (each and _per_channel(e, each) for each in (found.scale, found.offset))
    gamma, beta = (e.multiply(weight, scale) for weight in (norm.gamma, norm.beta))
    operands |= {"x": x, "gamma": gamma, "beta": e.add([beta, offset]), "shortcut": found.shortcut}
    operands |= {"function": found.activation.function if found.activation else LINEAR}
    results = {"out": x.like(), "coefficients": x.per_channel(5, x.shape[0]), **total}
    e.kernel("GroupNorm", results, found, **operands, groups=norm.groups, epsilon=norm.epsilon)
    e.values[found.output] = e.move_axis(results["out"], -1, norm.axis)


def _per_channel(e: Emitter, x: Value) -> Value:
    """Returns a bias as it is, and a sample's numbers without the axes of its pixels."""
    return x if len(x.shape) == 1 else e.cast(e.reshape(x, (x.shape[0], x.width)), x.wide)


def _start(t: Tape, op: Op, grad: Value) -> tuple[dict[str, Any], dict[str, Value]]:
    """Returns the operands and results that both kinds have. They add the residual's gradient."""
    x = op.results.get("total", op.input)
    has_total = "total" in op.results or "shift" not in op.operands
    operands = {"grad": grad, "addend": t.take(x) if has_total else None, "x": x}
    again = {"activated": t.copy_of(op.output)} if op.context.can_recompute else {}
    return operands, {"grad_x": x.like(), **again}


@gradient("LayerNorm")
def _layer_norm_grad(t: Tape, op: Op, grad: Value) -> None:
    (operands, found), given = _start(t, op, grad), op.arguments
    names = ["gamma", "beta", "centers", "keep", "boost", *["shift"] * ("total" not in op.results)]
    operands |= {name: given.get(name) for name in names} | {"moments": op.results["moments"]}
    found |= {f"grad_{name}": grad.per_channel() for name in _SUMS}
    found |= {"grad_dropped": grad.like()} if "keep" in given else {}
    t.kernel("LayerNormGrad", found, **operands)
    for name in _SUMS:
        t.give(given.get(name), found[f"grad_{name}"])
    t.give(given["x"], found.get("grad_dropped", found["grad_x"]))
    t.give(given.get("x2"), found["grad_x"])


@gradient("GroupNorm")
def _group_norm_grad(t: Tape, op: Op, grad: Value) -> None:
    (operands, found), given = _start(t, op, grad), op.arguments
    coefficients = op.results["coefficients"]
    operands |= {"coefficients": coefficients, "groups": given["groups"]}
    found["sums"] = sums = coefficients.like((3, *coefficients.shape[1:]))
    if "shortcut" in given and given["function"] != LINEAR:
        operands["shortcut"], found["grad_z"] = given["shortcut"], grad.like()
    t.kernel("GroupNormGrad", found, **operands, function=given["function"])
    own = t.op("unstack", {name: sums.like(sums.shape[1:]) for name in _SUMS}, x=sums)
    totals = t.op("batch_totals", {name: sums.per_channel() for name in _SUMS}, x=sums)
    for name in filter(given.get, _SUMS):
        t.give(given[name], (own if len(given[name].shape) > 1 else totals)[name])
    t.give(given["x"], found["grad_x"])
    t.give(given.get("x2"), found["grad_x"])
    t.give(given.get("shortcut"), found.get("grad_z", grad))
