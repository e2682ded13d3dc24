"""The arguments of `fuse`, checked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras

from keras_fused.frontend.kinds import nested_layers

SKIPPED = "it is in `skip`"


class Options(NamedTuple):
    """`skipped` holds, by id, each layer that `skip` names and each layer within those."""

    inside: tuple[type, ...] = ()
    skipped: dict[int, keras.Layer] | None = None
    skip: tuple[Any, ...] = ()

    @classmethod
    def checked(cls, model: keras.Model, inside: Any, skip: Any) -> "Options":
        classes = _as_tuple(inside)
        if not all(map(_is_layer_class, classes)):
            raise ValueError(
                f"`inside` must hold subclasses of `keras.Layer`. Received: {inside!r}"
            )
        held, named = nested_layers(model), []
        for entry in (skip := _as_tuple(skip)):
            if _is_layer_class(entry):
                named += [layer for layer, _ in held if isinstance(layer, entry)]
                continue
            if not isinstance(entry, str | keras.Layer):
                raise ValueError(
                    f"`skip` must hold layers, their classes or their names. Received: {entry!r}"
                )
            found = [each for each, path in held if entry in (each, each.name, path or each.name)]
            if not found and model.built:
                raise ValueError(f"`skip` names no layer of `{model.name}`. Received: {entry!r}")
            named += found
        skipped = {id(each): each for layer in named for each, _ in nested_layers(layer)}
        return cls(classes, skipped, skip)

    def skips(self, layer: Any) -> bool:
        classes = tuple(filter(_is_layer_class, self.skip))
        return id(layer) in (self.skipped or ()) or isinstance(layer, classes)

    def joined(self, other: "Options") -> "Options":
        """Returns these options, with all that the others skip."""
        skipped = (self.skipped or {}) | (other.skipped or {})
        return Options(self.inside, skipped, self.skip + other.skip)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | keras.Layer)
    return tuple(value) if is_collection else (value,)


def _is_layer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, keras.Layer)
