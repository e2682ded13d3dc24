"""A convolution between the second half of one batch norm and the first half of the next."""

from typing import Any, NamedTuple

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops import arguments
from keras_fused.ops.chain import reference, run_chain
from keras_fused.ops.chain.units import RELU, Branch, Unit, Weights
from keras_fused.ops.convolution_arguments import convolution_of, image, scale_and_bias
from keras_fused.ops.moving_average import moving_average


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
    convolution, kernel = convolution_of(
        x, weight, strides, paddings, dilations, padding_algorithm, groups, exhaustive_search
    )
    momentum = arguments.number("momentum", momentum, 0, 1)
    epsilon = arguments.number("epsilon", epsilon, 0)
    gamma = arguments.per_channel("bn_scale", bn_scale, kernel)
    beta = arguments.per_channel("bn_bias", bn_bias, kernel)
    running_mean = arguments.per_channel("running_mean", running_mean, kernel)
    running_var = arguments.per_channel("running_var", running_var, kernel)

    units = [Unit(Branch(convolution, epsilon), raw=True)]
    weights = [Weights(kernel, gamma=gamma, beta=beta)]
    if scale is not None or bias is not None:
        units.insert(0, Unit(Branch(), RELU))
        weights.insert(0, scale_and_bias("", scale, bias, x))
    out, (*_, moments) = run_chain(units, [x], weights)
    assert moments
    mean, variance, _ = moments
    if native.enabled():
        mean, variance = native.backend().with_gradient_of(
            lambda y: list(reference.moments(arguments.widen(y))[:2]), [out], lambda _: moments[:2]
        )
    inv_std = ops.rsqrt(variance + epsilon)
    eq_scale = gamma * inv_std
    return ConvBNOutputs(
        arguments.move_axis(out, -1, axis),
        moving_average(running_mean, mean, momentum, ops.shape(out)),
        moving_average(running_var, variance, momentum, ops.shape(out)),
        mean,
        inv_std,
        eq_scale,
        beta - mean * eq_scale,
    )
