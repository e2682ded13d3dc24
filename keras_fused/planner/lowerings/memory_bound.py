"""Sums, concatenations, splits, pools, upsampling, dropout, scales and squeeze-and-excite."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_fused.ir.nodes import Activation, Rescale, Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import LINEAR
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings import batch_norm
from keras_fused.planner.lowerings.convolution import through_rectifier
from keras_fused.planner.lowerings.normalize import Normalization, view_of
from keras_fused.planner.lowerings.tables import gradient
from keras_fused.planner.patterns.memory_bound import MemoryBound

Lowering = Callable[[Emitter, MemoryBound], None]
LOWERINGS: dict[str, Lowering] = {}


def _lowers(*kinds: str) -> Callable[[Callable[..., Value]], None]:
    """Registers a function from a group, its first node and its inputs to its output."""

    def register(function: Callable[..., Value]) -> None:
        def lower(e: Emitter, group: MemoryBound) -> None:
            found = function(e, group, group.nodes[0], *(e[x] for x in group.inputs))
            e.values[group.outputs[0]] = found

        LOWERINGS.update(dict.fromkeys(kinds, lower))

    return register


def _outline(e: Emitter, x: Value) -> Value:
    """Returns a tensor without channels, which keeps the rows' shape and no memory."""
    return e.op("outline", x.with_width(0), like=x)


@_lowers("sum")
def _sum(e: Emitter, group: MemoryBound, _: Any, x: Value, x2: Value) -> Value:
    function = last.function if isinstance(last := group.nodes[-1], Activation) else LINEAR
    return e.op("residual", x.like(), x=x, x2=x2, function=function)


@gradient("residual")
def _sum_grad(t: Tape, op: Op, grad: Value) -> None:
    grad = through_rectifier(t, op, grad)
    for x in op.operands.values():
        t.give(x, grad)


