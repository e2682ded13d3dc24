"""Reads a subclass's code, for what a recording would not notice."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

import keras

from keras_fused.frontend.kinds import is_library

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR"}
_ASSIGNMENTS = {"assign", "assign_add", "assign_sub"}  # no scope sees those of a `tf.Variable`
_TYPE_TESTS = {"Array", "KerasTensor", "Tensor", "is_keras_tensor", "is_tensor"}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (step for each in _codes(code) for step in dis.get_instructions(each))


@functools.cache
def names_in(code: types.CodeType) -> frozenset[str]:
    """Returns the globals and attributes that a function and those defined in it mention."""
    return frozenset(name for each in _codes(code) for name in each.co_names)


@functools.cache
def globals_in(code: types.CodeType) -> frozenset[str]:
    """Returns the globals alone."""
    return frozenset(step.argval for step in _steps(code) if step.opname.endswith("_GLOBAL"))


def captured_by(function: types.FunctionType) -> list[Any]:
    """Returns what a function can reach besides its arguments, through the user's modules too."""
    names = names_in(function.__code__)
    found = [function.__globals__.get(name) for name in globals_in(function.__code__)]
    for cell in function.__closure__ or ():
        found += [cell.cell_contents] if cell != types.CellType() else []
    modules = [x for x in found if isinstance(x, types.ModuleType) and not is_library(x.__name__)]
    found += [vars(module).get(name) for module in modules for name in names]
    return [*found, *(function.__defaults__ or ())]


def as_function(x: Any) -> types.FunctionType | None:
    """Returns the user's function behind a method, a property, a partial or a callable object."""
    if isinstance(x, types.MethodType | staticmethod | classmethod):
        return as_function(x.__func__)
    if isinstance(x, property | functools.partial):
        return as_function(x.fget if isinstance(x, property) else x.func)
    if not isinstance(x, types.FunctionType | keras.Layer):
        x = vars(type(x)).get("__call__")
    is_own = isinstance(x, types.FunctionType) and not is_library(x.__globals__.get("__name__"))
    return x if is_own else None


def functions_of(layer: keras.Layer) -> list[types.FunctionType]:
    """Returns the user's functions that a layer's `call` may run, but for those of other layers."""
    owners = [vars(layer), *map(vars, type(layer).__mro__)]
    found: list[types.FunctionType] = []
    pending = [owner.get("call") for owner in owners]
    while pending:
        if (function := as_function(pending.pop())) and function not in found:
            found.append(function)
            pending += captured_by(function)
            pending += [owner.get(name) for name in names_in(function.__code__) for owner in owners]
    return found


@functools.cache
def _objection(code: types.CodeType) -> str | None:
    for step in _steps(code):
        if step.opname == "PUSH_EXC_INFO":
            return "it has a `with` or `try` block"
        if step.opname in _STORES:
            return f"it changes `{step.argval}`"
    if tests := sorted(_TYPE_TESTS & names_in(code)):
        return f"it asks what kind of tensor it has, with `{tests[0]}`"
    if _ASSIGNMENTS & names_in(code):
        return "it changes a variable"
    return "it reads `losses`" if "losses" in names_in(code) else None


def objection_to(layer: keras.Layer) -> str | None:
    """Says why a layer's code might record without an error, and yet replay differently."""
    return next(filter(None, (_objection(each.__code__) for each in functions_of(layer))), None)
