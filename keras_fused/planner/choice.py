"""Picks who computes a branch's convolution, by its shape, its dtype and the device."""

from keras_fused.ir.nodes import Value
from keras_fused.planner import windowed
from keras_fused.planner.convolvers import BackendConvolver, DepthwiseConvolver, MatrixConvolver
from keras_fused.planner.target import Target
from keras_fused.planner.units import Branch

Kind = type[BackendConvolver | DepthwiseConvolver | MatrixConvolver]


def choose(target: Target, branch: Branch, kernel: Value, pending: bool = False) -> Kind:
    """`kernel` has its zero channels, if any. `pending` says whether the input could be that."""
    depth, filters = windowed.widths_of(kernel)
    if branch.slides:
        return DepthwiseConvolver
    if branch.is_pointwise and target.gains_by_multiplying(branch.source.dtype, depth, filters):
        return MatrixConvolver
    gains = windowed.gains(target, branch, depth * branch.groups, kernel, pending)
    return windowed.WindowConvolver if gains else BackendConvolver
