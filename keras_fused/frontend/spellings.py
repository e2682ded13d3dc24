"""What a call of a layer or an op computes, however it was spelled.

A spelling names every setting that it has accounted for, and how many operands it takes.
"""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras import layers

from keras_fused import arguments, native
from keras_fused.frontend import kinds, stock
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import PRELU, Function, Window
from keras_fused.runtime import Computation

_NO_FORM = nodes.Opaque.reason
_CONSTANT = "it has a constant operand"


class NotUnderstood(Exception):
    """The message says why a call must run as it was written."""


class Use(NamedTuple):
    """One call. `inputs` are as the layer casts them, and `shape()` is that of its output.

    `constant` is the other operand of some arithmetic, if that stems from no input.
    """

    op: Any
    inputs: list[Value]
    training: bool
    shape: Callable[[], tuple[int | None, ...]]
    constant: Any = None

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def axis(self) -> int:
        """That of the channels."""
        is_first = getattr(self.op, "data_format", None) == "channels_first"
        return 1 if is_first else len(self.x.shape) - 1


Spelling = Callable[[Computation, Use], Any]
# By the name of a class: its spelling, its settings, and its operands, or 0 for any list of them.
SPELLINGS: dict[str, tuple[Spelling, frozenset[str], int]] = {}


def _spelling(names: str, settings: str = "", operands: int = 1) -> Callable[[Spelling], Spelling]:
    """Registers classes by name, since those behind `keras.ops` are public by that alone."""

    def register(function: Spelling) -> Spelling:
        entry = function, frozenset(settings.split()), operands
        SPELLINGS.update(dict.fromkeys(names.split(), entry))
        return function

    return register


def refuse(reason: str = _NO_FORM) -> NoReturn:
    raise NotUnderstood(reason)


_WINDOW = "kernel_size strides padding data_format dilation_rate use_bias activation"


@_spelling("Conv1D Conv2D Conv3D", f"{_WINDOW} filters groups")
@_spelling("DepthwiseConv1D DepthwiseConv2D", f"{_WINDOW} depth_multiplier")
@_spelling("SeparableConv1D SeparableConv2D", f"{_WINDOW} filters depth_multiplier")
@_spelling("Dense", "units use_bias activation")
def _convolution(c: Computation, use: Use) -> Value:
    function = stock.known_activation(use.op.activation)
    if function is None or isinstance(use.op.activation, keras.Layer):
        refuse("it has an activation of its own")
    if getattr(use.op, "padding", "") == "causal" and not isinstance(use.op, layers.Conv1D):
        refuse("it uses padding")
    if use.x.shape[use.axis] is None:
        refuse("its number of channels is unknown")
    return stock.activate(c, function, stock.convolve(c, use.op, use.x, use.axis))


@_spelling("Conv1DTranspose Conv2DTranspose Conv3DTranspose", f"{_WINDOW} filters")
def _transposed_convolution(c: Computation, use: Use) -> Value:
    if None in use.x.shape[1:]:
        refuse("the size of its input is unknown")
    return _convolution(c, use)


@_spelling("BatchNormalization", "axis momentum epsilon center scale synchronized renorm_momentum")
def _batch_norm(c: Computation, use: Use) -> Value:
    axis = use.op.axis % len(use.x.shape)
    if not all(isinstance(x, numbers.Real) for x in (use.op.momentum, use.op.epsilon)):
        refuse("its momentum or epsilon is not a number")
    if use.x.shape[axis] is None:
        refuse("its number of channels is unknown")
    return stock.normalize(c, use.op, use.x, axis, use.training)


_ACTIVATION_OPS = {"HardSilu": "hard_silu", "HardSigmoid": "hard_sigmoid"} | {
    name: name.lower() for name in ("Relu", "Relu6", "Silu", "Selu", "Sigmoid", "Tanh")
}


