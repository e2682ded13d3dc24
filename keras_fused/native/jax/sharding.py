"""Runs the kernels on each device's shard of a `keras.distribution`'s batch.

XLA cannot split an FFI call by itself, and would gather its operands.
"""

from collections.abc import Callable
from typing import Any

import jax
import keras
from jax.sharding import PartitionSpec

from keras_fused.native.backend import Tensor


def _axis() -> str:
    return str(keras.distribution.distribution().batch_dim_name)


def index() -> Tensor:
    """Returns the number of the shard that is running."""
    return jax.lax.axis_index(_axis()).astype("uint32")


def all_reduce(x: Tensor) -> Tensor:
    """Sums a tensor over the shards."""
    return jax.lax.psum(x, _axis())


def per_shard(function: Callable[[Any, Any, bool], Any], rows: Any, whole: Any) -> Any:
    """Returns `function(rows, whole, split)`: a pair of tensors by rows and of whole ones.

    `split` says whether it sees just one shard of the rows. It does not when there is no
    distribution, when the caller has split them already, or when they do not divide evenly.
    """
    distribution = keras.distribution.distribution()
    if distribution is None or jax.sharding.get_abstract_mesh().manual_axes:
        return function(rows, whole, False)
    mesh, leaves = distribution.device_mesh.backend_mesh, jax.tree.leaves(rows)
    shards = mesh.shape[_axis()]
    if shards == 1 or not leaves or any(x.ndim < 2 or len(x) % shards for x in leaves):
        return function(rows, whole, False)
    specs = (PartitionSpec(_axis()), PartitionSpec())
    split = jax.shard_map(
        lambda x, y: function(x, y, True),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs,
        check_vma=False,
    )
    return split(rows, whole)
