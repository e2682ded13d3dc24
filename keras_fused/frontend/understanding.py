"""Hands a call to its spelling, if that accounts for all of it.

A call with any other setting, argument or operand is not understood, and runs as it was written.
"""

import functools
import inspect
import numbers
from typing import Any

import keras
from keras import layers, tree

from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.spellings import SPELLINGS, Use, refuse
from keras_fused.frontend.symbols import Symbol, symbols_in
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.runtime import Computation

# The arguments of `__init__` that matter only when weights are made, or outside `call`.
_WEIGHT_OPTIONS = ("_initializer", "_regularizer", "_constraint")
_HARMLESS = (*_WEIGHT_OPTIONS, "self", "kwargs", "name", "dtype", "seed")
_COMMUTATIVE = {"ops.Add", "operator.add", "ops.Multiply", "operator.mul"}
_WITH_CONSTANTS = {"ops.Divide", "ops.TrueDivide", "operator.truediv", "ops.Power", "operator.pow"}
_WITH_CONSTANTS |= {"ops.LayerNorm", "ops.RMSNorm"}


def _name_of(op: Any) -> str:
    if isinstance(op, keras.Operation):
        return type(op).__name__ if isinstance(op, keras.Layer) else f"ops.{type(op).__name__}"
    return f"operator.{op.__name__}"


def kind_of(op: Any) -> str:
    """Returns `Opaque.kind` for a call that is not understood."""
    if kinds.is_notable(op):
        return "norm" if isinstance(op, layers.BatchNormalization) else "notable"
    if isinstance(op, layers.Activation | layers.ELU | layers.PReLU | layers.ReLU):
        return "activation"
    return "product" if _name_of(op) in ("Multiply", "ops.Multiply", "operator.mul") else ""


def spell(c: Computation, op: Any, args: Any, kwargs: Any, training: Any, shape: Any) -> Any:
    """Adds the nodes of a call, and returns its value or a list of them.

    Raises:
        NotUnderstood: If there is anything about the call that the nodes would leave out.
    """
    if isinstance(op, keras.Operation) and (kinds.runs_user_code(op) or _is_overridden(op)):
        refuse("it is not a stock layer")
    if _name_of(op) not in SPELLINGS:
        refuse()
    function, settings, count = SPELLINGS[_name_of(op)]
    if isinstance(op, keras.Operation):
        _check_settings(op, settings)
    constants: list[Any] = []
    if not isinstance(op, keras.Layer):
        args, kwargs, constants = _without_constants(_name_of(op), args, kwargs)
    inputs = _operands(args, kwargs, 1 if constants else count)
    if not isinstance(training, numbers.Integral | None):
        refuse("its `training` is a tensor")
    if isinstance(op, keras.Layer):
        inputs = [c.cast(x, op.compute_dtype) if op.autocast else x for x in inputs]
    dtype = op.compute_dtype if isinstance(op, keras.Layer) else inputs[0].dtype
    casts_last = isinstance(op, layers.GroupNormalization | layers.LayerNormalization)
    if any(x.dtype != dtype for x in inputs) and not casts_last:
        refuse("its operands differ in dtype")
    return function(c, Use(op, inputs, bool(training), shape, constants))


def _without_constants(name: str, args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
    """Sets apart the operands of an op that stem from no input, if its spelling takes such."""
    operands = [*args, *kwargs.values()]
    if name in _COMMUTATIVE:
        operands.sort(key=lambda each: not symbols_in(each))
    first, *rest = operands
    if name in _COMMUTATIVE | _WITH_CONSTANTS and rest and not symbols_in(rest):
        return [first], {}, rest
    return args, kwargs, []


def _is_overridden(op: Any) -> bool:
    own = vars(op).keys() - hooks.bookkeeping()
    return any(inspect.isfunction(getattr(type(op), name, None)) for name in own)


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if not each.name.endswith(_HARMLESS)}


def _check_settings(op: Any, known: frozenset[str]) -> None:
    if isinstance(op, keras.Layer):
        if op.quantization_mode:
            refuse("it is quantized")
        if getattr(op, "lora_enabled", False) and "lora_rank" not in known:
            refuse("it uses LoRA")
        if op.activity_regularizer is not None:
            refuse("it has an activity regularizer")
        if hooks.is_rematerialized(op):
            refuse("it is rematerialized")
        if op.compute_dtype not in nodes.FLOATS:
            refuse(f"it computes in {op.compute_dtype}")
    for name, default in _defaults(op.__class__).items():
        value = getattr(op, name, default)
        if name not in known and value is not default and (value or None) != (default or None):
            refuse(f"it uses {name}")


def _operands(args: Any, kwargs: Any, count: int) -> list[Value]:
    rest = {name: value for name, value in kwargs.items() if name != "training"}
    masked = any(each is not None for each in tree.flatten(rest.pop("mask", None)))
    given = [*args, *rest.values()]
    if count != 1 and len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0])
        count = count or len(given)
    if not given or len(given) != count or not all(isinstance(x, Symbol) for x in given):
        refuse("it has an operand more, or a constant one")
    if masked or any(x.special for x in given):
        refuse("it is called with a mask")
    if not all(x.value.dtype in nodes.FLOATS for x in given):
        refuse("an operand is not floating")
    return [x.value for x in given]
