"""Moves many moving averages in a few launches."""

from collections.abc import Sequence

import keras
import torch

from keras_fused.native.adapter import Tensor
from keras_fused.native.torch import modes, recorder
from keras_fused.native.torch.placeholders import Placeholder
from keras_fused.native.torch.writes import Writes


def move_in_place(moves: Sequence[tuple[keras.Variable, Tensor, float, int]]) -> bool:
    """While any steps are deferred, the averages move after those."""
    if modes.is_traced() or modes.is_stateless():
        return False
    deferring = recorder.current()
    with torch._C.DisableTorchFunction():
        writes = [(variable.value, x, momentum) for variable, x, momentum, _ in moves]
        if not all(_are_alike(target, x) for target, x, _ in writes):
            return False
        is_second = deferring and deferring.writes.reach(target for target, *_ in writes)
    if deferring and is_second:
        deferring.flush()
    waiting = deferring.writes if deferring and deferring.steps else None
    with torch._C.DisableTorchFunction():
        pending = waiting or Writes()
        for write in writes:
            pending.add(*write)
        if not waiting:
            pending.run()
    return True


def _are_alike(target: Tensor, x: Tensor) -> bool:
    is_plain = type(target) is torch.nn.Parameter and type(x) in (torch.Tensor, Placeholder)
    return is_plain and (target.shape, target.dtype, target.device) == (x.shape, x.dtype, x.device)
