"""ShuffleNet's channel shuffle."""

from collections.abc import Sequence
from types import SimpleNamespace

from keras_fused import arguments, native
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime.reference import shuffle


@symbolic
def shuffle_channel(x: Tensor, groups: int, data_format: str | None = None) -> Tensor:
    """Sends channel `i * (channels / groups) + j` to `j * groups + i`.

    Args:
        x: A floating tensor of rank 2 to 5.
        groups: A divisor of the number of channels.
        data_format: `"channels_last"`, `"channels_first"`, `"NHWC"` or `"NCHW"`. `None` follows
            Keras's setting.

    Example:
        >>> kf.ops.shuffle_channel([[0.0, 1, 2, 3, 4, 5]], 2).numpy()
        array([[0., 3., 1., 4., 2., 5.]], dtype=float32)
    """
    x = arguments.floats("x", x)
    axis = shuffled_axis(x.shape, groups, data_format)
    if native.enabled(x):
        return native.call("ShuffleChannel", x=x, groups=groups, axis=axis)
    return shuffle(x, groups, axis)


def shuffle_channel_grad(
    grad_output: Tensor, groups: int, data_format: str | None = None
) -> Tensor:
    """Computes the gradient of `shuffle_channel`, which is the inverse permutation."""
    grad = arguments.floats("grad_output", grad_output)
    axis = shuffled_axis(grad.shape, groups, data_format)
    if native.enabled(grad):
        return native.call("ShuffleChannelGrad", x=grad, groups=groups, axis=axis)
    return native.backend().vjp(lambda x: shuffle(x, groups, axis), [grad], grad)[0]


def shuffled_axis(shape: Sequence[int | None], groups: int, data_format: str | None) -> int:
    """Checks that a tensor of this shape can be shuffled, and returns its channel axis."""
    arguments.integer("groups", groups, 1)
    if not 2 <= len(shape) <= 5:
        raise ValueError(f"A channel shuffle needs rank 2 to 5. Received: shape {tuple(shape)}")
    axis = arguments.channel_axis(data_format) % len(shape)
    if (shape[axis] or 0) % groups:
        raise ValueError(
            f"`groups` must divide the {shape[axis]} channels. Received: groups={groups}"
        )
    return axis


@native.gradient_of("ShuffleChannel")
def _gradient(op: SimpleNamespace, grads: SimpleNamespace, _: set[str]) -> dict[str, Tensor]:
    return {"x": native.call("ShuffleChannelGrad", x=grads.out, groups=op.groups, axis=op.axis)}


@native.gradient_of("ShuffleChannelGrad")
def _second(op: SimpleNamespace, grads: SimpleNamespace, _: set[str]) -> dict[str, Tensor]:
    return {"x": native.call("ShuffleChannel", x=grads.out, groups=op.groups, axis=op.axis)}
