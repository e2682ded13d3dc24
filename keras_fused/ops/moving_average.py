"""The update of batch norm's moving statistics."""

from keras import ops

from keras_fused.native import Tensor


def moving_average(old: Tensor, new: Tensor, momentum: float, batch: Tensor) -> Tensor:
    """Moves `old` toward `new`, unless the `batch` that `new` was taken from is empty."""
    old = ops.cast(old, new.dtype)
    moved = old * momentum + new * (1 - momentum)
    for size in ops.shape(batch):
        if not isinstance(size, int):
            moved = ops.where(size > 0, moved, old)
        elif size == 0:
            return old
    return moved
