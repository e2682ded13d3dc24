"""Whose code a layer runs, and what it holds."""

import builtins
import functools
import inspect
import os
import sys
from typing import Any

import keras
from keras import layers

_LIBRARIES = {"jax", "jaxlib", "keras", "keras_fused", "numpy", "tensorflow", "torch"}
_LIBRARIES |= {"optree"}  # through which Keras calls back
_BASES = {each.__name__ for each in keras.Sequential.__mro__} | {"Function", "Functional"}

CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
)
NORMS = (
    *(layers.BatchNormalization, layers.GroupNormalization),
    *(layers.LayerNormalization, layers.RMSNormalization),
)
ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention)

_KEPT_CLASSES = 1024
_checked: dict[type, list[Any]] = {}  # the members of each class when it was last found unpatched


def is_library(module: str | None) -> bool:
    """Returns whether a module is Python's, Keras's, a backend's or ours, and so not the user's."""
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_stock(thing: Any) -> bool:
    """Returns whether a library defines a class or a function.

    The few layers that `keras.applications` defines for itself are written as a user's are.
    """
    module = getattr(thing, "__module__", None) or ""
    if "applications" in module.split("."):
        return False
    if module == "builtins":  # which is also the module of a class that `exec` has made
        return getattr(builtins, thing.__name__, None) is thing
    return is_library(module)


def foreign_code(op: Any) -> str | None:
    """Says where code that is not Keras's own has replaced a method of a stock class, if so."""
    if _is_plain(op.__class__):
        return None
    if not is_stock(type(op)):
        return f"`{type(op).__name__}`, {_line_of(type(op).call)}"
    patched = sorted(vars(op).keys() & _methods(op.__class__))
    return _line_of(vars(op)[patched[0]]) if patched else foreign_method(type(op))


@functools.lru_cache(_KEPT_CLASSES)
def _is_plain(kind: type) -> bool:
    """Returns whether a class stems from no stock one but `Layer`, `Model` and their like."""
    return all(each.__name__ in _BASES for each in kind.__mro__ if is_stock(each))


def foreign_method(kind: type) -> str | None:
    """Says the same of what has been patched on a class or its bases."""
    for base in kind.__mro__[: kind.__mro__.index(keras.Operation)]:
        if (members := list(vars(base).values())) != _checked.get(base):
            call = vars(base).get("call")
            name = getattr(getattr(call, "__code__", None), "co_qualname", None)
            if call and name != f"{base.__qualname__}.call":
                return _line_of(call)
            functions = (x.fget if isinstance(x, property) else x for x in members)
            if foreign := [x for x in functions if not is_own(x)]:
                return _line_of(foreign[0])
            _checked[base] = members
    return None


@functools.cache
def _methods(kind: type) -> set[str]:
    """Keras itself wraps `build` and `quantize` on each instance."""
    found = inspect.getmembers_static(kind, inspect.isfunction)
    return {name for name, _ in found} - {"build", "quantize"}


def is_own(x: Any) -> bool:
    """`functools.wraps` copies a function's module, but not its globals."""
    if inspect.isfunction(x):
        return is_library(x.__globals__.get("__name__"))
    is_code = callable(x) or isinstance(x, functools.partialmethod)
    return not is_code or isinstance(x, type | staticmethod)


def _line_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else repr(function)


def users_line() -> str:
    """Returns the file and line of the innermost code that is running and is the user's."""
    frame = inspect.currentframe()
    while frame and is_library(frame.f_globals.get("__name__")):
        if frame.f_code.co_name == "abstractly":  # beyond which lies the caller of the report
            return ""
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def is_called_by(*names: str, owner: Any = None) -> bool:
    """Returns whether a library's method of such a name led here, with no user's code between."""
    frame = inspect.currentframe()
    while frame and is_library(frame.f_globals.get("__name__")):
        if frame.f_code.co_name in names:
            return owner is None or frame.f_locals.get("self") is owner
        frame = frame.f_back
    return False


def runs_user_code(layer: keras.Layer) -> bool:
    """Returns whether calling a layer may do so, apart from the layers that it holds."""
    functions = [getattr(layer, name, None) for name in ("activation", "activity_regularizer")]
    parts = [layer, *getattr(layer, "operations", ()), *filter(None, functions)]
    has_users = not all(is_stock(x if inspect.isfunction(x) else type(x)) for x in parts)
    return has_users or isinstance(layer, layers.Lambda) or bool(foreign_code(layer))


def is_graph(layer: keras.Layer) -> bool:
    """Returns whether this is a Functional or Sequential model whose `call` is Keras's own."""
    return isinstance(layer, keras.Function | keras.Sequential) and is_stock(type(layer).call)


def can_open(layer: Any) -> bool:
    """Returns whether a layer is a graph, or a subclass of nothing but `Layer` or `Model`."""
    has_call = isinstance(layer, keras.Layer) and not is_stock(type(layer).call)
    return is_graph(layer) or (has_call and _is_plain(layer.__class__))


def is_notable(layer: Any) -> bool:
    """Returns whether the report accounts for a layer even if nothing around it is fused."""
    return isinstance(layer, (*CONVOLUTIONS, *NORMS, *ATTENTION, layers.Dense, layers.EinsumDense))


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that a layer holds. Keras offers this property on models alone."""
    return keras.Model.layers.fget(layer)


def nested_layers(root: keras.Layer) -> list[tuple[keras.Layer, str]]:
    """Returns the root and every layer within it, each once, with its path below the root."""
    found: dict[int, tuple[keras.Layer, str]] = {}
    pending = [(root, "")]
    while pending:
        layer, path = pending.pop()
        if id(layer) not in found:
            found[id(layer)] = layer, path
            prefix = f"{path}/" if path else ""
            pending += [(child, prefix + child.name) for child in reversed(sublayers(layer))]
    return list(found.values())
