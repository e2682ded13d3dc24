"""Finding, checking, loading and calling the compiled kernels."""

from keras_fused.native.adapter import (
    KERNEL_BACKENDS,
    Tensor,
    backend,
    call,
    gradient_of,
    real,
    replica,
    without_autograph,
)
from keras_fused.native.library import KernelsUnavailableError, load
from keras_fused.native.mode import enabled, kernels
