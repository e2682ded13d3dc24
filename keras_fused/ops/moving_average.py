"""The update of batch norm's moving statistics."""

from collections.abc import Sequence

from keras import ops

from keras_fused.native import Tensor


def moving_average(old: Tensor, new: Tensor, momentum: float, sizes: Sequence[Tensor]) -> Tensor:
    """Moves `old` toward `new`, unless it was taken from a batch with a zero among its `sizes`."""
    old = ops.cast(old, new.dtype)
    moved = old * momentum + new * (1 - momentum)
    for size in sizes:
        if not isinstance(size, int):
            moved = ops.where(size > 0, moved, old)
        elif size == 0:
            return old
    return moved
