"""The converters of convolutions, activations, pools and changes of shape."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_fused import native
from keras_fused.frontend import kinds, stock
from keras_fused.frontend.converters.table import Use, converter, refuse, rounded
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import PRELU, Function, Window
from keras_fused.runtime import Computation
from keras_fused.runtime.draws import Drawn

_WINDOW = "kernel_size strides padding data_format dilation_rate use_bias activation"


@converter("Conv1D Conv2D Conv3D", f"{_WINDOW} filters groups")
@converter("DepthwiseConv1D DepthwiseConv2D", f"{_WINDOW} depth_multiplier")
@converter("SeparableConv1D SeparableConv2D", f"{_WINDOW} filters depth_multiplier")
@converter("Dense", "units use_bias activation lora_rank lora_alpha")
def _convolution(c: Computation, use: Use) -> Value:
    function = stock.known_activation(use.op.activation)
    if function is None or isinstance(use.op.activation, keras.Layer):
        refuse("it has an activation of its own")
    if getattr(use.op, "padding", "") == "causal" and not isinstance(use.op, layers.Conv1D):
        refuse("it uses padding")
    if use.x.shape[use.axis] is None:
        refuse("its number of channels is unknown")
    if getattr(use.op, "lora_enabled", False) and use.x.dtype == "float64":
        refuse("Keras rounds its LoRA term to float32")
    return stock.activate(c, function, stock.convolve(c, use.op, use.x, use.axis))


@converter("Conv1DTranspose Conv2DTranspose Conv3DTranspose", f"{_WINDOW} filters")
def _transposed_convolution(c: Computation, use: Use) -> Value:
    if None in use.x.shape[1:]:
        refuse("the size of its input is unknown")
    return _convolution(c, use)


# By the name of the op's class, such as `HardSilu`. Two have settings, and converters of their own.
_ACTIVATION_OPS = {
    name.title().replace("_", ""): name for name in stock.FUNCTIONS if name not in ("elu", "gelu")
}


@converter("Activation", "activation")
@converter("ReLU LeakyReLU ops.ReLU ops.LeakyRelu", "max_value negative_slope threshold")
@converter(" ".join(f"ops.{name}" for name in _ACTIVATION_OPS))
def _activation(c: Computation, use: Use) -> Value:
    op = use.op
    if isinstance(op, keras.Layer):
        found = None if kinds.sublayers(op) else stock.known_activation(op)
    elif name := _ACTIVATION_OPS.get(use.name.removeprefix("ops.")):
        found = stock.known_activation(keras.activations.get(name))
    elif hasattr(op, "max_value"):
        found = stock.rectifier(op.negative_slope, op.max_value, op.threshold)
    else:
        found = stock.leaky(op.negative_slope)
    return stock.activate(c, found or refuse("the kernels lack this activation"), use.x)


@converter("ops.Gelu", "approximate")
def _gelu(c: Computation, use: Use) -> Value:
    return stock.activate(c, Function("tanh_gelu" if use.op.approximate else "gelu"), use.x)


@converter("ELU ops.Elu", "alpha")
def _elu(c: Computation, use: Use) -> Value:
    if not isinstance(use.op.alpha, numbers.Real):
        refuse("its alpha is not a number")
    return stock.activate(c, Function("elu", float(use.op.alpha)), use.x)


@converter("PReLU", "shared_axes")
def _prelu(c: Computation, use: Use) -> Value:
    *shared, width = use.op.alpha.shape or [None]
    if set(shared) - {1} or width != use.x.shape[-1]:
        refuse("its alpha is not one number for each channel")
    alpha = c.weight("alpha", use.op.alpha, use.x)
    return c.pointwise(nodes.Activation, use.x, function=PRELU, alpha=alpha)


@converter("Clip", "min_value max_value gradient_at_bounds")
def _clip(c: Computation, use: Use) -> Value:
    bounds = (use.op.min_value, -math.inf), (use.op.max_value, math.inf)
    low, high = (missing if n is None else rounded(n, use.x) for n, missing in bounds)
    kind = "clip" if use.op.gradient_at_bounds else "open_clip"
    return c.pointwise(nodes.Activation, use.x, function=Function(kind, low, high))


@converter("RReLU", "lower upper")
def _rrelu(c: Computation, use: Use) -> Value:
    lower, upper = use.op.lower, use.op.upper
    if not use.training:
        return stock.activate(c, Function("mean_rrelu", (lower + upper) / 2), use.x)
    function = Function("rrelu", lower, upper)
    return c.pointwise(nodes.Activation, use.x, function=function, seed=_seed(c, use))


def _seed(c: Computation, use: Use) -> nodes.Seed:
    generator: Any = getattr(use.op, "seed_generator", None)
    if type(generator) not in (keras.random.SeedGenerator, Drawn):
        refuse("it has an unusual seed generator")
    return c.seed(generator, use.x)


@converter("ZeroPadding1D ZeroPadding2D ZeroPadding3D", "padding data_format")
def _pad(c: Computation, use: Use) -> Value:
    pairs = [use.op.padding] if len(use.x.shape) == 3 else use.op.padding
    zeros = [(int(before), int(after)) for before, after in pairs]
    return c.pad(use.x, use.axis, zeros)


def _in_every_rank(*names: str) -> str:
    return " ".join(f"{name}{rank}D" for name in names for rank in (1, 2, 3))


@converter(_in_every_rank("MaxPooling", "AveragePooling"), "pool_size strides padding data_format")
def _pool(c: Computation, use: Use) -> Value:
    window = Window.of(use.op.pool_size, use.op.strides, use.op.padding)
    return c.pool(use.x, use.axis, window, average=type(use.op).__name__.startswith("Average"))


@converter(_in_every_rank("GlobalAveragePooling"), "data_format keepdims")
@converter("ops.Mean", "axis keepdims")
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


@converter(_in_every_rank("UpSampling"), "size data_format interpolation")
def _upsample(c: Computation, use: Use) -> Value:
    sizes = (use.op.size,) if len(use.x.shape) == 3 else tuple(use.op.size)
    if (interpolation := getattr(use.op, "interpolation", "nearest")) == "nearest":
        return c.upsample(use.x, use.axis, sizes, nodes.Upsample)
    if interpolation != "bilinear" or native.is_eager_backend():
        refuse("it uses interpolation")
    if None in use.x.shape[1:]:
        refuse("the size of its input is unknown")
    if use.x.dtype == "float64":
        refuse("TensorFlow interpolates in float32")
    return c.upsample(use.x, use.axis, sizes, nodes.Bilinear)


@converter("Identity")
@converter(f"Dropout {_in_every_rank('SpatialDropout')}", "rate noise_shape data_format")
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


@converter("ops.Cast ops.ConvertToTensor")
def _cast(c: Computation, use: Use) -> Value:
    dtype = keras.backend.standardize_dtype(use.op.dtype or use.x.dtype)
    return c.cast(use.x, dtype) if dtype in nodes.FLOATS else refuse()


@converter("Concatenate ops.Concatenate", "axis", operands=0)
def _concatenate(c: Computation, use: Use) -> Value:
    if not isinstance(use.op.axis, int) or len({len(x.shape) for x in use.inputs}) > 1:
        refuse()
    axis = use.op.axis % len(use.x.shape)
    widths = [x.shape[axis] or refuse() for x in use.inputs]
    known = {i: size for x in use.inputs for i, size in enumerate(x.shape) if size is not None}
    y = c.resized(use.x, known | {axis: sum(widths)})
    return c.node(nodes.Concat, use.inputs, [y], axis=axis).output


@converter("ops.Split", "indices_or_sections axis")
def _split(c: Computation, use: Use) -> Sequence[Value]:
    count, axis = use.op.indices_or_sections, use.op.axis % len(use.x.shape)
    if not isinstance(count, int) or not (size := use.x.shape[axis]) or size % count:
        refuse()
    parts = [c.resized(use.x, {axis: size // count}) for _ in range(count)]
    return list(c.node(nodes.Split, [use.x], parts, axis=axis).outputs)


@converter("Reshape ops.Reshape", "target_shape newshape")
def _reshape(c: Computation, use: Use) -> Value:
    before, after = use.x.shape, use.shape()
    sizes = [math.prod(size or 0 for size in shape[1:]) for shape in (before, after)]
    if not (before and after and sizes[0]) or sizes[0] != sizes[1]:
        refuse()
    y = c.shaped([c.sizes(use.x)[0], *after[1:]], use.x.dtype)
    return c.node(nodes.Reshape, [use.x], [y]).output


@converter("Permute ops.Transpose ops.Swapaxes", "dims axes axis1 axis2")
def _transpose(c: Computation, use: Use) -> Value:
    op, order = use.op, list(range(len(use.x.shape)))
    if hasattr(op, "axis1"):
        order[op.axis1], order[op.axis2] = order[op.axis2], order[op.axis1]
    else:
        axes = (0, *op.dims) if hasattr(op, "dims") else op.axes or order[::-1]
        order = [order[i] for i in axes]
    if order == sorted(order):
        return use.x
    y = c.shaped([c.sizes(use.x)[i] for i in order], use.x.dtype)
    return c.node(nodes.Transpose, [use.x], [y], order=tuple(order)).output


@converter("ShuffleChannel", "groups data_format")
def _shuffle(c: Computation, use: Use) -> Value:
    return c.pointwise(nodes.Shuffle, use.x, axis=use.axis, groups=use.op.groups)
