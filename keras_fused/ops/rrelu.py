"""RReLU: a leaky ReLU whose slopes are random in training."""

from types import SimpleNamespace
from typing import Any

import keras
from keras import ops

from keras_fused import arguments, native
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic


@symbolic
def rrelu(
    x: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    seed: Any = None,
    return_noise: bool = False,
) -> Any:
    """Multiplies each negative element by a slope.

    Args:
        x: A floating tensor.
        lower: The smallest slope, at least 0.
        upper: The largest slope, at most 1.
        training: Whether each element draws its own slope, uniform in `[lower, upper]`. Otherwise
            all have the mean.
        seed: A `keras.random.SeedGenerator`, or an int, which draws the same slopes on every call.
            Each replica of a `tf.distribute` strategy draws its own.
        return_noise: Whether to return the slopes too. They are 1 where `x >= 0`.

    Returns:
        The output, or a pair of the output and the slopes.

    Example:
        >>> kf.ops.rrelu([-4.0, 4.0], 0.25, 0.75).numpy()
        array([-2.,  4.], dtype=float32)
    """
    x = arguments.floats("x", x)
    lower, upper = slope_range(lower, upper)
    if not (arguments.is_integer(seed) or isinstance(seed, keras.random.SeedGenerator | None)):
        raise arguments.refusal("seed", seed, "None, an int or a SeedGenerator")
    if native.enabled(x):
        words = _next_seed(seed) if training else None
        slopes = {"lower": native.real(lower), "upper": native.real(upper)}
        out, noise = native.call("RReLU", x=x, seed=words, **slopes, return_noise=return_noise)
    else:
        wide = arguments.wide_dtype(x)
        if training:
            slopes = ops.cast(_uniform(ops.shape(x), lower, upper, wide, seed), x.dtype)
        else:
            slopes = ops.convert_to_tensor((lower + upper) / 2, wide)
        out = _reference(x, slopes)
        noise = ops.cast(ops.where(x < 0, slopes, ops.ones_like(slopes)), x.dtype)
    return (out, noise) if return_noise else out


def rrelu_grad(grad_output: Tensor, x: Tensor, noise: Tensor) -> Tensor:
    """Computes the gradient of `rrelu(x)` from that of its output, and the slopes it returned."""
    x = arguments.floats("x", x)
    grad, noise = arguments.like("grad_output", grad_output, x), arguments.like("noise", noise, x)
    if native.enabled(grad, x, noise):
        return native.call("RReLUGrad", grad=grad, x=x, noise=noise)
    return native.backend().vjp(lambda x: _reference(x, noise), [x], grad)[0]


def slope_range(lower: float, upper: float) -> tuple[float, float]:
    """Checks that `0 <= lower <= upper <= 1`."""
    lower, upper = arguments.number("lower", lower, 0, 1), arguments.number("upper", upper, 0, 1)
    if lower > upper:
        raise ValueError(f"`lower` must not exceed `upper`. Received: lower={lower}, upper={upper}")
    return lower, upper


def _next_seed(seed: Any) -> Tensor:
    if seed is None:  # Keras offers its global generator only through a draw
        words = keras.random.randint((2,), 0, 2**31 - 1)
    else:
        words = [int(seed) % 2**63, 0] if arguments.is_integer(seed) else seed.next()
    return native.backend().seed_operand(words)


def _uniform(shape: Any, lower: float, upper: float, dtype: str, seed: Any) -> Tensor:
    if native.replica() is None:
        return keras.random.uniform(shape, lower, upper, dtype, seed)
    # `keras.random` takes no seed that is a tensor, as a replica's is.
    return native.backend().uniform(shape, _next_seed(seed), lower, upper, dtype)


def _reference(x: Tensor, slopes: Tensor) -> Tensor:
    wide = arguments.widen(x)
    return ops.cast(ops.where(wide < 0, wide * ops.cast(slopes, wide.dtype), wide), x.dtype)


@native.gradient_of("RReLU")
def _gradient(op: SimpleNamespace, grads: SimpleNamespace, _: set[str]) -> dict[str, Tensor]:
    if grads.out is None:
        return {}
    drawn = {"seed": op.seed, "lower": op.lower, "upper": op.upper}
    return {"x": native.call("RReLUGrad", grad=grads.out, x=op.x, **drawn)}


@native.gradient_of("RReLUGrad")
def _second(op: SimpleNamespace, grads: SimpleNamespace, wanted: set[str]) -> dict[str, Tensor]:
    found = {"grad": native.call("RReLUGrad", **vars(op) | {"grad": grads.grad_x})}
    if "noise" in wanted:
        found["noise"] = ops.where(op.x < 0, op.grad * grads.grad_x, ops.zeros_like(op.x))
    return found