@_spelling("Activation", "activation")
@_spelling("ReLU LeakyReLU ops.ReLU ops.LeakyRelu", "max_value negative_slope threshold")
@_spelling(" ".join(f"ops.{name}" for name in _ACTIVATION_OPS))
def _activation(c: Computation, use: Use) -> Value:
    op = use.op
    if isinstance(op, keras.Layer):
        found = None if kinds.sublayers(op) else stock.known_activation(op)
    elif name := _ACTIVATION_OPS.get(type(op).__name__):
        found = stock.known_activation(keras.activations.get(name))
    else:
        ceiling, threshold = getattr(op, "max_value", None), getattr(op, "threshold", 0)
        found = stock.rectifier(op.negative_slope, ceiling, threshold)
    return stock.activate(c, found or refuse("the kernels lack this activation"), use.x)


@_spelling("ops.Gelu", "approximate")
def _gelu(c: Computation, use: Use) -> Value:
    return stock.activate(c, Function("tanh_gelu" if use.op.approximate else "gelu"), use.x)


@_spelling("ELU ops.Elu", "alpha")
def _elu(c: Computation, use: Use) -> Value:
    if not isinstance(use.op.alpha, numbers.Real):
        refuse("its alpha is not a number")
    return stock.activate(c, Function("elu", float(use.op.alpha)), use.x)


@_spelling("PReLU", "shared_axes")
def _prelu(c: Computation, use: Use) -> Value:
    *shared, width = use.op.alpha.shape or [None]
    if set(shared) - {1} or width != use.x.shape[-1]:
        refuse("its alpha is not one number for each channel")
    alpha = c.weight("alpha", use.op.alpha, use.x)
    return c.pointwise(nodes.Activation, use.x, function=PRELU, alpha=alpha)


@_spelling("Clip", "min_value max_value gradient_at_bounds")
def _clip(c: Computation, use: Use) -> Value:
    bounds = (use.op.min_value, -math.inf), (use.op.max_value, math.inf)
    low, high = (missing if n is None else _rounded(n, use.x) for n, missing in bounds)
    kind = "clip" if use.op.gradient_at_bounds else "open_clip"
    return c.pointwise(nodes.Activation, use.x, function=Function(kind, low, high))


def _rounded(number: float, x: Value) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(number, x.wide).astype(x.dtype))


@_spelling("RReLU", "lower upper")
def _rrelu(c: Computation, use: Use) -> Value:
    lower, upper = use.op.lower, use.op.upper
    if not use.training:
        return stock.activate(c, Function("mean_rrelu", (lower + upper) / 2), use.x)
    if native.backend().shards() > 1:
        refuse("a shard cannot draw its part of the whole batch's slopes")
    function = Function("rrelu", lower, upper)
    return c.pointwise(nodes.Activation, use.x, function=function, seed=_seed(c, use))


def _seed(c: Computation, use: Use) -> nodes.Seed:
    generator: Any = getattr(use.op, "seed_generator", None)
    if type(generator) is not keras.random.SeedGenerator:
        refuse("it has an unusual seed generator")
    return nodes.Seed(c.weight("seed", generator, use.x, (4, 2)), generator.state.dtype)


@_spelling("Add", operands=0)
@_spelling("ops.Add operator.add", operands=2)
def _sum(c: Computation, use: Use) -> Value:
    total, *others = use.inputs
    if use.constant is not None:
        amount = _rounded(use.constant, total) if _is_number(use.constant) else refuse(_CONSTANT)
        return c.pointwise(nodes.Shift, total, amount=amount)
    if not total.shape or not all(c.same_shape(total, x) for x in others):
        refuse("it may broadcast one operand")
    for x in others:
        total = c.pointwise(nodes.Add, total, x)
    return total


@_spelling("Multiply ops.Multiply operator.mul", operands=2)
def _product(c: Computation, use: Use) -> Value:
    if use.constant is not None:
        return _rescaled(c, use.x, use.constant)
    if use.x.shape and c.same_shape(*use.inputs):
        return c.pointwise(nodes.Multiply, *use.inputs)
    for x, gate in (use.inputs, use.inputs[::-1]):
        if (axis := _gated_axis(x, gate, isinstance(use.op, keras.Layer))) is not None:
            return c.pointwise(nodes.Scale, x, gate, axis=axis)
    refuse("it may broadcast one operand")


