"""Finding, checking, loading and calling the compiled kernels."""

from keras_fused.native.backend import Tensor, backend, call, gradient_of, real, replica
from keras_fused.native.library import KernelsUnavailableError, has_gpu, load
from keras_fused.native.matrix import call_matrix, matrix_kernels_serve
from keras_fused.native.mode import enabled, kernels

__all__ = [
    "KernelsUnavailableError",
    "Tensor",
    "backend",
    "call",
    "call_matrix",
    "enabled",
    "gradient_of",
    "has_gpu",
    "kernels",
    "load",
    "matrix_kernels_serve",
    "real",
    "replica",
]
