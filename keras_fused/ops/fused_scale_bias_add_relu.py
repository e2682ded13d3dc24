"""The end of a residual block, once its statistics are known."""

from keras_fused import arguments
from keras_fused.ir.nodes import Activation, Add
from keras_fused.ir.settings import RELU
from keras_fused.native import Tensor
from keras_fused.ops.convolution_arguments import scale_and_bias
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime import Computation, compute


@symbolic
def fused_scale_bias_add_relu(
    x1: Tensor,
    scale1: Tensor,
    bias1: Tensor,
    x2: Tensor,
    scale2: Tensor = None,
    bias2: Tensor = None,
    *,
    fuse_dual: bool | None = None,
    exhaustive_search: bool = False,
    data_format: str | None = None,
) -> Tensor:
    """Computes `relu(x1 * scale1 + bias1 + x2)` in one pass. It is differentiable.

    Args:
        x1: A floating tensor of rank 2 or more.
        scale1: One number for each channel, as is `bias1`.
        x2: The shortcut, with the shape of `x1`.
        scale2: With `bias2`, makes the shortcut `x2 * scale2 + bias2`.
        fuse_dual: Whether to use `scale2` and `bias2`. `None` uses them if they are given.
        exhaustive_search: Has no effect, as this op has a single kernel.
        data_format: As in `shuffle_channel`.

    Example:
        >>> kf.ops.fused_scale_bias_add_relu([[1.0, -3.0]], [2, 2], [1, 1], [[1.0, 1.0]]).numpy()
        array([[4., 0.]], dtype=float32)
    """
    arguments.flag("exhaustive_search", exhaustive_search)
    axis = arguments.channel_axis(data_format)
    x1 = arguments.floats("x1", x1)
    if len(x1.shape) < 2:
        raise ValueError(f"`x1` must have rank 2 or more. Received: shape {tuple(x1.shape)}")
    x1, x2 = (arguments.move_axis(x, axis, -1) for x in (x1, arguments.like("x2", x2, x1)))
    if fuse_dual is None:
        fuse_dual = scale2 is not None or bias2 is not None
    c = Computation()
    main, shortcut = scale_and_bias(c, c.tensor(x1), "1", scale1, bias1), c.tensor(x2)
    if fuse_dual:
        shortcut = scale_and_bias(c, shortcut, "2", scale2, bias2)
    (out,) = compute(c, c.pointwise(Activation, c.pointwise(Add, main, shortcut), function=RELU))
    return arguments.move_axis(out, -1, axis)
