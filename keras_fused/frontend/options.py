"""The arguments of `fuse`, checked."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fused.frontend.kinds import nested_layers

SKIPPED = "it is in `skip`"


class Options(NamedTuple):
    """The arguments of `fuse`, and what follows from them.

    Attributes:
        skipped: By id, each layer that `skip` names and each layer within those.
        reached: The shares that plans have reached, where they could not reach `recompute`.
    """

    inside: tuple[type, ...] = ()
    skipped: dict[int, keras.Layer] | None = None
    skip: tuple[Any, ...] = ()
    recompute: bool | float = False
    reached: list[float] | None = None

    @classmethod
    def checked(cls, model: keras.Model, inside: Any, skip: Any, recompute: Any) -> "Options":
        is_flag = isinstance(recompute, bool | np.bool_)
        if not (is_flag or (isinstance(recompute, numbers.Real) and 0 <= float(recompute) <= 1)):
            raise ValueError(
                "`recompute` must be a boolean, or a number between 0 and 1. "
                f"Received: recompute={recompute!r}"
            )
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
        return cls(classes, skipped, skip, bool(recompute) if is_flag else float(recompute), [])

    @property
    def share(self) -> float:
        """What `recompute` asks to keep, as a share of what the fused model otherwise would."""
        return float(not self.recompute) if isinstance(self.recompute, bool) else self.recompute

    def skips(self, layer: Any) -> bool:
        classes = tuple(filter(_is_layer_class, self.skip))
        return id(layer) in (self.skipped or ()) or isinstance(layer, classes)

    def joined(self, other: "Options") -> "Options":
        """Returns these options, with all that the others skip, and by default recompute."""
        skipped = (self.skipped or {}) | (other.skipped or {})
        recompute = other.recompute if self.recompute is False else self.recompute
        return self._replace(skipped=skipped, skip=self.skip + other.skip, recompute=recompute)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | keras.Layer)
    return tuple(value) if is_collection else (value,)


def _is_layer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, keras.Layer)
