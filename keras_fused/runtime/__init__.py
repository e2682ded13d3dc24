"""Follows a plan, with the kernels or with the `keras.ops` reference of each node."""

from keras_fused.runtime.computation import Computation, StockCall
from keras_fused.runtime.execution import compute, execute
from keras_fused.runtime.target import current_target

__all__ = ["Computation", "StockCall", "compute", "current_target", "execute"]
