"""Zero channels that round a chain's widths up to what the matrix kernels take.

ShuffleNetV2's 58 channels become 64. A zero channel has zero weights, so it stays zero.
"""

from collections.abc import Sequence

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import dtype_of
from keras_fused.ops.chain.units import Moments, Unit, Weights

_MULTIPLE = 8
_SMALLEST_EPSILON = 1e-12  # a zero channel's variance is zero


def rounded(width: int) -> int:
    """Returns a width with its zero channels. The few channels of an image get none."""
    return width if width < 2 * _MULTIPLE else -(-width // _MULTIPLE) * _MULTIPLE


def _widths(
    units: Sequence[Unit], inputs: Sequence[Tensor], weights: Sequence[Weights]
) -> list[int] | None:
    """Returns each value's width, or `None` if zero channels would move those of some group."""
    widths, remaining = [x.shape[-1] for x in inputs], iter(weights)
    for unit in units:
        for branch, width in zip(unit.branches, (widths[-1], widths[unit.source]), strict=False):
            kernel = next(remaining).kernel
            if branch.convolution:
                depthwise = branch.convolution.depthwise
                if kernel.shape[2] != width or (depthwise and kernel.shape[3] != 1):
                    return None
                width = width if depthwise else kernel.shape[3]
        widths.append(width)
    return widths


def pays(units: Sequence[Unit], inputs: Sequence[Tensor], weights: Sequence[Weights]) -> bool:
    """Returns whether widening is right, and gives the matrix kernels a convolution more."""
    dtype, gains = dtype_of(inputs[0]), False
    for branch, w in zip((b for unit in units for b in unit.branches), weights, strict=True):
        if w.takes_moments and branch.epsilon < _SMALLEST_EPSILON:
            return False
        if branch.convolution and branch.convolution.is_pointwise(w.kernel.shape):
            widths = w.kernel.shape[2:]
            served = native.matrix_kernels_serve(dtype, *map(rounded, widths))
            gains |= served and not native.matrix_kernels_serve(dtype, *widths)
    return gains and _widths(units, inputs, weights) is not None


def output_width(
    units: Sequence[Unit], inputs: Sequence[Tensor], weights: Sequence[Weights]
) -> int:
    """Returns how many of the output's channels are real."""
    widths = _widths(units, inputs, weights)
    assert widths
    return widths[-1]


def _padded(x: Tensor, axes: int, value: float = 0) -> Tensor:
    if x is None:
        return None
    extra = [(0, 0)] * (len(x.shape) - axes) + [(0, rounded(n) - n) for n in x.shape[-axes:]]
    return ops.pad(x, extra, constant_values=value) if any(n for _, n in extra) else x


def widened(
    inputs: Sequence[Tensor], weights: Sequence[Weights]
) -> tuple[list[Tensor], list[Weights]]:
    """Adds the zero channels."""
    padded = [
        Weights._make(
            [_padded(w.kernel, 2), *(_padded(v, 1) for v in w[1:-1]), _padded(w.variance, 1, 1)]
        )
        for w in weights
    ]
    return [_padded(x, 1) for x in inputs], padded


def trimmed(moments: Moments | None, weights: Weights) -> Moments | None:
    """Drops the zero channels from a branch's moments."""
    if moments is None:
        return None
    (width,) = weights.gamma.shape
    return Moments(moments.mean[:width], moments.variance[:width], moments.rows)
