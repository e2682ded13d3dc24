"""The converters of sums and products."""

import operator
from typing import Any

import keras

from keras_fused import arguments
from keras_fused.frontend.converters.table import Use, converter, is_plain_tensor, refuse, rounded
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.runtime import Computation


@converter("Add", operands=0)
@converter("ops.Add", operands=2)
def _sum(c: Computation, use: Use) -> Value:
    total, *others = use.inputs
    if use.constants:
        return c.pointwise(nodes.Shift, total, amount=_number(use))
    for x, shift in (use.inputs, use.inputs[::-1]) if len(others) == 1 else ():
        axis = _gated_axis(c, x, shift, isinstance(use.op, keras.Layer))
        if axis is not None and not c.same_shape(x, shift):
            return c.pointwise(nodes.Offset, x, shift, axis=axis)
    if not total.shape or not all(c.same_shape(total, x) for x in others):
        refuse("it may broadcast one operand")
    for x in others:
        total = c.pointwise(nodes.Add, total, x)
    return total


@converter("Multiply ops.Multiply", operands=2)
def _product(c: Computation, use: Use) -> Value:
    if use.constants and _is_number(*use.constants):
        return _times_number(c, use.x, _number(use))
    if use.constants:
        return _times_tensor(c, use.x, use.constants[0])
    if use.x is use.inputs[1]:
        refuse()
    if use.x.shape and c.same_shape(*use.inputs):
        return c.pointwise(nodes.Multiply, *use.inputs)
    for x, gate in (use.inputs, use.inputs[::-1]):
        if (axis := _gated_axis(c, x, gate, isinstance(use.op, keras.Layer))) is not None:
            return c.pointwise(nodes.Scale, x, gate, axis=axis)
    refuse("it may broadcast one operand")


@converter("ops.Divide ops.TrueDivide", operands=2)
def _quotient(c: Computation, use: Use) -> Value:
    return _times_number(c, use.x, 1 / (_number(use) or refuse()))


def _is_number(constant: Any) -> bool:
    """NumPy's numbers are not, since they may promote the tensor's dtype."""
    return type(constant) in (int, float)


def _number(use: Use) -> float:
    """Returns the other operand, which must be a number."""
    is_number = use.constants and _is_number(*use.constants)
    return rounded(use.constants[0], use.x) if is_number else refuse()


def _times_number(c: Computation, x: Value, number: float) -> Value:
    return c.pointwise(nodes.Rescale, x, factor=c.weight("factor", number, x, [1]), is_number=True)


def _times_tensor(c: Computation, x: Value, factor: Any) -> Value:
    """Keras's op widens a 16-bit factor, as under mixed precision."""
    if not is_plain_tensor(factor):
        refuse()
    shape = tuple(size if isinstance(size, int) else None for size in factor.shape)
    whole = (1,) * (len(x.shape) - len(shape)) + shape
    allowed = [{1, size} if i in (0, len(x.shape) - 1) else {1} for i, size in enumerate(x.shape)]
    fits = len(whole) == len(x.shape) and all(map(operator.contains, allowed, whole))
    narrower = ("float16", "bfloat16") if x.dtype == "float32" else ()
    if not fits or arguments.dtype_of(factor) not in (x.dtype, *narrower) or len(x.shape) < 2:
        refuse("it may broadcast one operand")
    weight = c.weight("factor", factor, x, whole)
    return c.pointwise(nodes.Rescale, x, factor=weight, is_number=False)


def _gated_axis(c: Computation, x: Value, gate: Value, expands: bool) -> int | None:
    """Returns the axis of the channels, if `gate` has one number for each in each sample."""
    if len(x.shape) < 3:
        return None
    last = len(x.shape) - 1
    if expands and gate.shape == (x.shape[0], x.shape[-1]):  # the layer inserts the missing axes
        return last if x.shape[-1] else None
    for axis in (last, 1):
        kept = tuple(size if i in (0, axis) else 1 for i, size in enumerate(x.shape))
        if gate.shape == kept and c.sizes(gate)[axis] == c.sizes(x)[axis]:
            return axis
    return None
