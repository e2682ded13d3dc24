"""The table of per-channel constants that stands for a batch norm in the kernels."""

from typing import NamedTuple

from keras import ops

from keras_fused.native import Tensor
from keras_fused.ops.chain.units import Moments, Weights


class NormRows(NamedTuple):
    """The table's rows. It maps `x` to `(x - center) * scale + offset`."""

    center: Tensor
    scale: Tensor
    offset: Tensor
    mean: Tensor
    inv_std: Tensor
    variance: Tensor

    @classmethod
    def of(cls, weights: Weights, mean: Tensor, variance: Tensor, epsilon: float) -> "NormRows":
        """Returns the rows that normalise by these statistics."""
        inv_std = ops.rsqrt(variance + epsilon)
        return cls(mean, weights.gamma * inv_std, weights.beta, mean, inv_std, variance)

    def table(self) -> Tensor:
        return ops.stack(list(self))


def frozen_table(weights: Weights, epsilon: float) -> Tensor:
    """Returns the table for moving statistics, or `None` for a branch without batch norm."""
    if weights.gamma is None:
        return None
    mean = weights.mean if weights.bias is None else weights.mean - weights.bias
    return NormRows.of(weights, mean, weights.variance, epsilon).table()


def moments_in(table: Tensor, weights: Weights, count: Tensor) -> Moments | None:
    """Returns the batch's moments, if the branch took them.

    The kernels leave out the convolution's bias, which moves the mean and nothing else.
    """
    if not weights.takes_moments:
        return None
    rows = NormRows(*ops.unstack(table))
    mean = rows.mean if weights.bias is None else rows.mean + weights.bias
    return Moments(mean, rows.variance, count)


def norm_gradients(
    table: Tensor, weights: Weights, grad_gamma: Tensor, grad_beta: Tensor
) -> Weights:
    """Returns the gradients of all of a branch's weights but its kernel."""
    if weights.gamma is None:
        return Weights()
    zeros = ops.zeros_like(weights.gamma)
    if weights.takes_moments:
        return Weights(None, zeros, grad_gamma, grad_beta)
    grad_bias = NormRows(*ops.unstack(table)).scale * grad_beta
    return Weights(None, grad_bias, grad_gamma, grad_beta, zeros, zeros)
