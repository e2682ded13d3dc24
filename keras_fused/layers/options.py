"""What a layer passes on to the stock layers that hold its weights."""

from collections.abc import Sequence
from typing import Any

import keras

NORM_OPTIONS = (
    "beta_initializer",
    "gamma_initializer",
    "moving_mean_initializer",
    "moving_variance_initializer",
    "beta_regularizer",
    "gamma_regularizer",
    "beta_constraint",
    "gamma_constraint",
)
KERNEL_OPTIONS = (
    "kernel_initializer",
    "bias_initializer",
    "kernel_regularizer",
    "bias_regularizer",
    "kernel_constraint",
    "bias_constraint",
)


def take_options(kwargs: dict[str, Any], names: Sequence[str]) -> tuple[tuple[str, Any], ...]:
    """Moves options out of `kwargs` as configs: an initializer object would repeat its values."""
    given = {name: kwargs.pop(name) for name in names if name in kwargs}
    return tuple((name, _config_of(name, v)) for name, v in given.items() if v is not None)


def _config_of(name: str, value: Any) -> Any:
    module = getattr(keras, f"{name.rpartition('_')[2]}s")
    return module.serialize(module.get(value))


def inherited(parent: keras.Layer, name: str) -> dict[str, Any]:
    """Returns the arguments that Keras does not hand down to a sublayer by itself."""
    return {"name": name, "dtype": parent.dtype_policy, "trainable": parent.trainable}