@_spelling("ops.Divide ops.TrueDivide operator.truediv", operands=2)
def _quotient(c: Computation, use: Use) -> Value:
    if not _is_number(use.constant) or not (divisor := _rounded(use.constant, use.x)):
        refuse()
    factor = c.weight("factor", 1 / divisor, use.x, (1,))
    return c.pointwise(nodes.Rescale, use.x, factor=factor, is_number=True)


def _is_number(constant: Any) -> bool:
    """NumPy's numbers are not, since they may promote the tensor's dtype."""
    return type(constant) in (int, float)


def _rescaled(c: Computation, x: Value, factor: Any) -> Value:
    if is_number := _is_number(factor):
        return c.pointwise(
            nodes.Rescale,
            x,
            factor=c.weight("factor", _rounded(factor, x), x, (1,)),
            is_number=is_number,
        )
    if isinstance(factor, keras.Variable) or not keras.ops.is_tensor(factor):
        refuse(_CONSTANT)
    shape = tuple(size if isinstance(size, int) else None for size in factor.shape)
    whole = (1,) * (len(x.shape) - len(shape)) + shape
    allowed = [{1, size} if i in (0, len(x.shape) - 1) else {1} for i, size in enumerate(x.shape)]
    fits = len(whole) == len(x.shape) and all(map(operator.contains, allowed, whole))
    if not fits or arguments.dtype_of(factor) != x.dtype or len(x.shape) < 2:
        refuse("it may broadcast one operand")
    weight = c.weight("factor", keras.ops.reshape(factor, [n or -1 for n in whole]), x, whole)
    return c.pointwise(nodes.Rescale, x, factor=weight, is_number=False)


def _gated_axis(x: Value, gate: Value, expands: bool) -> int | None:
    """Returns the axis of the channels, if `gate` has one number for each in each sample."""
    if len(x.shape) < 3:
        return None
    last = len(x.shape) - 1
    if expands and gate.shape == (x.shape[0], x.shape[-1]):  # the layer inserts the missing axes
        return last if x.shape[-1] else None
    for axis in (last, 1):
        kept = tuple(size if i in (0, axis) else 1 for i, size in enumerate(x.shape))
        if gate.shape == kept and x.shape[axis]:
            return axis
    return None


@_spelling("ZeroPadding1D ZeroPadding2D ZeroPadding3D", "padding data_format")
def _pad(c: Computation, use: Use) -> Value:
    pairs = [use.op.padding] if len(use.x.shape) == 3 else use.op.padding
    zeros = [(int(before), int(after)) for before, after in pairs]
    return c.pad(use.x, use.axis, zeros)


def _in_every_rank(*names: str) -> str:
    return " ".join(f"{name}{rank}D" for name in names for rank in (1, 2, 3))


@_spelling(_in_every_rank("MaxPooling", "AveragePooling"), "pool_size strides padding data_format")
def _pool(c: Computation, use: Use) -> Value:
    window = Window.of(use.op.pool_size, use.op.strides, use.op.padding)
    return c.pool(use.x, use.axis, window, average=type(use.op).__name__.startswith("Average"))


@_spelling(_in_every_rank("GlobalAveragePooling"), "data_format keepdims")
@_spelling("ops.Mean", "axis keepdims")
def _mean(c: Computation, use: Use) -> Value:
    rank, axis = len(use.x.shape), use.axis
    if rank < 3:
        refuse()
    if not isinstance(use.op, keras.Layer):
        kept = sorted(set(range(rank)) - {i % rank for i in use.op.axis or range(rank)})
        axis = kept[1] if kept in ([0, 1], [0, rank - 1]) else refuse()
    sizes = [size if i in (0, axis) else 1 for i, size in enumerate(c.sizes(use.x))]
    y = c.shaped(sizes if use.op.keepdims else [sizes[0], sizes[axis]], use.x.dtype)
    return c.node(nodes.Mean, [use.x], [y], axis=axis).output


