"""Layer, RMS and group norm, whose statistics are taken within one sample."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.frontend import stock
from keras_fused.ir.nodes import Add, GroupNorm, LayerNorm, Value
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime import Computation, compute


@symbolic
def layer_norm(
    x: Tensor,
    gamma: Tensor = None,
    beta: Tensor = None,
    epsilon: float = 1e-3,
    residual: Tensor = None,
) -> Any:
    """Gives the last axis a mean of 0 and a variance of 1, and then scales and shifts it.

    Args:
        x: A floating tensor.
        gamma: The scale, with one number for each channel. `beta`, the shift, is alike.
        epsilon: Is added to the variance.
        residual: A tensor with the shape of `x`, which is added to it first.

    Returns:
        The output, or with `residual` a list of the output and the sum.

    Example:
        >>> kf.ops.layer_norm([[1.0, 3.0]], epsilon=0).numpy()
        array([[-1.,  1.]], dtype=float32)
    """
    return _over_rows(x, residual, epsilon, gamma, beta, centers=True)


@symbolic
def rms_norm(
    x: Tensor, scale: Tensor = None, epsilon: float = 1e-6, residual: Tensor = None
) -> Any:
    """Divides the last axis by its root mean square, and then scales it.

    The arguments and the result are as in `layer_norm`.

    Example:
        >>> kf.ops.rms_norm([[2.0, -2.0]], [1, 3], epsilon=0).numpy()
        array([[ 1., -3.]], dtype=float32)
    """
    return _over_rows(x, residual, epsilon, scale, None, centers=False)


@symbolic
def group_norm(
    x: Tensor,
    gamma: Tensor = None,
    beta: Tensor = None,
    groups: int = 32,
    axis: int = -1,
    epsilon: float = 1e-3,
    activation: Any = None,
) -> Tensor:
    """Normalises each group of channels in each sample, scales and shifts it, and activates it.

    Args:
        x: A floating tensor of rank 2 or more.
        gamma: The scale, with one number for each channel. `beta`, the shift, is alike.
        groups: How many groups the channels make. -1 is instance norm, with one for each.
        axis: The channel axis. Any but the last costs a transpose each way.
        epsilon: Is added to the variance.
        activation: A name or a function. One that the kernels lack costs a pass of its own.

    Example:
        >>> x = [[1.0, 3.0, 8.0, 4.0]]
        >>> kf.ops.group_norm(x, groups=2, epsilon=0, activation="relu").numpy()
        array([[0., 1., 1., 0.]], dtype=float32)
    """
    c = Computation()
    y = c.tensor(arguments.floats("x", x))
    groups, axis = groups_and_axis(y.shape, groups, axis)
    weights = {
        "gamma": _weight(c, "gamma", gamma, y, 1.0, axis),
        "beta": _weight(c, "beta", beta, y, 0.0, axis),
    }
    epsilon = arguments.number("epsilon", epsilon, 0)
    y = c.pointwise(GroupNorm, y, axis=axis, groups=groups, epsilon=epsilon, **weights)
    return compute(c, stock.apply(c, keras.activations.get(activation), y))[0]


def groups_and_axis(shape: arguments.Shape, groups: int, axis: int) -> tuple[int, int]:
    """Checks that the groups divide the channels, and counts both from the front."""
    index = arguments.axis_index(axis, shape)
    if index == 0:
        raise ValueError(f"`axis` cannot be the batch's. Received: axis={axis} for shape {shape}")
    width = width_of(shape, index)
    if group_count(groups) != -1 and width % groups:
        raise ValueError(
            f"`groups` must divide the channels. Received: groups={groups} for {width} channels"
        )
    return width if groups == -1 else int(groups), index


def group_count(groups: int) -> int:
    """Checks a number of groups."""
    if not arguments.is_integer(groups) or (groups < 1 and groups != -1):
        raise arguments.refusal("groups", groups, "a positive integer, or -1")
    return int(groups)


def width_of(shape: arguments.Shape, axis: int = -1) -> int:
    """Checks that a shape has a known number of channels."""
    if not shape or not (width := shape[axis]):
        raise ValueError(f"The channels must be known, and at least 1. Received: shape {shape}")
    return width


def _weight(
    c: Computation, name: str, given: Tensor, x: Value, neutral: float, axis: int = -1
) -> Value:
    shape = [x.shape[axis]]
    source = neutral if given is None else arguments.shaped(name, given, shape, x.wide)
    return c.weight(name, source, x, shape)


def _over_rows(
    x: Tensor, residual: Tensor, epsilon: float, gamma: Tensor, beta: Tensor, centers: bool
) -> Any:
    c, x = Computation(), arguments.floats("x", x)
    total = c.tensor(x)
    width_of(total.shape)
    if residual is not None:
        total = c.pointwise(Add, total, c.tensor(arguments.like("residual", residual, x)))
    weights = {"gamma": _weight(c, "gamma" if centers else "scale", gamma, total, 1.0)}
    weights |= {} if beta is None else {"beta": _weight(c, "beta", beta, total, 0.0)}
    epsilon = arguments.number("epsilon", epsilon, 0)
    out = c.pointwise(LayerNorm, total, epsilon=epsilon, centers=centers, **weights)
    return compute(c, out)[0] if residual is None else compute(c, out, total)
