"""Clipping to a range."""

import numbers
from types import SimpleNamespace
from typing import Any

import numpy as np
from keras import ops

from keras_fused import arguments, native
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime import reference


@symbolic
def clip(
    x: Tensor, min_value: Any = None, max_value: Any = None, gradient_at_bounds: bool = True
) -> Tensor:
    """Clips `x` to `[min_value, max_value]`. NaN stays NaN.

    Args:
        x: A floating tensor.
        min_value: A number, a scalar tensor, or `None` for no bound. It is rounded to `x`'s dtype.
        max_value: The same. Tensor bounds get gradients, and are not compared with each other.
        gradient_at_bounds: Whether the gradient passes where `x` equals a bound.

    Example:
        >>> kf.ops.clip([-2.0, 0.5, 9.0], 0, 6).numpy()
        array([0. , 0.5, 6. ], dtype=float32)
    """
    given = _operands(x, min_value, max_value) | {"gradient_at_bounds": gradient_at_bounds}
    return native.call("Clip", **given) if native.enabled(given["x"]) else reference.clip(**given)


def clip_grad(
    grad_output: Tensor,
    x: Tensor,
    min_value: Any = None,
    max_value: Any = None,
    gradient_at_bounds: bool = True,
) -> Tensor:
    """Computes the gradient of `clip(x, ...)` from that of its output."""
    given = _operands(x, min_value, max_value) | {"gradient_at_bounds": gradient_at_bounds}
    grad = arguments.like("grad_output", grad_output, given["x"])
    if native.enabled(grad, given["x"]):
        return native.call("ClipGrad", grad=grad, **given)
    return native.backend().vjp(lambda x: reference.clip(**given | {"x": x}), [given["x"]], grad)[0]


def constant_bounds(min_value: Any, max_value: Any) -> tuple[float | None, float | None]:
    """Checks bounds that are numbers, `None` or scalar constants, and returns them as numbers."""

    def constant(name: str, bound: Any) -> float | None:
        if getattr(bound, "shape", None) == ():
            bound = np.asarray(bound, "float64").item()
        return None if bound is None else arguments.number(name, bound)

    low, high = constant("min_value", min_value), constant("max_value", max_value)
    if low is not None and high is not None and low > high:
        raise ValueError(
            "`min_value` must not exceed `max_value`. "
            f"Received: min_value={min_value}, max_value={max_value}"
        )
    return low, high


def _operands(x: Tensor, min_value: Any, max_value: Any) -> dict[str, Any]:
    x = arguments.floats("x", x)
    bounds = {"min_value": min_value, "max_value": max_value}
    constant_bounds(*(b if isinstance(b, numbers.Real | str) else None for b in bounds.values()))
    wide = arguments.wide_dtype(x)
    low, high = (
        None if bound is None else ops.cast(arguments.shaped(name, bound, (), wide), x.dtype)
        for name, bound in bounds.items()
    )
    return {"x": x, "low": low, "high": high}


@native.gradient_of("Clip")
def _gradient(op: SimpleNamespace, grads: SimpleNamespace, wanted: set[str]) -> dict[str, Tensor]:
    found = {"x": native.call("ClipGrad", grad=grads.out, **vars(op))}
    if bounds := sorted(wanted - {"x"}):

        def by_bounds(*values: Tensor) -> Tensor:
            return reference.clip(**vars(op) | dict(zip(bounds, values, strict=True)))

        values = [getattr(op, name) for name in bounds]
        found.update(zip(bounds, native.backend().vjp(by_bounds, values, grads.out), strict=True))
    return found


@native.gradient_of("ClipGrad")
def _second(op: SimpleNamespace, grads: SimpleNamespace, _: set[str]) -> dict[str, Tensor]:
    return {"grad": native.call("ClipGrad", **vars(op) | {"grad": grads.grad_x})}
