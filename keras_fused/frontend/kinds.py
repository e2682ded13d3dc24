"""Whose code a layer runs, and what it holds."""

import builtins
import sys
from typing import Any

import keras

_LIBRARIES = {"jax", "jaxlib", "keras", "keras_fused", "numpy", "tensorflow", "torch"}
_BASES = {each.__name__ for each in keras.Sequential.__mro__} | {"Function", "Functional"}

CONVOLUTIONS = (
    *(keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D),
    *(keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D),
    *(keras.layers.SeparableConv1D, keras.layers.SeparableConv2D),
    *(keras.layers.Conv1DTranspose, keras.layers.Conv2DTranspose, keras.layers.Conv3DTranspose),
)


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


def has_foreign_call(layer: Any) -> bool:
    """Returns whether anyone but `fuse` has put a `call` on the instance."""
    return "call" in vars(layer) and type(layer.call).__module__ != f"{__package__}.fused_call"


def runs_user_code(layer: Any) -> bool:
    if not is_stock(type(layer)) or has_foreign_call(layer):
        return True
    return isinstance(layer, keras.layers.Lambda)


def is_graph(layer: keras.Layer) -> bool:
    """Returns whether this is a Functional or Sequential model whose `call` is Keras's own."""
    return isinstance(layer, keras.Function | keras.Sequential) and is_stock(type(layer).call)


def can_open(layer: keras.Layer) -> bool:
    """Returns whether `fuse` looks into a layer: a graph, or a subclass of `Layer` or `Model`."""
    if has_foreign_call(layer):
        return False
    is_plain = all(each.__name__ in _BASES for each in type(layer).__mro__ if is_stock(each))
    return is_graph(layer) or (is_plain and not is_stock(type(layer).call))


def is_notable(layer: Any) -> bool:
    """Returns whether the report accounts for a layer even if nothing around it is fused."""
    return isinstance(layer, (*CONVOLUTIONS, keras.layers.BatchNormalization))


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
