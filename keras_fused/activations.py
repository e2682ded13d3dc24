"""Activations to pass as `activation=` to a Keras layer. Each survives saving the model."""

import functools
from typing import Any

import keras
from keras import layers

from keras_fused import native, ops
from keras_fused.frontend import hooks, kinds
from keras_fused.native import Tensor
from keras_fused.native.adapter import BACKENDS
from keras_fused.ops.clip import constant_bounds
from keras_fused.ops.swiglu import halved_shape
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime.draws import Drawn

__all__ = ["clip", "rrelu", "swiglu"]


@keras.saving.register_keras_serializable("keras_fused")
def swiglu(x: Tensor, axis: int = -1) -> Tensor:
    """Computes `silu(first half) * second half`, which halves the layer's last axis.

    Example:
        >>> keras.layers.Dense(8, activation=kf.activations.swiglu)(keras.Input((3,))).shape
        (None, 4)
    """
    return ops.swiglu(x, axis=axis)


def _teach_shape(kind: type[keras.Layer]) -> None:
    """Makes a stock class halve its symbolic width under `swiglu`, and under nothing else.

    Keras infers these layers' shapes without calling their activation, and has no hook for one that
    changes a shape.
    """
    stock = kind.compute_output_shape

    @functools.wraps(stock)
    def compute_output_shape(self: Any, *args: Any, **kwargs: Any) -> Any:
        shape = stock(self, *args, **kwargs)
        halves = getattr(self, "activation", None) is swiglu
        return halved_shape(shape, -1) if halves else shape

    kind.compute_output_shape = compute_output_shape


for _kind in (layers.Activation, layers.Dense, layers.EinsumDense, *kinds.CONVOLUTIONS):
    _teach_shape(_kind)


@keras.saving.register_keras_serializable("keras_fused")
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3) -> Tensor:
    """Multiplies negative elements by random slopes in training, and otherwise by their mean.

    It is in training whenever the layer that calls it is. It has no variable for its seed, so
    prefer the `keras_fused.RReLU` layer for slopes that repeat from run to run.
    """
    return rrelu_activation(x, lower, upper)


@symbolic
def rrelu_activation(x: Tensor, lower: float, upper: float) -> Tensor:
    """A Functional model saves this name, and asks whether it is training at each call."""
    training = bool((hooks.context() or {}).get("training"))
    needs_seed = training and keras.backend.backend() in BACKENDS
    seed = Drawn(native.backend().fresh_seed()) if needs_seed else None
    return ops.rrelu(x, lower, upper, training, seed)


@keras.saving.register_keras_serializable("keras_fused")
class ClipActivation:
    """What `clip` returns."""

    def __init__(self, min_value: Any, max_value: Any) -> None:
        self.min_value, self.max_value = constant_bounds(min_value, max_value)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.clip(x, self.min_value, self.max_value)

    def get_config(self) -> dict[str, Any]:
        return {"min_value": self.min_value, "max_value": self.max_value}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ClipActivation":
        return cls(**config)


def clip(min_value: Any = None, max_value: Any = None) -> ClipActivation:
    """Returns an activation that clips to `[min_value, max_value]`.

    Example:
        >>> layer = keras.layers.Dense(4, activation=kf.activations.clip(0, 6))
    """
    return ClipActivation(min_value, max_value)
