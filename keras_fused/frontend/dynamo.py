"""Calls under `torch.compile`. Dynamo traces the public functions here, and none of their callees.

A layer's call is made pure for that: it takes the values of its variables, and returns new ones.
"""

import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops, tree

from keras_fused import native
from keras_fused.frontend import hooks, kinds
from keras_fused.native import mode

_STOCK = "so `torch.compile` gets the stock layers"
_SETTINGS = (bool, int, float, str, type(None))
_layers = weakref.WeakValueDictionary[int, keras.Layer]()
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # the ops, by their names


def _as_it_is(function: Any) -> Any:
    return function


if native.is_eager_backend():
    from keras_fused.native.torch.compiler import constant, is_dynamo, opaque, untraced
else:
    constant = opaque = untraced = _as_it_is
    is_dynamo = bool


def register(layer: keras.Layer) -> None:
    """Must come before `can_call`, since only a number can stand for a layer in a graph."""
    _layers[id(layer)] = layer


def why_stock(layer: keras.Layer) -> str | None:
    """Says why Dynamo must trace a layer's own code, if so."""
    for each, _ in kinds.nested_layers(layer):
        generator = getattr(each, "seed_generator", None)
        is_keras = type(each).__module__.startswith("keras.")
        if kinds.runs_user_code(each):
            return f"`{each.name}` runs code that is not Keras's own, {_STOCK}"
        if each.activity_regularizer or native.backend().is_hooked(each):
            return f"`{each.name}` has a hook or an activity regularizer, {_STOCK}"
        if generator and is_keras and not _draws_globally(each):
            return f"`{each.name}` draws from a seed, {_STOCK}"
    return None


def _draws_globally(layer: keras.Layer) -> bool:
    return type(layer) is layers.Dropout and layer.seed is None and layer.noise_shape is None


@constant
def _settings(key: int, *guarded: Any) -> Any:
    """Returns those of a layer and all within it, or `None` if it cannot be an opaque call."""
    if not (layer := _layers.get(key)) or not layer.built or why_stock(layer):
        return None
    found = []
    for each in layer._flatten_layers():
        public = {name: x for name, x in vars(each).items() if name[0] != "_"}
        own = public | {"trainable": each.trainable, "compute_dtype": each.compute_dtype}
        found.append(tuple((name, x) for name, x in own.items() if isinstance(x, _SETTINGS)))
    return tuple(found)


def can_call(layer: keras.Layer, options: Any = None) -> bool:
    """Dynamo guards each setting that it sees compared, and compiles again once that changes."""
    settings = _settings(id(layer), options and id(options), mode.current_mode())
    if settings is None:
        return False
    pairs = zip(layer._flatten_layers(), settings, strict=True)
    return all(getattr(each, name) == x for each, own in pairs for name, x in own)


def call_layer(layer: keras.Layer, args: Any, kwargs: Any) -> Any:
    """Returns what `layer.call` does."""
    variables = layer.variables
    given = (
        hooks.uncast(lambda: [x.value for x in variables]),
        hooks.masks_of(_tensors((args, kwargs))),
    )
    outputs, masks, state = _call_layer(id(layer), hooks.training(), *given, args, kwargs)
    hooks.set_masks(_tensors(outputs), masks)
    for index, value in state.items():
        variables[index].assign(value)
    return outputs


@opaque
def _call_layer(key: int, training: Any, values: Any, masks: Any, args: Any, kwargs: Any) -> Any:
    layer = _layers[key]
    hooks.set_masks(_tensors((args, kwargs)), masks)
    scope = keras.StatelessScope(initialize_variables=False)
    scope.state_mapping.update(zip(map(id, layer.variables), values, strict=True))
    with scope, hooks.within({"training": training}), hooks.casting_as(layer):
        outputs = layer.call(*args, **kwargs)
    now = enumerate(map(scope.get_current_value, layer.variables))
    state = {index: ops.stop_gradient(x) for index, x in now if x is not values[index]}
    return outputs, hooks.masks_of(_tensors(outputs)), state


def _tensors(structure: Any) -> list[Any]:
    return [x for x in tree.flatten(structure) if ops.is_tensor(x)]


def call_function(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns what one of the ops does. With any other kind of argument, Dynamo must trace it."""

    def read(x: Any) -> Any:
        return x.value if isinstance(x, keras.Variable) else x

    given = tree.map_structure(read, (args, kwargs))
    inputs = _tensors(given)
    if not (
        inputs and all(isinstance(x, _SETTINGS) or ops.is_tensor(x) for x in tree.flatten(given))
    ):
        return function(*args, **kwargs)
    return _call_function(function.__name__, hooks.training(), *given)


@opaque
def _call_function(name: str, training: Any, args: Any, kwargs: Any) -> Any:
    with hooks.within({"training": training}):
        return FUNCTIONS[name](*args, **kwargs)
