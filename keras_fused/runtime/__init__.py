"""Follows a plan, with the kernels or with the `keras.ops` reference of each node."""

from keras_fused.runtime import plan_cache
from keras_fused.runtime.computation import Computation
from keras_fused.runtime.execution import Execution, compute, current_target
from keras_fused.runtime.segments import SegmentedExecution
