"""Hands a call of a Keras layer or op to its converter, if that accounts for all of it.

A call with any other setting, argument or operand is not understood, and runs as it was written.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import KerasTensor, layers, tree

from keras_fused import native
from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.converters import CONVERTERS, Use, refuse
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.runtime import Computation

# The arguments of `__init__` that matter only when weights are made, or outside `call`.
_WEIGHT_OPTIONS = ("_initializer", "_regularizer", "_constraint")
_HARMLESS = (*_WEIGHT_OPTIONS, "self", "kwargs", "name", "dtype", "seed")
_COMMUTATIVE = {"ops.Add", "ops.Multiply"}
_WITH_CONSTANTS = {"ops.Divide", "ops.TrueDivide", "ops.LayerNorm", "ops.RMSNorm", *_COMMUTATIVE}


def name_of(op: keras.Operation) -> str:
    return type(op).__name__ if isinstance(op, keras.Layer) else f"ops.{type(op).__name__}"


def kind_of(op: keras.Operation) -> str:
    """Returns `Opaque.kind` for a call that is not understood."""
    if kinds.is_notable(op):
        return "norm" if isinstance(op, layers.BatchNormalization) else "notable"
    return "activation" if isinstance(op, layers.ELU | layers.PReLU | layers.ReLU) else ""


def operands(
    op: keras.Operation, args: Any, kwargs: Any, is_operand: Callable[[Any], bool]
) -> tuple[list[Any], list[Any]]:
    """Returns a call's operands, and the constants among the further ones of an op.

    Raises:
        NotUnderstood: If there is anything about the call that its converter would leave out.
    """
    if place := kinds.foreign_code(op):
        refuse(f"its code is not Keras's own ({place})")
    if (name := name_of(op)) not in CONVERTERS:
        step = "without `jit_compile`" if native.is_eager_backend() else "in a traced step"
        refuse(*[f"attention is fused only {step}"] * isinstance(op, kinds.ATTENTION))
    _, settings, count = CONVERTERS[name]
    _check_settings(op, settings)
    rest = dict(kwargs)
    if not isinstance(rest.pop("training", None), numbers.Integral | None):
        refuse("its `training` is a tensor")
    masks = rest.pop("mask", None)
    if masks is not None and any(each is not None for each in tree.flatten(masks)):
        refuse("it reads a mask")
    given = [*args, *rest.values()]
    if name in _COMMUTATIVE:
        given.sort(key=lambda x: not is_operand(x))
    if name in _WITH_CONSTANTS and given[1:] and not any(map(is_operand, given[1:])):
        return given[:1], given[1:]
    if count != 1 and len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0])
        count = count or len(given)
    if not given or len(given) != count or not all(map(is_operand, given)):
        refuse("it has an operand more, or one that is no dense tensor")
    return given, []


def convert(
    c: Computation, op: Any, inputs: list[Value], training: Any, constants: Sequence[Any] = ()
) -> Any:
    """Adds the nodes of a call that `operands` has passed, and returns its value or a list."""
    if not all(x.dtype in nodes.FLOATS for x in inputs):
        refuse("an operand is not floating")
    is_layer = isinstance(op, keras.Layer)
    if is_layer and op.autocast:
        inputs = [c.cast(x, op.compute_dtype) for x in inputs]
    dtype = op.compute_dtype if is_layer else inputs[0].dtype
    casts_last = isinstance(op, layers.GroupNormalization | layers.LayerNormalization)
    if any(x.dtype != dtype for x in inputs) and not casts_last:
        refuse("its operands differ in dtype")

    def shape() -> Any:
        return op.compute_output_spec(KerasTensor(inputs[0].shape, dtype, name="x")).shape

    name = name_of(op)
    return CONVERTERS[name][0](c, Use(name, op, inputs, bool(training), shape, constants))


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if not each.name.endswith(_HARMLESS)}


def _check_settings(op: Any, known: frozenset[str]) -> None:
    if isinstance(op, keras.Layer):
        if op.quantization_mode or hooks.is_calibrating(op):
            refuse("it is quantized")
        if getattr(op, "lora_enabled", False) and "lora_rank" not in known:
            refuse("it uses LoRA")
        if op.compute_dtype not in nodes.FLOATS:
            refuse(f"it computes in {op.compute_dtype}")
    for name, default in _defaults(op.__class__).items():
        value = getattr(op, name, default)
        if name not in known and value is not default and (value or None) != (default or None):
            refuse(f"it uses {name}")