@_spelling(_in_every_rank("UpSampling"), "size data_format")
def _upsample(c: Computation, use: Use) -> Value:
    sizes = (use.op.size,) if len(use.x.shape) == 3 else tuple(use.op.size)
    return c.upsample(use.x, use.axis, sizes)


@_spelling("Identity")
@_spelling(f"Dropout {_in_every_rank('SpatialDropout')}", "rate noise_shape data_format")
def _dropout(c: Computation, use: Use) -> Value:
    op, rate, rank = use.op, getattr(use.op, "rate", 0), len(use.x.shape)
    if not use.training or (isinstance(rate, numbers.Real) and rate == 0):
        return use.x
    if type(op) is layers.Dropout:
        noise = (None,) * rank if op.noise_shape is None else tuple(op.noise_shape)
    else:
        noise = tuple(None if i in (0, use.axis) else 1 for i in range(rank))
    fits = all(n in (None, 1, size) for n, size in zip(noise, use.x.shape, strict=False))
    if not (isinstance(rate, float) and 0 < rate < 1 and len(noise) == rank and fits):
        refuse("it is an unusual dropout")
    return c.pointwise(nodes.Dropout, use.x, rate=rate, noise_shape=noise, seed=_seed(c, use))


@_spelling("ops.Cast ops.ConvertToTensor")
def _cast(c: Computation, use: Use) -> Value:
    dtype = keras.backend.standardize_dtype(use.op.dtype or use.x.dtype)
    return c.cast(use.x, dtype) if dtype in nodes.FLOATS else refuse()


@_spelling("Concatenate ops.Concatenate", "axis", operands=0)
def _concatenate(c: Computation, use: Use) -> Value:
    if not isinstance(use.op.axis, int) or len({len(x.shape) for x in use.inputs}) > 1:
        refuse()
    axis = use.op.axis % len(use.x.shape)
    widths = [x.shape[axis] or refuse() for x in use.inputs]
    known = {i: size for x in use.inputs for i, size in enumerate(x.shape) if size is not None}
    y = c.resized(use.x, known | {axis: sum(widths)})
    return c.node(nodes.Concat, use.inputs, [y], axis=axis).output


@_spelling("ops.Split", "indices_or_sections axis")
def _split(c: Computation, use: Use) -> Sequence[Value]:
    count, axis = use.op.indices_or_sections, use.op.axis % len(use.x.shape)
    if not isinstance(count, int) or not (size := use.x.shape[axis]) or size % count:
        refuse()
    parts = [c.resized(use.x, {axis: size // count}) for _ in range(count)]
    return list(c.node(nodes.Split, [use.x], parts, axis=axis).outputs)


@_spelling("Reshape ops.Reshape", "target_shape newshape")
def _reshape(c: Computation, use: Use) -> Value:
    before, after = use.x.shape, use.shape()
    sizes = [math.prod(size or 0 for size in shape[1:]) for shape in (before, after)]
    if not (before and after and sizes[0]) or sizes[0] != sizes[1]:
        refuse()
    y = c.shaped([c.sizes(use.x)[0], *after[1:]], use.x.dtype)
    return c.node(nodes.Reshape, [use.x], [y]).output


@_spelling("Permute ops.Transpose ops.Swapaxes", "dims axes axis1 axis2")
def _transpose(c: Computation, use: Use) -> Value:
    op, order = use.op, list(range(len(use.x.shape)))
    if hasattr(op, "axis1"):
        order[op.axis1], order[op.axis2] = order[op.axis2], order[op.axis1]
    else:
        axes = (0, *op.dims) if hasattr(op, "dims") else op.axes or order[::-1]
        order = [order[i] for i in axes]
    y = c.shaped([c.sizes(use.x)[i] for i in order], use.x.dtype)
    return c.node(nodes.Transpose, [use.x], [y], order=tuple(order)).output


@_spelling("ShuffleChannel", "groups data_format")
def _shuffle(c: Computation, use: Use) -> Value:
    return c.pointwise(nodes.Shuffle, use.x, axis=use.axis, groups=use.op.groups)
