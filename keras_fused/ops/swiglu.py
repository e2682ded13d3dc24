"""SwiGLU and GeGLU: `silu(x) * y` and `gelu(x) * y`."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from keras import ops

from keras_fused import arguments, native
from keras_fused.ir.settings import GATES, SILU, Function
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime import reference


@symbolic
def swiglu(x: Tensor, y: Tensor = None, axis: int = -1) -> Tensor:
    """Computes `silu(x) * y`.

    Args:
        x: The gate. Without `y`, the gate and then the value, joined along `axis`.
        y: The value, with the shape of `x`.
        axis: The axis that is halved when there is no `y`.

    Example:
        >>> print(f"{kf.ops.swiglu([1.0, 2.0])[0]:.5f}")
        1.46212
    """
    return gated(x, y, axis, SILU)


@symbolic
def geglu(x: Tensor, y: Tensor = None, axis: int = -1, approximate: bool = True) -> Tensor:
    """Computes `gelu(x) * y`. It takes the arguments of `swiglu`.

    Args:
        approximate: Whether GELU is the one by `tanh`, as in Gemma.

    Example:
        >>> print(f"{kf.ops.geglu([1.0, 2.0], approximate=False)[0]:.5f}")
        1.68269
    """
    kind = "tanh_gelu" if arguments.flag("approximate", approximate) else "gelu"
    return gated(x, y, axis, Function(kind))


def gated(x: Tensor, y: Tensor, axis: int, function: Function) -> Tensor:
    """Computes `function(x) * y`, for one of `GATES`."""
    x, y, axis, _ = _operands(x, y, axis)
    if _has_kernel(x, y, axis=axis):
        return native.call("SwiGLU", x=x, y=y, axis=axis, gate=GATES.index(function))
    return _reference(x, y, axis=axis, function=function)


def swiglu_grad(grad_output: Tensor, x: Tensor, y: Tensor = None, axis: int = -1) -> Tensor:
    """Computes the gradient of `swiglu(x, y, axis)` from that of its output.

    Returns:
        The gradient of `x`, or with `y` a pair of gradients.
    """
    x, y, axis, shape = _operands(x, y, axis)
    grad = arguments.shaped("grad_output", grad_output, shape, arguments.dtype_of(x))
    if _has_kernel(grad, x, y, axis=axis):
        grads = native.call("SwiGLUGrad", grad=grad, x=x, y=y, axis=axis, want_x=1, want_y=1)
    else:
        grads = _reference_grad(grad, *([x] if y is None else [x, y]), axis=axis)
    return grads[0] if y is None else tuple(grads)


def halved_shape(shape: Sequence[int | None], axis: int) -> arguments.Shape:
    """Returns the output's shape for a packed input."""
    index = arguments.axis_index(axis, shape)
    size = shape[index]
    if size is not None and size % 2:
        raise ValueError(
            f"A gate needs an even size along axis {axis}. Received: shape {tuple(shape)}"
        )
    return (*shape[:index], None if size is None else size // 2, *shape[index + 1 :])


def _has_kernel(*operands: Tensor, axis: int) -> bool:
    return native.enabled(*operands, mixes_rows=axis == 0 and operands[-1] is None)


def _operands(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor, int, arguments.Shape]:
    x = arguments.floats("x", x)
    if y is None:
        return x, None, arguments.axis_index(axis, x.shape), halved_shape(x.shape, axis)
    return x, arguments.like("y", y, x), 0, tuple(x.shape)


def _reference(x: Tensor, y: Tensor = None, *, axis: int, function: Function = SILU) -> Tensor:
    first, second = map(arguments.widen, ops.split(x, 2, axis) if y is None else (x, y))
    return ops.cast(reference.activate(first, function) * second, x.dtype)


def _reference_grad(grad: Tensor, *inputs: Tensor, **settings: Any) -> list[Tensor]:
    return native.backend().vjp(lambda *x: _reference(*x, **settings), inputs, grad)


@native.gradient_of("SwiGLU")
def _gradient(op: SimpleNamespace, grads: SimpleNamespace, wanted: set[str]) -> dict[str, Tensor]:
    wants = {"want_x": "x" in wanted, "want_y": "y" in wanted}
    grad_x, grad_y = native.call("SwiGLUGrad", grad=grads.out, **vars(op), **wants)
    return {name: grad for name, grad in [("x", grad_x), ("y", grad_y)] if name in wanted}


@native.gradient_of("SwiGLUGrad")
def _second(op: SimpleNamespace, grads: SimpleNamespace, _: set[str]) -> dict[str, Tensor]:
    inputs = [op.x] if op.y is None else [op.x, op.y]
    given = [(grads.grad_x, op.want_x or op.y is None), (grads.grad_y, op.want_y)]
    upstream = [g if real and g is not None else ops.zeros_like(op.x) for g, real in given]
    first = functools.partial(_reference_grad, axis=op.axis, function=GATES[op.gate])
    found = native.backend().vjp(first, [op.grad, *inputs], upstream[: len(inputs)])
    return dict(zip(("grad", "x", "y"), found, strict=False))
