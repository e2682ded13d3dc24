"""TensorFlow's tensors and ops in the terms of `native.recording`."""

import functools
from typing import Any

import tensorflow as tf

from keras_fused.ir.settings import Shape
from keras_fused.native.adapter import Tensor
from keras_fused.native.recording import Var

_KINDS = {
    **dict.fromkeys(("Add", "AddV2", "AddN"), "add"),
    **dict.fromkeys(("Inv", "Reciprocal"), "reciprocal"),
    **dict.fromkeys(("Reshape", "ExpandDims"), "reshape"),
    **dict.fromkeys(("Split", "SplitV"), "split"),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), "matmul"),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"), "conv"),
    **{name: name.lower() for name in ("Sub", "Mul", "Pow", "Square", "Sqrt", "Rsqrt", "Cast")},
    **{"RealDiv": "div", "Mean": "mean", "Transpose": "transpose", "ConcatV2": "concat"},
}
# What the last op of a pattern can be.
_ENDS = {"add", "mul", "div", "cast", "reshape", "mean", "transpose", "concat", "split"}
_ENDS |= {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Maximum", "SelectV2"}


class GraphVar(Var):
    """Its shape is read when it is asked for, since `set_shape` may refine that at any time."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype.name

    @classmethod
    def of(cls, number: float) -> Var:
        """Returns an op's attribute as an operand."""
        x = Var()
        x.number, x.shape, x.dtype, x.is_plain = number, (), "float32", True
        return x

    @property
    def is_plain(self) -> bool:  # type: ignore[override]
        return self.tensor.shape.rank is not None

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return tuple(self.tensor.shape) if self.is_plain else ()

    @functools.cached_property
    def number(self) -> float | None:  # type: ignore[override]
        is_scalar = self.is_plain and not (self.is_tracked or self.shape)
        value = tf.get_static_value(self.tensor) if is_scalar else None
        return float(value) if value is not None and self.tensor.dtype.is_numeric else None


def kind_of(op: tf.Operation) -> str:
    return _KINDS.get(op.type, op.type)


def describe(op: tf.Operation, function: str = "") -> tuple[str, list[Any], dict[str, Any], bool]:
    """Returns an op's kind, operands and settings, and whether a region may end with it.

    `function` names the activation whose custom gradient the op carries.
    """
    kind, operands = function or kind_of(op), list(op.inputs)
    settings: dict[str, Any] = {}
    if kind in ("mean", "transpose", "concat", "split"):
        value = tf.get_static_value(operands.pop(0 if op.type == "Split" else -1))
        rank = operands[0].shape.rank
        if value is None or not rank:
            return op.type, [], {}, False
        axes = tuple(int(axis) % rank for axis in value.flat)
        name = {"mean": "axes", "transpose": "order"}.get(kind, "axis")
        settings[name] = axes[0] if name == "axis" else axes
    elif op.type == "LeakyRelu":
        operands.append(float(op.get_attr("alpha")))
    elif kind == "cast" and op.get_attr("Truncate"):
        return op.type, [], {}, False
    operands = operands[:1] if kind in ("reshape", "split") else operands
    return (
        kind,
        operands,
        settings,
        bool(function or kind in _ENDS) and op.outputs[0].dtype.is_floating,
    )
