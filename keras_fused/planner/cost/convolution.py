"""Chooses who computes a convolution, and in which form. `docs/convolution.md` has the reasons."""

import math
from typing import Literal

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import Window
from keras_fused.ir.sizes import nominal_shape
from keras_fused.planner.cost.model import card_of
from keras_fused.planner.patterns.blocks import Branch
from keras_fused.planner.target import LANES, MULTIPLE, Target

Algorithm = Literal["depthwise", "depthwise runs", "gemm", "implicit gemm", "backend"]

# The algebra of folding grows with the square of the input's width, and what it saves grows with
# the rows. Below this many rows for each input channel, the direct lowering is faster.
ROWS_PER_CHANNEL = 48
# The backend's tiles are mostly empty for a group this narrow.
_NARROW = 32
_WIDEST_WGRAD = 64  # channels up to which our implicit GEMM's wgrad is as fast as the backend's
_MOST_GROUPS = 64  # that are worth a convolution each on a CPU


def algorithm(
    target: Target, branch: Branch, kernel: Value, has_prologue: bool = False
) -> Algorithm:
    """`kernel` has any zero channels. `has_prologue` says that it could apply a batch norm too."""
    if branch.is_small_depthwise:
        return "depthwise"
    if branch.is_depthwise:  # at which PyTorch's CPU kernels are faster, but for those in 1D
        is_slower = target.torch and not target.gpu and len(branch.window.size) > 1
        return "backend" if is_slower else "depthwise runs"
    depth, filters = _widths(kernel)
    if filters < 2 * MULTIPLE and not branch.norm:  # a head, which gets zero filters for its call
        filters += -filters % MULTIPLE
    if branch.is_pointwise and gemm_gains(target, branch.source.dtype, depth, filters):
        return "gemm"
    return "implicit gemm" if _implicit_gains(target, branch, kernel, has_prologue) else "backend"


def gemm_gains(target: Target, dtype: str, depth: int | None, width: int | None) -> bool:
    """Returns whether our GEMM serves a 1x1 convolution, and beats the backend's and its passes."""
    if not depth or not width or not target.has_gemm(dtype, depth, width):
        return False
    return depth * width < card_of(target).gemm_intensity * (depth + width)


def _implicit_gains(target: Target, branch: Branch, kernel: Value, has_prologue: bool) -> bool:
    window, (depth, filters) = branch.window, _widths(kernel)
    if _is_forced(target, window) or _is_narrow(window, depth, filters):
        return outruns(target, branch, kernel)
    if target.implicit_gemm == "never" or not branch.has_implicit_gemm(target, kernel):
        return False
    area, taps = math.prod(window.strides), math.prod(window.size)
    # The passes over the input and the output that are saved, forward and backward on average.
    before, after = (2, 2) if target.lean else (3, 2 if area == 1 or window.transposed else 0.5)
    if branch.bias and not (branch.norm or window.transposed):
        after = 0  # the backend's adds a bias as it stores too
    fine, coarse = area * depth * branch.groups, filters  # the elements on each side of a position
    inputs, outputs = (coarse, fine) if window.transposed else (fine, coarse)
    saved = has_prologue * before * inputs + after * outputs
    most = card_of(target).implicit_intensity * LANES[branch.source.dtype] / 8
    # Under seven taps, or with strides, staging the pixels takes longer than multiplying them.
    slowdown = max(window.strides) if window.transposed else area
    return max(taps, 35 - 4 * taps) * slowdown * depth * filters < 2 * most * saved


def outruns(target: Target, branch: Branch, kernel: Value | None = None) -> bool:
    """Returns whether our implicit GEMM serves a convolution, and beats the backend's by itself."""
    assert branch.conv
    kernel, window = kernel or branch.conv.kernel, branch.window
    if target.implicit_gemm == "never" or not branch.has_implicit_gemm(target, kernel):
        return False
    # The backend is a little faster at a 3x3 stem of stride 2, over blocks of pixels.
    is_small = (window.size, window.strides, window.dilation) == ((3, 3), (2, 2), (1, 1))
    loses = is_small and branch.groups == 1 and _takes_blocks(branch, _widths(kernel)[0])
    return _is_forced(target, window) or (_is_narrow(window, *_widths(kernel)) and not loses)


