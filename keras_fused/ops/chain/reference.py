"""A chain in plain `keras.ops`, for autodiff to differentiate."""

import math
from collections.abc import Sequence

from keras import ops

from keras_fused.native import Tensor
from keras_fused.ops.arguments import widen
from keras_fused.ops.chain.replicas import count_rows, pooled
from keras_fused.ops.chain.units import (
    NO_PADDING,
    Activation,
    Branch,
    Convolution,
    Moments,
    Padding,
    Pool,
    Unit,
    Weights,
)


def run(
    units: Sequence[Unit], inputs: Sequence[Tensor], weights: Sequence[Weights]
) -> tuple[Tensor, list[Moments | None]]:
    """Computes what `run_chain` does."""
    values, remaining = list(inputs), iter(weights)
    found: list[Moments | None] = []
    for unit in units:
        terms = []
        for branch, x in zip(unit.branches, (values[-1], values[unit.source]), strict=False):
            term, taken = _branch(branch, x, next(remaining), unit.raw)
            terms.append(term)
            found.append(taken)
        out = ops.cast(activate(sum(terms[1:], terms[0]), unit.activation), inputs[0].dtype)
        values.append(max_pool(out, unit.pool) if unit.pool else out)
    return values[-1], found


def _branch(branch: Branch, x: Tensor, w: Weights, raw: bool) -> tuple[Tensor, Moments | None]:
    y = widen(convolve(x, w.kernel, branch.convolution) if branch.convolution else x)
    if w.bias is not None:
        y = y + w.bias
    taken = moments(y) if w.takes_moments else None
    if taken and branch.synchronized:
        taken = pooled(taken, y)
    if w.gamma is None or raw:
        return y, taken
    mean, variance, _ = taken or Moments(ops.stop_gradient(w.mean), ops.stop_gradient(w.variance))
    return (y - mean) * (ops.rsqrt(variance + branch.epsilon) * w.gamma) + w.beta, taken


def channel_mean(x: Tensor) -> Tensor:
    """Returns each channel's mean, which is zero if there are no rows."""
    rows = count_rows(x, x.dtype)
    return ops.sum(x, tuple(range(len(x.shape) - 1))) / ops.cast(ops.maximum(rows, 1), x.dtype)


def moments(x: Tensor) -> Moments:
    """Returns the moments of a wide tensor."""
    mean = channel_mean(x)
    return Moments(mean, channel_mean(ops.square(x - mean)))


def _padded(x: Tensor, padding: Padding) -> tuple[Tensor, str]:
    if isinstance(padding, str):
        return x, padding
    return (x if padding == NO_PADDING else ops.pad(x, ((0, 0), *padding, (0, 0)))), "valid"


def convolve(x: Tensor, kernel: Tensor, convolution: Convolution) -> Tensor:
    """Runs the framework's convolution, in the dtype of `x`."""
    shape = convolution.output_shape(x.shape, kernel.shape)
    if 0 in shape and None not in shape:  # oneDNN would answer with the input's shape
        return ops.zeros(shape, x.dtype) * ops.sum(x) * ops.cast(ops.sum(kernel), x.dtype)
    x, padding = _padded(x, convolution.padding)
    function = ops.depthwise_conv if convolution.depthwise else ops.conv
    kernel = ops.cast(kernel, x.dtype)
    return function(x, kernel, convolution.strides, padding, "channels_last", convolution.dilation)


def max_pool(x: Tensor, pool: Pool) -> Tensor:
    """Runs the framework's max-pool."""
    shape = pool.output_shape(x.shape)
    if 0 in shape and None not in shape:  # oneDNN would end the process
        return ops.reshape(x, shape)
    x, padding = _padded(x, pool.padding)
    return ops.max_pool(x, pool.size, pool.strides, padding, "channels_last")


def activate(z: Tensor, activation: Activation) -> Tensor:
    """Applies an activation. NaN stays NaN."""
    if not activation.is_rectifier:
        return ops.silu(z) if activation.kind == "silu" else z * ops.relu6(z + 3) / 6
    if activation.slope != 1:
        z = ops.where(z <= 0, z * activation.slope if activation.slope else ops.zeros_like(z), z)
    if math.isfinite(activation.ceiling):
        z = ops.where(z >= activation.ceiling, ops.zeros_like(z) + activation.ceiling, z)
    return z
