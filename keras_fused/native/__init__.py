"""Finding, checking, loading and calling the compiled kernels."""

from keras_fused.native.backend import (
    KernelsUnavailableError,
    Tensor,
    backend,
    call,
    gradient_of,
    real,
    replica,
)
from keras_fused.native.library import against_xla, has_gpu, load
from keras_fused.native.matrix import call_matrix, dense_kernels_serve, matrix_kernels_serve
from keras_fused.native.mode import enabled, kernels

__all__ = [
    "KernelsUnavailableError",
    "Tensor",
    "against_xla",
    "backend",
    "call",
    "call_matrix",
    "dense_kernels_serve",
    "enabled",
    "gradient_of",
    "has_gpu",
    "kernels",
    "load",
    "matrix_kernels_serve",
    "real",
    "replica",
]
