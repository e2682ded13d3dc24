"""Synchronized batch norm: one all-reduce of per-channel values in each pass."""

from typing import NamedTuple

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import dtype_of
from keras_fused.ops.chain.norm import NormRows
from keras_fused.ops.chain.units import Moments, Weights


def count_rows(x: Tensor, dtype: str) -> Tensor:
    """Returns the number of values in each channel."""
    return ops.prod([ops.cast(size, dtype) for size in ops.shape(x)[:-1]])


def pooled(own: Moments, x: Tensor) -> Moments:
    """Returns the moments of all replicas' rows, from those of this replica's `x`.

    The sums are float64, in which a variance survives beside the square of a large mean.
    Without float64, the deviations from the mean take an all-reduce of their own.
    """
    if not native.backend().has_float64():
        all_reduce, own_rows = native.backend().all_reduce, count_rows(x, "float32")
        rows = all_reduce(own_rows)
        share = own_rows / ops.maximum(rows, 1)
        mean = all_reduce(share * own.mean)
        return Moments(mean, all_reduce(share * (own.variance + ops.square(own.mean - mean))), rows)
    mean, variance = ops.cast(own.mean, "float64"), ops.cast(own.variance, "float64")
    sums = count_rows(x, "float64") * ops.stack([ops.ones_like(mean), mean, variance + mean * mean])
    rows, total, squares = ops.unstack(native.backend().all_reduce(sums))
    mean = total / ops.maximum(rows, 1)
    variance = ops.maximum(squares / ops.maximum(rows, 1) - mean * mean, 0)
    return Moments(ops.cast(mean, own.mean.dtype), ops.cast(variance, own.mean.dtype), rows[0])


class Share(NamedTuple):
    """This replica's part in a batch norm.

    Attributes:
        rows: Those of all replicas.
        fraction: How many of them are its own.
        drift: The mean of its rows less that of all, in deviations.
    """

    rows: Tensor
    fraction: Tensor
    drift: Tensor

    def of_totals(self, grad_gamma: Tensor, grad_beta: Tensor) -> list[Tensor]:
        """Returns all replicas' sums, scaled for a kernel that divides by its own rows."""
        totals = native.backend().all_reduce(ops.stack([grad_gamma, grad_beta]))
        return ops.unstack(totals * self.fraction)


def synchronize(table: Tensor, x: Tensor, weights: Weights, epsilon: float) -> tuple[Tensor, Share]:
    """Turns the table for this replica's rows, those of `x`, into the one for all."""
    own = NormRows(*ops.unstack(table))
    mean, variance, rows = pooled(Moments(own.mean, own.variance), x)
    shared = NormRows.of(weights, mean, variance, epsilon)
    fraction = ops.cast(count_rows(x, dtype_of(rows)) / ops.maximum(rows, 1), mean.dtype)
    return shared.table(), Share(rows, fraction, (own.mean - mean) * shared.inv_std)
