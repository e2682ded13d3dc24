"""Activations to pass as `activation=` to a Keras layer. Each survives saving the model."""

from typing import Any

import keras

from keras_fused import ops
from keras_fused.native import Tensor
from keras_fused.ops.clip import constant_bounds

__all__ = ["clip", "rrelu", "swiglu"]


@keras.saving.register_keras_serializable("keras_fused")
def swiglu(x: Tensor, axis: int = -1) -> Tensor:
    """Computes `silu(first half) * second half`.

    Prefer the `keras_fused.SwiGLU` layer: as with `keras.activations.glu`, `Dense` does not know
    that this halves its width, so the layers after it are built for the wrong one.
    """
    return ops.swiglu(x, axis=axis)


@keras.saving.register_keras_serializable("keras_fused")
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3) -> Tensor:
    """Multiplies negative elements by the mean of `lower` and `upper`.

    Keras does not tell an activation that it is training. For random slopes, use the
    `keras_fused.RReLU` layer.
    """
    return ops.rrelu(x, lower, upper)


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
