"""Bilinear upsampling by whole factors, spelled so that XLA makes a plain loop of each direction.

Along each axis, a new pixel lies between an old one and its neighbour, at most half a pixel from
the first. A pixel at the border is its own neighbour.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_fused.arguments import widen
from keras_fused.native import Tensor


def _offsets(size: int) -> list[float]:
    """Returns where the new pixels of a cell lie, from the old one's center."""
    return [(i + 0.5) / size - 0.5 for i in range(size)]


def _part(x: Tensor, axis: int, *bounds: int | None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(*bounds))]


def _shifted(first: Tensor, second: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Moves `second` one pixel on and `first` one back. Each fills the other's gap."""
    on = ops.concatenate([_part(first, axis, 1), _part(second, axis, -1)], axis)
    back = ops.concatenate([_part(first, axis, 1, None), _part(second, axis, -1, None)], axis)
    return on, back


def bilinear(x: Tensor, cells: Sequence[int]) -> Tensor:
    """Takes a channels-last tensor whose image has a known size."""
    y = widen(x)
    for axis, size in enumerate(cells, 1):
        shape = [-1, *y.shape[1:]]
        shape[axis] *= size
        y, before, after = (ops.expand_dims(each, axis + 1) for each in (y, *_shifted(y, y, axis)))
        offsets = np.reshape(_offsets(size), (size, *[1] * (len(shape) - axis - 1)))
        distances = ops.convert_to_tensor(np.abs(offsets), y.dtype)
        y = ops.reshape(y + distances * (ops.where(offsets < 0, before, after) - y), shape)
    return ops.cast(y, x.dtype)


def bilinear_grad(grad: Tensor, cells: Sequence[int]) -> Tensor:
    g = widen(grad)
    for axis, size in enumerate(cells, 1):
        if size == 1:
            continue
        parts = {at: _part(g, axis, i, None, size) for i, at in enumerate(_offsets(size))}
        own = sum((1 - abs(at)) * part for at, part in parts.items())
        to_before = sum(-at * part for at, part in parts.items() if at < 0)
        to_after = sum(at * part for at, part in parts.items() if at > 0)
        g = sum(_shifted(to_before, to_after, axis), own)
    return ops.cast(g, grad.dtype)
