"""Finding, checking, loading and calling the compiled kernels."""

from keras_fused.native.adapter import (
    KernelsUnavailableError,
    Tensor,
    backend,
    call,
    gradient_of,
    real,
    replica,
)
from keras_fused.native.library import load
from keras_fused.native.mode import enabled, kernels

__all__ = [
    "KernelsUnavailableError",
    "Tensor",
    "backend",
    "call",
    "enabled",
    "gradient_of",
    "kernels",
    "load",
    "real",
    "replica",
]
