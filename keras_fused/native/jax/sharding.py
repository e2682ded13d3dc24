"""Runs the kernels on each device's shard of a batch.

XLA cannot split an FFI call by itself, and would gather its operands. So the kernels run only where
it is known, while tracing, that nothing but the batch is split: under a `DataParallel`, or on a
mesh with explicit axes, whose arrays carry their sharding in their types.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import keras
from jax.experimental import sparse
from jax.sharding import PartitionSpec

from keras_fused.native.adapter import Tensor


class _Layout(NamedTuple):
    """A mesh, unless each device is to run the whole call, and its axes that split the rows."""

    mesh: Any = None
    axes: tuple[str, ...] = ()


def _layout(rows: Sequence[Tensor], whole: Sequence[Tensor]) -> _Layout | None:
    """Returns `None` if anything but the first axis of `rows` may be split."""
    rows = [x for x in rows if not isinstance(x, sparse.JAXSparse)]  # which no kernel reads
    if not all(isinstance(size, int) for x in rows for size in x.shape):  # as Keras infers shapes
        return None
    own = jax.sharding.get_abstract_mesh()
    if own.manual_axes:  # the caller's `shard_map` has split the batch already
        return _Layout() if math.prod(own.shape[a] for a in own.manual_axes) == own.size else None
    if (distribution := keras.distribution.distribution()) is not None:
        mesh, axis = distribution.device_mesh.backend_mesh, distribution.batch_dim_name
        if isinstance(distribution, keras.distribution.ModelParallel) and mesh.size > 1:
            return None
        count = mesh.shape[axis]
        divides = all(x.ndim and x.size and len(x) % count == 0 for x in rows)
        return _Layout(mesh, (axis,)) if divides and count > 1 else _Layout()
    shardings = [jax.typeof(x).sharding for x in (*rows, *whole)]
    mesh = next((each for each in (*(s.mesh for s in shardings), own) if not each.empty), None)
    if mesh is None or (mesh.size == 1 and not mesh.explicit_axes):
        return _Layout()
    batches = {each.spec[0] for each in shardings[: len(rows)] if len(each.spec)}
    rest = [each.spec[i < len(rows) :] for i, each in enumerate(shardings)]
    if mesh.auto_axes or len(batches) > 1 or any(map(any, rest)) or not all(x.size for x in rows):
        return None
    return _Layout(mesh, tuple(jax.tree.leaves(list(batches))))


def shards(rows: Sequence[Tensor], whole: Sequence[Tensor]) -> int:
    layout = _layout(rows, whole)
    return math.prod(layout.mesh.shape[axis] for axis in layout.axes) if layout else 0


def batch_axes(rows: Sequence[Tensor]) -> tuple[str, ...]:
    """Returns the axes of the mesh along which `per_shard` splits these rows."""
    return (_layout(rows, ()) or _Layout()).axes


def per_shard(function: Callable[[Any, Any], Any], rows: Any, whole: Any) -> Any:
    mesh, axes = _layout(jax.tree.leaves(rows), ()) or _Layout()
    if mesh is None:
        return function(rows, whole)
    specs = (PartitionSpec(axes or None), PartitionSpec())
    split = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return split(rows, whole)


def all_reduce(x: Tensor) -> Tensor:
    """Sums over all devices. Where several hold the same rows, each row counts equally often."""
    return jax.lax.psum(x, tuple(jax.sharding.get_abstract_mesh().manual_axes))


def shard_seed(seed: Tensor, axes: Sequence[str] = ()) -> Tensor:
    """The default axes are all that a `shard_map` has split."""
    index = jax.lax.axis_index(tuple(axes or jax.sharding.get_abstract_mesh().manual_axes))
    return seed.at[0, 1].add(index.astype("uint32"))


def varying_alike(tree: Any) -> Any:
    """Inside a user's `shard_map`, marks every tensor as varying wherever one of them does.

    A kernel's gradients vary so. The mark's own gradient is the sum over those devices, which a
    weight that all of them share needs.
    """

    def varying(x: Tensor) -> frozenset[str]:
        kind = jax.typeof(x)
        return kind.mat.varying if hasattr(kind, "mat") else kind.vma

    def mark(x: Tensor) -> Tensor:
        lacking = tuple(sorted(axes - varying(x)))
        if not lacking:
            return x
        has_pcast = hasattr(jax.lax, "pcast")  # which came after JAX 0.7
        return jax.lax.pcast(x, lacking, to="varying") if has_pcast else jax.lax.pvary(x, lacking)

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(mark, tree) if axes else tree