def has_own_wgrad(target: Target, branch: Branch, kernel: Value) -> bool:
    """Returns whether our implicit GEMM gives the kernel's gradient too. It is slow when wide."""
    depth, filters = _widths(kernel)
    if branch.source.dtype == "float32" or filters // branch.groups % 2:
        return False
    is_small = max(depth, filters) <= _WIDEST_WGRAD and max(branch.window.strides) == 1
    return is_small or min(depth, filters) <= _NARROW or _is_forced(target, branch.window)


def moves_taps_to_filters(target: Target, branch: Branch, kernel: Value) -> bool:
    """Returns whether the taps of each row are to be filters, since those leave a tile empty.

    XLA then adds up their results, in the pass that would cut off the zero filters.
    """
    window, filters = branch.window, kernel.width
    is_plain = branch.groups == 1 and not (window.transposed or branch.is_stem(kernel))
    fits = filters < MULTIPLE and 1 < window.size[-1] <= _NARROW // filters
    return target.xla and is_plain and fits and window.strides[-1] == 1


def _widths(kernel: Value) -> tuple[int, int]:
    """Returns the channels of one group, and the filters. If transposed, those of its gradient."""
    return kernel.shape[-2] or 0, kernel.width


def _is_forced(target: Target, window: Window) -> bool:
    """XLA transposes the operands of every convolution in 3D."""
    return target.implicit_gemm == "always" or (target.xla and len(window.size) == 3)


def _is_narrow(window: Window, depth: int, filters: int) -> bool:
    few = depth < _NARROW or (min(depth, filters) <= _NARROW and max(window.strides) == 1)
    return few and math.prod(window.size) > 1


def _takes_blocks(branch: Branch, channels: int) -> bool:
    is_stem = channels <= 4 and min(branch.window.size) >= 3 and branch.window.strides == (2, 2)
    return (
        is_stem
        and branch.spreads_nan
        and not branch.window.transposed
        and all(branch.source.shape[1:])
    )


def backend_form(target: Target, branch: Branch, x: Value, y: Value) -> str:
    """Names the fastest of the equal forms in `runtime.windows`, for the convolution `x` to `y`."""
    assert branch.conv
    window = branch.window
    if branch.groups > 1:
        return "by group" if target.onednn and branch.groups <= _MOST_GROUPS else "grouped"
    is_plain = window.dilation == (1, 1) and not (branch.conv.depthwise or window.transposed)
    if not (is_plain and 0 not in y.shape and all(x.shape[1:])):
        return "plain"
    if not target.gpu:
        return "gemm" if window.is_pointwise and window.strides == (1, 1) else "plain"
    return "blocks" if _takes_blocks(branch, x.width) and target.has_gemm(x.dtype) else "even"


def convolves_again(target: Target, branch: Branch) -> bool:
    """Returns whether the backend's gradients would, given any tensor but the one that it read.

    A slice or a reshape after the convolution has a gradient that asks for the result's shape.
    Without XLA, TensorFlow learns an unknown size only by computing that result.
    """
    has_tail = target.onednn or len(branch.window.size) == 1 or max(branch.window.strides) > 1
    return has_tail and None in branch.source.shape and not target.xla


def folds_statistics(
    target: Target, pixels: Value, columns: int, is_main: bool, split: bool
) -> bool:
    """Returns whether a GEMM's batch statistics are cheaper to take from its input's moments."""
    rows = math.prod(nominal_shape(pixels, target.batch)[:-1]) // (target.shards if split else 1)
    widens = columns >= (2 if is_main else 1) * pixels.width
    return widens and rows >= ROWS_PER_CHANNEL * pixels.width


def needs_widening(target: Target, branch: Branch, widened: Value) -> bool:
    """Returns whether a convolution is ours only with the zero channels of this kernel."""

    def is_ours(kernel: Value) -> bool:
        if branch.is_pointwise:
            return target.has_gemm(branch.source.dtype, *_widths(kernel))
        return _implicit_gains(target, branch, kernel, has_prologue=False)

    return is_ours(widened) and not (branch.conv and is_ours(branch.conv.kernel))
