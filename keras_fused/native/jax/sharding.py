"""Runs the kernels on each device's shard of a `keras.distribution`'s batch.

XLA cannot split an FFI call by itself, and would gather its operands.
"""

from collections.abc import Callable
from typing import Any

import jax
import keras
from jax.sharding import PartitionSpec

from keras_fused.native.adapter import Tensor


def _axis() -> str:
    return str(keras.distribution.distribution().batch_dim_name)


def index() -> Tensor:
    """Returns the number of the shard that is running."""
    return jax.lax.axis_index(_axis()).astype("uint32")


def all_reduce(x: Tensor) -> Tensor:
    return jax.lax.psum(x, _axis())


def shards() -> int:
    """Returns how many ways the batch is to be split, which is 1 if the caller has split it."""
    distribution = keras.distribution.distribution()
    if distribution is None or jax.sharding.get_abstract_mesh().manual_axes:
        return 1
    return int(distribution.device_mesh.backend_mesh.shape[_axis()])


def per_shard(function: Callable[[Any, Any], Any], rows: Any, whole: Any) -> Any:
    mesh = keras.distribution.distribution().device_mesh.backend_mesh
    specs = (PartitionSpec(_axis()), PartitionSpec())
    split = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return split(rows, whole)
