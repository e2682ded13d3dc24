"""One convolution, by any of the five algorithms, with its data and weight gradients."""

import dataclasses
from typing import Any, NamedTuple

from keras_fused.ir.nodes import Pool, Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import LINEAR, Function, Window
from keras_fused.planner.cost import convolution as cost
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings.batch_norm import BatchNorm
from keras_fused.planner.lowerings.tables import gradient, lower
from keras_fused.planner.patterns.blocks import Branch
from keras_fused.planner.target import LANES


class Convolution(NamedTuple):
    """A branch's convolution of `x`. `settings` are those with which the backend computes it."""

    branch: Branch
    x: Value
    kernel: Value
    settings: dict[str, Any]


def convolve(
    e: Emitter, branch: Branch, algorithm: cost.Algorithm, function: Function = LINEAR
) -> Value:
    """Returns the output without the bias. A depthwise one first applies `function`."""
    assert branch.conv
    x, kernel, window = e[branch.source], e[branch.conv.kernel], branch.window
    y = x.like(
        window.output_shape(x.shape, window.output_width(kernel.shape, branch.conv.depthwise))
    )
    if algorithm.startswith("depthwise"):
        weight = e.reshape(kernel, (*window.size, y.width, 1))
        if algorithm == "depthwise runs":
            return e.kernel("DepthwiseFprop", y, x=x, weight=weight, window=window)
        return e.op("depthwise", y, x=x, weight=weight, window=window, function=function)
    filters = y.width + -y.width % LANES.get(x.dtype, 1)
    if algorithm == "gemm":
        pixels, weight = gemm_operands(e, branch)
        weight = e.resize(weight, (x.width, filters))
        # Before batch statistics it may have zero weights, which spread a NaN to a few neighbours.
        given = {"x": pixels, "weight": weight, "mixes": branch.spreads_nan}
        return e.resize(e.op("gemm", y.with_width(filters), **given), y.shape)
    if algorithm == "implicit gemm" and cost.moves_taps_to_filters(e.target, branch, kernel):
        return _with_taps_as_filters(e, branch, y)
    form = cost.backend_form(e.target, branch, x, y)
    settings = {"window": window, "depthwise": branch.conv.depthwise, "form": form}
    if algorithm == "backend":
        conv = Convolution(branch, x, kernel, settings)
        return e.op("conv", y, conv, x=x, kernel=kernel, **settings)
    widths = (filters, kernel.width) if window.transposed else (kernel.shape[-2], filters)
    conv = Convolution(branch, x, e.resize(kernel, (*window.size, *widths)), settings)
    given = _in_whole_vectors(e, x, conv.kernel, window)
    return e.resize(e.op("fprop", y.with_width(filters), conv, **given), y.shape)


def _with_taps_as_filters(e: Emitter, branch: Branch, y: Value) -> Value:
    """Convolves along all axes but the last, with filters for each tap along that one."""
    assert branch.conv
    given, window = e[branch.conv.kernel], branch.window
    size, taps = (*window.size[:-1], 1), window.size[-1]
    kernel = given.like((*size, branch.widths[0], taps * y.width))
    # The lowered one has any zero channels.
    shape = (*size, given.shape[-2], kernel.width)
    e.values[kernel] = e.reshape(e.move_axis(given, -3, -2), shape)
    reach, is_same = window.spans[-1] - 1, window.padding == "same"
    zeros = (reach // 2, reach - reach // 2) if is_same else window.zeros[-1]
    padding = "same" if is_same else (*window.zeros[:-1], (0, 0))
    rest = window._replace(size=size, padding=padding)
    conv = dataclasses.replace(branch.conv, kernel=kernel, window=rest)
    products = convolve(e, branch._replace(pad=None, conv=conv), "implicit gemm")
    return e.op("sum_taps", y, x=products, taps=taps, dilation=window.dilation[-1], zeros=zeros)


@gradient("sum_taps")
def _sum_taps_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("repeat_for_taps", op.input.like(), grad=grad, **op.settings))


def gemm_operands(e: Emitter, branch: Branch) -> tuple[Value, Value]:
    """Returns the pixels that a 1x1 convolution reads, and its kernel as a matrix."""
    assert branch.conv
    kernel = e[branch.conv.kernel]
    return subsample(e, e[branch.source], branch.window.strides), e.reshape(
        kernel, kernel.shape[-2:]
    )


def subsample(e: Emitter, x: Value, strides: tuple[int, ...]) -> Value:
    """Returns the first pixel of each cell. A block's two branches share them."""
    if max(strides) == 1:
        return x
    if (x, strides) not in e.subsamples:
        shape = Window.of([1] * len(strides), strides, "valid").output_shape(x.shape, x.width)
        e.subsamples[x, strides] = e.op("subsample", x.like(shape), x=x, strides=strides)
    return e.subsamples[x, strides]


