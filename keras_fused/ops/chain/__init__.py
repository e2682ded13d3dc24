"""Chains of convolution, batch norm, shortcut, activation and pooling.

`units` describes a chain. `reference` computes one in `keras.ops`, and `schedule` with the kernels.
"""

from collections.abc import Sequence
from typing import Any

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.chain import reference, schedule, widening
from keras_fused.ops.chain.units import Moments, Pool, Unit, Weights


def pool_apart(x: Tensor, pool: Pool) -> Tensor:
    """Runs a max-pool that no kernel takes in."""
    if not native.enabled():
        return reference.max_pool(x, pool)
    shape = pool.output_shape(x.shape)
    return native.backend().never_empty(lambda x: reference.max_pool(x, pool), x, shape)


def run_chain(
    units: Sequence[Unit], inputs: Sequence[Tensor], weights: Sequence[Weights]
) -> tuple[Tensor, list[Moments | None]]:
    """Computes a chain on channels-last tensors.

    Args:
        units: The chain. Its values are numbered: first the inputs, then each unit's output.
        inputs: Tensors of one dtype. The first unit reads the last of them.
        weights: One entry for each branch of each unit, in the inputs' wide dtype.

    Returns:
        The last unit's output, and for each branch the batch's moments if it took them. The moments
        are for moving averages, and are not to be differentiated.
    """
    if not native.enabled():
        return reference.run(units, inputs, weights)
    last = units[-1]
    if last.pool and not last.fuses_pool:
        output, moments = run_chain([*units[:-1], last._replace(pool=None)], inputs, weights)
        return pool_apart(output, last.pool), moments
    if not widening.pays(units, inputs, weights):
        return _scheduled(units, inputs, weights, trimmed=False)
    width = widening.output_width(units, inputs, weights)
    output, moments = _scheduled(units, *widening.widened(inputs, weights), trimmed=True)
    return output[..., :width], list(map(widening.trimmed, moments, weights))


def _scheduled(
    units: Sequence[Unit], inputs: Sequence[Tensor], weights: Sequence[Weights], trimmed: bool
) -> tuple[Tensor, list[Moments | None]]:
    def nest(flat: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Weights]]:
        rest = iter(flat[len(inputs) :])
        nested = [Weights(*(w if w is None else next(rest) for w in each)) for each in weights]
        return flat[: len(inputs)], nested

    def run(rows: list[Tensor], whole: list[Tensor], split: bool) -> tuple[Tensor, Any]:
        # Stock batch norm takes its statistics over all the shards of a JAX array.
        own = [unit.synchronized() for unit in units] if split else units
        return native.backend().custom_gradient(
            lambda *flat: schedule.run(own, *nest(flat), trimmed),
            lambda *flat: reference.run(own, *nest(flat)),
            [*rows, *whole],
        )

    given = [w for each in weights for w in each if w is not None]
    return native.backend().per_shard(run, list(inputs), given)
