"""The small steps on batch norm's per-channel coefficients, in `keras.ops`."""

import math
from typing import Any, NamedTuple

from keras import ops

from keras_fused import arguments, native
from keras_fused.ir.settings import Function
from keras_fused.native import Tensor
from keras_fused.runtime import reference, statistics


class Rows(NamedTuple):
    """The rows of batch norm's coefficients. They map `x` to `(x - center) * scale + offset`.

    The mean is `center + drift`, which holds more bits than one number.
    """

    center: Tensor
    scale: Tensor
    offset: Tensor
    drift: Tensor
    inv_std: Tensor
    variance: Tensor

    @classmethod
    def of(cls, norm: Tensor) -> "Rows":
        return cls(*ops.unstack(norm))


def frozen_coefficients(
    gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float, bias: Tensor = None
) -> Tensor:
    mean, inv_std = mean if bias is None else mean - bias, ops.rsqrt(variance + epsilon)
    return ops.stack([mean, gamma * inv_std, beta, ops.zeros_like(mean), inv_std, variance])


def given_coefficients(
    gamma: Tensor, beta: Tensor, mean: Tensor, inv_std: Tensor, **given: Any
) -> Tensor:
    zeros = ops.zeros_like(mean)
    if "scale" in given:
        return ops.stack([zeros, given["scale"], given["offset"], mean, inv_std, zeros])
    return ops.stack([mean, gamma * inv_std, beta, zeros, inv_std, zeros])


def bias_coefficients(width: int, dtype: str, bias: Tensor = None) -> Tensor:
    zeros, ones = ops.zeros(width, dtype), ops.ones(width, dtype)
    return ops.stack([zeros, ones, zeros if bias is None else bias, zeros, ones, ones])


def _batch_coefficients(center: Tensor, drift: Tensor, variance: Tensor, **weights: Any) -> Tensor:
    norm = frozen_coefficients(mean=center, variance=variance, **weights)
    return ops.stack(Rows.of(norm)._replace(drift=drift))


def rescaled(norm: Tensor, **weights: Any) -> Tensor:
    """Returns another batch norm's coefficients for the same moments."""
    rows = Rows.of(norm)
    return _batch_coefficients(rows.center, rows.drift, rows.variance, **weights)


def with_alphas(norm: Tensor, alpha: Tensor) -> Tensor:
    """Puts a PReLU's alphas where the kernels look for them."""
    return ops.stack(Rows.of(norm)._replace(variance=ops.reshape(alpha, (-1,))))


def backend_normalize(x: Tensor, norm: Tensor, function: Function) -> Tensor:
    rows = Rows.of(norm)
    z = (arguments.widen(x) - rows.center) * rows.scale + rows.offset
    return ops.cast(reference.activate(z, function), x.dtype)


def scaled(norm: Tensor, grad: Tensor) -> Tensor:
    return Rows.of(norm).scale * grad


def poison(x: Tensor) -> Tensor:
    """Zero where `x` is finite, and NaN elsewhere."""
    if native.is_eager_backend():
        return x - x  # which a compiler would take for zero
    return ops.where(ops.isfinite(x), ops.zeros_like(x), ops.full_like(x, math.nan))


def moments(norm: Tensor, bias: Tensor = None, poison: Tensor = None) -> tuple[Tensor, Tensor]:
    rows = Rows.of(norm)
    if bias is None:
        return rows.center, rows.variance
    return rows.center + bias, rows.variance + poison


def synchronize(norm: Tensor, like: Tensor, **weights: Any) -> tuple[Tensor, ...]:
    """Returns the coefficients and the rows of all replicas, and this one's fraction and drift."""
    own = Rows.of(norm)
    center, variance, rows, drift = statistics.pooled(own.center, own.variance, like, own.drift)
    shared = _batch_coefficients(center, drift, variance, **weights)
    fraction = statistics.count_rows(like, arguments.dtype_of(rows)) / ops.maximum(rows, 1)
    distance = (own.center - center) + (own.drift - drift)
    return shared, rows, ops.cast(fraction, center.dtype), distance * Rows.of(shared).inv_std


def share(
    grad_gamma: Tensor, grad_beta: Tensor, fraction: Tensor, drift: Tensor = None
) -> tuple[Tensor, Tensor]:
    totals = native.backend().all_reduce(ops.stack([grad_gamma, grad_beta]))
    gamma, beta = ops.unstack(totals * fraction)
    return gamma, beta if drift is None else beta + gamma * drift


def excited_sums(sums: Tensor, factor: Tensor, norm: Tensor, shift: Tensor = 0) -> Any:
    """Returns the gradients of gamma and beta, from what `ExciteSums` gives for each sample."""
    total, moment = (ops.sum(factor * sums[i] + shift * sums[i + 2], 0) for i in (1, 2))
    return moment * Rows.of(norm).inv_std, total
