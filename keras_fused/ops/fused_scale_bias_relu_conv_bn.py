"""A convolution between the second half of one batch norm and the first half of the next."""

from typing import Any, NamedTuple

from keras import ops

from keras_fused import arguments, native
from keras_fused.ir.nodes import Activation
from keras_fused.ir.settings import RELU
from keras_fused.native import Tensor
from keras_fused.ops.convolution_arguments import convolution_of, image, scale_and_bias
from keras_fused.runtime import Computation, compute, statistics


class ConvBNOutputs(NamedTuple):
    """The results of `fused_scale_bias_relu_conv_bn`."""

    out: Tensor
    running_mean: Tensor
    running_var: Tensor
    saved_mean: Tensor
    saved_inv_std: Tensor
    eq_scale: Tensor
    eq_bias: Tensor


def fused_scale_bias_relu_conv_bn(
    x: Tensor,
    weight: Tensor,
    *,
    bn_scale: Tensor,
    bn_bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str | None = None,
    exhaustive_search: bool = False,
) -> ConvBNOutputs:
    """Computes `conv(relu(x * scale + bias))` and its batch statistics. It is differentiable.

    Args:
        x: Images, of rank 4.
        weight: The kernel, as (height, width, in, out).
        bn_scale: The gamma of the batch norm that follows. `bn_bias` is its beta.
        running_mean: With `running_var`, its moving statistics. They are not changed in place.
        scale: With `bias`, one number for each channel of `x`. Without them, `conv(x)`.
        momentum: As in `BatchNormalization`, as is `epsilon`.
        strides: This and the rest are as in `fused_dconv_drelu_dbn`.

    Returns:
        `out`, which is not yet normalised, the new moving statistics, the batch's mean and inverse
        deviation, and batch norm as one multiply-add: `out * eq_scale + eq_bias`.

    Example:
        >>> ones, zeros = np.ones(8), np.zeros(8)
        >>> kf.ops.fused_scale_bias_relu_conv_bn(
        ...     np.ones((2, 5, 5, 4)), np.ones((3, 3, 4, 8)),
        ...     bn_scale=ones, bn_bias=zeros, running_mean=zeros, running_var=ones,
        ... ).out.shape
        TensorShape([2, 3, 3, 8])
    """
    axis = arguments.channel_axis(data_format)
    x = image("x", x, axis)
    geometry = (strides, paddings, dilations, padding_algorithm, groups)
    window, kernel = convolution_of(x, weight, *geometry)
    search = arguments.flag("exhaustive_search", exhaustive_search)
    momentum = arguments.number("momentum", momentum, 0, 1)
    epsilon = arguments.number("epsilon", epsilon, 0)
    gamma = arguments.per_channel("bn_scale", bn_scale, kernel)
    beta = arguments.per_channel("bn_bias", bn_bias, kernel)
    running_mean = arguments.per_channel("running_mean", running_mean, kernel)
    running_var = arguments.per_channel("running_var", running_var, kernel)

    c = Computation()
    y = c.tensor(x)
    if scale is not None or bias is not None:
        y = c.pointwise(Activation, scale_and_bias(c, y, "", scale, bias), function=RELU)
    y = c.conv(y, 3, c.weight("weight", kernel, y), window)
    weights = {"gamma": c.weight("bn_scale", gamma, y), "beta": c.weight("bn_bias", beta, y)}
    norm = c.norm(y, 3, "measure", **weights, epsilon=epsilon)
    assert norm.moments
    out, *measured, rows = compute(c, norm.output, *norm.moments, search=search)
    mean, variance = measured
    if native.enabled(x):
        mean, variance = native.backend().with_gradient_of(
            lambda y: statistics.moments(arguments.widen(y)), [out], lambda _: measured
        )
    inv_std = ops.rsqrt(variance + epsilon)
    eq_scale = gamma * inv_std
    running_mean = statistics.moving_average(running_mean, mean, momentum, rows)
    running_var = statistics.moving_average(running_var, variance, momentum, rows)
    out, eq_bias = arguments.move_axis(out, -1, axis), beta - mean * eq_scale
    return ConvBNOutputs(out, running_mean, running_var, mean, inv_std, eq_scale, eq_bias)
