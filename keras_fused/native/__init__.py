"""Finding, checking, loading and calling the compiled kernels."""

from keras_fused.native.adapter import (
    BACKENDS,
    Backward,
    Tensor,
    backend,
    call,
    gradient_of,
    is_eager_backend,
    real,
    replica,
    without_autograph,
)
from keras_fused.native.library import KernelsUnavailableError, load
from keras_fused.native.mode import enabled, kernels