def _in_whole_vectors(e: Emitter, x: Value, kernel: Value, window: Window) -> dict[str, Any]:
    """Gives a stem zero channels. With few and a stride of 2, two pixels share a vector."""
    lanes, channels = LANES[x.dtype], x.width

    def padded(y: Value, *last: tuple[int, int]) -> Value:
        zeros = [(0, 0)] * (len(y.shape) - len(last)) + list(last)
        shape = tuple(n and n + sum(each) for n, each in zip(y.shape, zeros, strict=True))
        return e.op("pad", y.like(shape), x=y, zeros=zeros) if any(map(any, zeros)) else y

    def paired(y: Value, at: int) -> Value:
        length = y.shape[at] or 0
        return e.reshape(y, (*y.shape[:at], length // 2, lanes, *y.shape[at:][2:]))

    if not (2 * channels <= lanes and (pairs := window.over_pairs(x.shape[1:-1]))):
        spare = (0, -channels % lanes)
        return {"x": padded(x, spare), "weight": padded(kernel, spare, (0, 0)), "window": window}
    (halved, zeros), spare, is_odd = pairs, (0, lanes // 2 - channels), window.size[-1] % 2
    x, weight = padded(x, zeros, spare), padded(kernel, (0, is_odd), spare, (0, 0))
    return {
        "x": paired(x, -2),
        "weight": paired(weight, -3),
        "window": halved,
        "halved_tap": is_odd,
    }


@gradient("conv")
def _by_backend(t: Tape, op: Op, grad: Value) -> None:
    _backend_dgrad(t, op.context, grad)
    _backend_wgrad(t, op.context, grad, "backend")


def _backend_dgrad(t: Tape, conv: Convolution, grad: Value) -> None:
    """Its context says whether no other tensor can stand in for `like`."""
    operands = {"grad": grad, "like": conv.x, "kernel": conv.kernel, **conv.settings}
    needs_input = cost.convolves_again(t.target, conv.branch)
    t.give(conv.x, t.op("conv_input_grad", conv.x.like(), needs_input, **operands))


def _backend_wgrad(t: Tape, conv: Convolution, grad: Value, algorithm: cost.Algorithm) -> None:
    operands = {"x": conv.x, "grad": grad, "kernel": conv.kernel, **conv.settings}
    t.give(conv.kernel, t.op("conv_kernel_grad", conv.kernel.like(), algorithm, **operands))


@gradient("fprop")
def _implicit_gemm(t: Tape, op: Op, grad: Value) -> None:
    conv, weight = op.context, op.operands["weight"]
    # A stem's input seldom has a gradient, and the backend's is pruned if it has none.
    if conv.branch.is_stem(conv.kernel):
        _backend_dgrad(t, conv, grad)
    else:
        operands = {"grad": grad, "weight": weight, "like": conv.x, **op.settings}
        t.give(conv.x, t.op("conv_dgrad", conv.x.like(), **operands))
    if not cost.has_own_wgrad(t.target, conv.branch, conv.kernel):
        return _backend_wgrad(t, conv, grad, "implicit gemm")
    operands = op.arguments | {"grad": grad}
    if (window := conv.branch.window).transposed:  # which is the data gradient of a plain one
        operands |= {"x": grad, "grad": op.input, "window": window._replace(transposed=False)}
    return t.give(weight, t.op("conv_wgrad", weight.like(), **operands))


@gradient("gemm")
def _gemm(t: Tape, op: Op, grad: Value) -> None:
    x, weight = op.operands.values()
    t.give(x, t.op("gemm_dgrad", x.like(), grad=grad, weight=weight, **op.settings))
    t.give(weight, t.op("gemm_wgrad", weight.like(), x=x, grad=grad))


@gradient("depthwise")
def _depthwise(t: Tape, op: Op, grad: Value) -> None:
    x, weight = op.operands.values()
    results = {"out": x.like(), "grad_weight": weight.like()}
    t.op("depthwise_grad", results, grad=grad, **op.arguments)
    t.give(x, results["out"])
    t.give(weight, results["grad_weight"])


@gradient("DepthwiseFprop")
def _depthwise_runs(t: Tape, op: Op, grad: Value) -> None:
    x, weight = op.operands.values()
    t.give(x, t.kernel("DepthwiseDgrad", x.like(), grad=grad, weight=weight, like=x, **op.settings))
    results = t.kernel("DepthwiseWgrad", {"grad_weight": weight.like()}, **op.arguments, grad=grad)
    t.give(weight, results["grad_weight"])


@lower.register
def _lone_convolution(branch: Branch, e: Emitter) -> None:
    y = convolve(e, branch, "implicit gemm" if cost.outruns(e.target, branch) else "backend")
    if branch.bias:
        y = add_bias(e, y, BatchNorm(bias=branch.bias.bias), LINEAR)
    e.values[branch.nodes[-1].output] = y


def add_bias(e: Emitter, y: Value, norm: BatchNorm, function: Function) -> Value:
    """Leaves a bias and a rectifier to the backend. XLA merges them into its convolution."""
    return e.op("biased", y.like(), norm, x=y, bias=norm.bias, function=function)


@gradient("biased")
def biased_grad(t: Tape, op: Op, grad: Value) -> None:
    """Only the output is kept. It tells where the rectifier let the gradient pass."""
    t.give(op.input, grad := through_rectifier(t, op, grad))
    if bias := op.context.bias:
        t.give(bias, t.op("bias_grad", bias.like(), x=grad))


def through_rectifier(t: Tape, op: Op, grad: Value) -> Value:
    """Takes a gradient back through the rectifier that an op ends with."""
    if (function := op.settings["function"]) == LINEAR:
        return grad
    return t.op("activation_grad", grad.like(), grad=grad, x=op.output, function=function)


@lower.register
def _lone_subsampling(pool: Pool, e: Emitter) -> None:
    e.values[pool.output] = subsample(e, pool.input, pool.window.strides)
