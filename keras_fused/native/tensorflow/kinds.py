"""TensorFlow's tensors and ops in the terms of `native.recording`."""

import functools
import re
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from keras_fused.ir.settings import Shape
from keras_fused.native.adapter import Tensor
from keras_fused.native.recording import Step, Var

_KINDS = {
    **dict.fromkeys(("Add", "AddV2", "AddN"), "add"),
    **dict.fromkeys(("Inv", "Reciprocal"), "reciprocal"),
    **dict.fromkeys(("Reshape", "ExpandDims"), "reshape"),
    **dict.fromkeys(("Split", "SplitV"), "split"),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), "matmul"),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"), "conv"),
    **{name: name.lower() for name in ("Sub", "Mul", "Pow", "Square", "Sqrt", "Rsqrt", "Cast")},
    **{name: name.lower() for name in ("Neg", "Tanh", "Erf", "Erfc")},
    **{"Tile": "broadcast", "BroadcastTo": "broadcast", "SelectV2": "select", "BiasAdd": "bias"},
    **{"RealDiv": "div", "Mean": "mean", "Transpose": "transpose", "ConcatV2": "concat"},
}
# What the last op of a pattern can be.
_ENDS = {"add", "mul", "div", "cast", "reshape", "mean", "transpose", "concat", "split"}
_ENDS |= {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "tanh", "Maximum", "select"}
_ENDS |= {"matmul"}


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
        value = _constant(self.tensor) if is_scalar and self.tensor.dtype.is_numeric else None
        return None if value is None else float(value)

    @functools.cached_property
    def origin(self) -> Step | None:  # type: ignore[override]
        if self.is_tracked or self.tensor.op.type != "Cast":
            return None
        given: list[Var] = [GraphVar(self.tensor.op.inputs[0])]
        return Step(given, [], list, "cast", given)


def _constant(x: Tensor) -> Any:
    """Returns a tensor's value if it is known while tracing, also through arithmetic."""
    value = tf.get_static_value(x)
    return try_evaluate_constant(x) if value is None else value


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
    elif kind == "matmul":
        settings["labels"] = _labels(op)
    elif kind == "broadcast":
        settings["axes"] = _broadcast_axes(op)
        if settings["axes"] is None:
            return op.type, [], {}, False
    elif op.type == "Pack" and op.outputs[0].shape.rank:
        kind, settings["axis"] = "stack", op.get_attr("axis") % op.outputs[0].shape.rank
    elif op.type == "StridedSlice" and (start := _first_column(op)) is not None:
        kind, settings["start"] = "columns", start
    elif kind == "bias" and op.get_attr("data_format") != b"NHWC":
        return op.type, [], {}, False
    elif op.type == "LeakyRelu":
        operands.append(float(op.get_attr("alpha")))
    elif kind == "cast" and op.get_attr("Truncate"):
        return op.type, [], {}, False
    operands = operands[:1] if kind in ("reshape", "split", "broadcast", "columns") else operands
    return (
        kind,
        operands,
        settings,
        bool(function or kind in _ENDS) and op.outputs[0].dtype.is_floating,
    )


def _labels(op: tf.Operation) -> list[list[Any]] | None:
    ranks = [x.shape.rank for x in (*op.inputs, *op.outputs)]
    if len(ranks) != 3 or None in ranks:
        return None
    if op.type == "Einsum":
        terms = [
            term.partition("...") for term in re.split(",|->", op.get_attr("equation").decode())
        ]
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        left, right = (-1 if op.get_attr(name) else 1 for name in flags)
        terms = [("", "", letters) for letters in ("ij"[::left], "jk"[::right], "ik")]
    pairs = zip(terms, ranks, strict=True)
    return [[*a, *range(len(a + b) - rank, 0), *b] for (a, _, b), rank in pairs]


def _broadcast_axes(op: tf.Operation) -> tuple[int, ...] | None:
    """A `Tile` is a broadcast if it repeats only axes of size 1."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    if before.rank is None or after.rank is None or None in (*before[1:], *after[1:]):
        return None
    if op.type == "Tile":
        counts = _constant(op.inputs[1])
        if counts is None or any(1 not in pair for pair in zip(before, counts, strict=True)):
            return None
    return tuple(range(after.rank - before.rank, after.rank))


def _first_column(op: tf.Operation) -> int | None:
    """Returns where a slice starts, if it takes a run of the last axis and all of the others."""
    begin, _, strides = map(tf.get_static_value, op.inputs[1:])
    shape, masks = op.inputs[0].shape, ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    opens, closes, ellipsis, added, removed = (op.get_attr(f"{name}_mask") for name in masks)
    if begin is None or strides is None or added or removed or not (shape.rank and shape[-1]):
        return None
    last = 1 << len(begin) >> 1
    is_whole = (opens & closes | ellipsis) & last - 1 == last - 1 and set(strides) == {1}
    if not is_whole or not (0 < ellipsis < last or (not ellipsis and len(begin) == shape.rank)):
        return None
    return slice(None if opens & last else int(begin[-1]), None).indices(shape[-1])[0]
