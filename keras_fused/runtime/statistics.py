"""Batch norm's statistics: of one batch, of all replicas' batches, and their moving average."""

import functools
from collections.abc import Sequence

import keras
from keras import ops

from keras_fused import native
from keras_fused.native import Tensor


def count_rows(x: Tensor, dtype: str) -> Tensor:
    """Returns the number of values in each channel."""
    return ops.prod([ops.cast(size, dtype) for size in ops.shape(x)[:-1]])


def smallest_size(x: Tensor) -> Tensor:
    """Returns a number that is zero if `x` is empty. It is a tensor only if a size is unknown."""
    unknown = [size for size in ops.shape(x) if not isinstance(size, int)]
    return functools.reduce(ops.minimum, unknown) if unknown else min(ops.shape(x))


def channel_mean(x: Tensor) -> Tensor:
    """Returns each channel's mean, which is zero if there are no rows."""
    rows = count_rows(x, x.dtype)
    return ops.sum(x, tuple(range(len(x.shape) - 1))) / ops.cast(ops.maximum(rows, 1), x.dtype)


def moments(x: Tensor) -> list[Tensor]:
    """Returns the mean and the biased variance of each channel of a wide tensor."""
    mean = channel_mean(x)
    return [mean, channel_mean(ops.square(x - mean))]


def pooled(mean: Tensor, variance: Tensor, x: Tensor, drift: Tensor) -> list[Tensor]:
    """Returns the mean, variance and number of all replicas' rows, from those of this one's `x`.

    A `drift` is what a mean lost in rounding. That of all rows comes last.

    The sums are float64, in which a variance survives beside the square of a large mean.
    Without float64, the deviations from the mean take an all-reduce of their own.
    """
    all_reduce, dtype = native.backend().all_reduce, mean.dtype
    if not native.backend().has_float64():
        own_rows = count_rows(x, "float32")
        rows = all_reduce(own_rows)
        share = own_rows / ops.maximum(rows, 1)
        center = all_reduce(share * mean)
        distance = (mean - center) + drift
        sums = all_reduce(share * ops.stack([distance, variance + ops.square(distance)]))
        return [center, sums[1], rows, sums[0]]
    mean = ops.cast(mean, "float64") + ops.cast(drift, "float64")
    variance = ops.cast(variance, "float64")
    sums = count_rows(x, "float64") * ops.stack([ops.ones_like(mean), mean, variance + mean * mean])
    rows, total, squares = ops.unstack(all_reduce(sums))
    mean = total / ops.maximum(rows, 1)
    variance = ops.maximum(squares / ops.maximum(rows, 1) - mean * mean, 0)
    center = ops.cast(mean, dtype)
    drift = ops.cast(mean - ops.cast(center, "float64"), dtype)
    return [center, ops.cast(variance, dtype), rows[0], drift]


def moving_average(old: Tensor, new: Tensor, momentum: float, rows: Tensor) -> Tensor:
    """Moves `old` toward `new`, unless that was taken from no rows."""
    old = ops.cast(old, new.dtype)
    moved = old * momentum + new * (1 - momentum)
    if isinstance(rows, int):
        return moved if rows else old
    return ops.where(rows > 0, moved, old)


def move_averages(moments: Sequence[tuple[keras.Layer, Sequence[Tensor]]]) -> None:
    """Moves the statistics of some batch norms, each toward the mean and variance of its rows."""
    moves = []
    for layer, (mean, variance, rows) in moments:
        moves.append((layer.moving_mean, mean, layer.momentum, rows))
        moves.append((layer.moving_variance, variance, layer.momentum, rows))
    has_rows = all(isinstance(rows, int) and rows for *_, rows in moves)
    if native.is_eager_backend() and has_rows and native.backend().move_in_place(moves):
        return
    for variable, new, momentum, rows in moves:
        variable.assign(moving_average(variable, new, momentum, rows))
