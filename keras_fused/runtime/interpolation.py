"""Bilinear upsampling by whole factors, for channels-last images of a known size.

Both passes are weighted sums of gathers, which XLA merges into one loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_fused.arguments import widen
from keras_fused.native import Tensor

Taps = list[tuple[Any, Any]]  # each tap's indices along an axis, and its weights


def bilinear(x: Tensor, cells: Sequence[int]) -> Tensor:
    def neighbours(length: int, size: int) -> Taps:
        positions = (np.arange(length * size) + 0.5) / size - 0.5
        first, share = np.divmod(positions, 1)
        return [(first.clip(0), 1 - share), ((first + 1).clip(max=length - 1), share)]

    return _resample(x, cells, neighbours)


def bilinear_grad(grad: Tensor, cells: Sequence[int]) -> Tensor:
    def triangle(length: int, size: int) -> Taps:
        """A pixel at the border is its own neighbour, so the gradient is mirrored there."""
        indices, count = np.pad(np.arange(length), size // 2, "symmetric"), size + size // 2 * 2
        weights = 1 - np.abs(np.arange(count) - (count - 1) / 2) / size
        return [(indices[tap : tap + length : size], weights[tap]) for tap in range(count)]

    return _resample(grad, cells, triangle)


def _resample(x: Tensor, cells: Sequence[int], taps_of: Callable[[int, int], Taps]) -> Tensor:
    y = x
    for axis, size in enumerate(cells, 1):
        terms = []
        for indices, weights in taps_of(x.shape[axis], size):
            pixels = widen(ops.take(y, indices.astype("int32"), axis))
            weights = np.reshape(weights, (-1, *[1] * (len(x.shape) - axis - 1)))
            terms.append(pixels * ops.convert_to_tensor(weights, pixels.dtype))
        y = sum(terms[1:], terms[0])
    return ops.cast(y, x.dtype)