@_lowers("activation")
def _activation(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    view = {"x": x, "norm": batch_norm.identity(e, x.width, x), "function": node.function}
    return e.op("normalize", x.like(), Normalization([batch_norm.BatchNorm()]), **view)


@_lowers("concatenation")
def _concatenation(e: Emitter, group: MemoryBound, _: Any, *parts: Value) -> Value:
    return _concat(e, parts)


def _concat(e: Emitter, parts: Any) -> Value:
    out = parts[0].with_width(sum(part.width for part in parts))
    return e.op("concat", out, **{f"x{i}": part for i, part in enumerate(parts)})


@gradient("concat")
def _concat_grad(t: Tape, op: Op, grad: Value) -> None:
    parts = {name: x.like() for name, x in op.operands.items()}
    for name, part in t.op("split", parts, x=grad).items():
        t.give(op.operands[name], part)


@_lowers("split")
def _split(e: Emitter, group: MemoryBound, _: Any, x: Value) -> Value:
    count = len(group.outputs)
    parts = e.op("split", {f"x{i}": x.with_width(x.width // count) for i in range(count)}, x=x)
    e.values.update(zip(group.outputs, parts.values(), strict=True))
    return parts["x0"]


@gradient("split")
def _split_grad(t: Tape, op: Op, grad: Value) -> None:
    _, *others = op.results.values()
    t.give(op.input, _concat(t, [grad, *map(t.take, others)]))


@_lowers("max-pool", "average pool")
def _pool(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    results = {"out": (out := x.like(node.window.output_shape(x.shape, x.width)))}
    results |= {} if node.average else {"taps": out.like(dtype="uint8")}
    kind = {"mean": node.average, "largest": not node.average}
    return e.op("pool", results, _outline(e, x), x=x, cells=node.window.size, **kind)["out"]


@gradient("pool")
def _pool_grad(t: Tape, op: Op, grad: Value) -> None:
    picks = {"taps": op.results.get("taps"), "cells": op.settings["cells"]}
    t.give(op.input, t.op("unpool", op.input.like(), like=op.context, grad=grad, **picks))


@_lowers("subsampling")
def _subsampling(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    out = x.like(node.window.output_shape(x.shape, x.width))
    return e.op("pick", out, _outline(e, x), x=x, strides=node.window.strides)


@gradient("pick")
def _subsampling_grad(t: Tape, op: Op, grad: Value) -> None:
    picks = {"firsts": True, "cells": op.settings["strides"]}
    t.give(op.input, t.op("unpool", op.input.like(), like=op.context, grad=grad, **picks))


@_lowers("overlapping max-pool")
def _overlapping_pool(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    out = x.like(node.window.output_shape(x.shape, x.width))
    results = {"out": out, "taps": out.like(dtype="uint8")}
    return e.op("max_pool", results, _outline(e, x), x=x, window=node.window)["out"]


@gradient("max_pool")
def _overlapping_pool_grad(t: Tape, op: Op, grad: Value) -> None:
    operands = {"grad_z": grad, "taps": op.results["taps"], "like": op.context}
    operands |= {"norm": batch_norm.identity(t, grad.width, grad), **op.settings}
    t.give(op.input, t.kernel("NormalizePoolGrad", op.input.like(), **operands))


@_lowers("upsampling")
def _upsampling(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    return upsample(e, x, node.sizes)


@_lowers("bilinear upsampling")
def _bilinear(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    return upsample(e, x, node.sizes, "bilinear")


@gradient("bilinear")
def _bilinear_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("bilinear_grad", op.input.like(), grad=grad, **op.settings))


def upsample(e: Emitter, x: Value, cells: tuple[int, ...], name: str = "upsample") -> Value:
    pixels = [n and n * size for n, size in zip(x.shape[1:-1], cells, strict=True)]
    return e.op(name, x.like((x.shape[0], *pixels, x.width)), x=x, cells=cells)


@gradient("upsample")
def _upsampling_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("pool", op.input.like(), x=grad, **op.settings))


@_lowers("dropout")
def _dropout(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    keep = e.keep_mask(node, x, per_sample=set(node.noise_shape[1:-1]) == {1})
    return e.op("dropout", x.like(), x=x, keep=keep, boost=node.boost)


@gradient("dropout")
def _dropout_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("dropout", grad.like(), **op.arguments | {"x": grad}))


@_lowers("global pool")
def _global_pool(e: Emitter, group: MemoryBound, node: Any, x: Value) -> Value:
    shape = (x.shape[0], *[1] * (len(node.output.shape) - 2), x.width)
    return e.reshape(e.cast(_squeeze(e, x), x.dtype), shape)


def _squeeze(e: Emitter, x: Value) -> Value:
    return e.op("squeeze", x.per_channel(x.shape[0]), _outline(e, x), x=x)


@gradient("squeeze")
def _squeeze_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("add_mean", op.input.like(), like=op.context, shift=grad))


@_lowers("squeeze-and-excite")
def _squeeze_and_excite(e: Emitter, group: MemoryBound, _: Any, x: Value) -> Value:
    """The backend computes the excitation from the means, which are small."""
    means = _squeeze(e, x)
    factor = e.op("excite", means.like(), x=means, nodes=group.nodes, **_weights(group))
    return e.op("scale", x.like(), "excited", x=x, factor=factor)


@_lowers("scale")
def _scale(e: Emitter, group: MemoryBound, _: Any, x: Value) -> Value:
    """Its factors make an excitation that depends on no means."""
    operands = {"like": _outline(e, x), "width": x.width, **_weights(group)}
    factor = e.op("spread_factors", x.per_channel(x.shape[0]), **operands)
    is_number = all(isinstance(node, Rescale) and node.is_number for node in group.nodes)
    return e.op("scale", x.like(), "number" if is_number else "learnt", x=x, factor=factor)


def _weights(group: MemoryBound) -> dict[str, Any]:
    return {f"w{i}": w for i, w in enumerate(w for node in group.nodes for w in node.weights)}


class ExciteSums(NamedTuple):
    """The context of a scale's gradient: the sums that were taken through some coefficients."""

    sums: Value
    norm: Value | None


@gradient("scale")
def _scale_grad(t: Tape, op: Op, grad: Value) -> None:
    """The first of the five sums is the factor's gradient. The others serve a batch norm."""
    (x, factor), context = op.operands.values(), None
    if op.context != "number":
        operands = view.arguments if (view := view_of(t, x)) else {"x": x}
        results = {"out": factor.like((5, *factor.shape))}
        results |= {"excited": t.copy_of(op.output)} if op.context == "excited" else {}
        sums = t.op("excite_sums", results, **operands, grad=grad, factor=factor)["out"]
        t.give(factor, t.op("first", factor.like(), x=sums))
        context = ExciteSums(sums, operands.get("norm"))
    t.give(x, t.op("scale", x.like(), context, x=grad, factor=factor))


@gradient("excite", "spread_factors", "term_kernel")
def _by_autodiff(t: Tape, op: Op, grad: Value) -> None:
    varied = {name: x for name, x in op.operands.items() if name != "like"}
    results = {name: x.like() for name, x in varied.items()}
    t.op("vjp", results, grad=grad, **op.arguments, of=op.name, varied=tuple(varied))
    for name, x in varied.items():
        t.give(x, results[name])
