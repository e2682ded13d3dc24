"""The strides that a stock call would give its result, where a kernel's result is contiguous.

They can change a result: PyTorch draws a dropout's mask in the order of memory.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from keras_fused.native.adapter import ListFunction, Orders, Strides, Tensor
from keras_fused.native.torch import modes

_KEPT_SHAPES = 1 << 12


def faking() -> FakeTensorMode:
    """Unlike one on the meta device, a fake result has the strides that cuDNN or oneDNN gives."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # since that cache has no bound
    return mode


def strides_of(
    function: ListFunction, inputs: Sequence[Tensor], shapes: Sequence[Any], known: Orders
) -> list[Strides]:
    """Those are empty if the function needs real tensors."""
    key = tuple(_layout(x.shape, x.stride()) for x in inputs)
    if key not in known:
        known[key] = _tried(function, inputs, len(shapes))
    return list(map(_dense, shapes, known[key]))


def _tried(function: ListFunction, inputs: Sequence[Tensor], count: int) -> list[tuple[int, ...]]:
    """Calls a function on fake tensors, which computes and changes nothing."""
    forms = [(x.shape, x.stride(), x.dtype, x.device) for x in inputs]
    token = modes.is_in_graph.set(True)  # so that this package's own layers take fake tensors
    stateless = keras.StatelessScope(initialize_variables=False)
    try:
        with torch.no_grad(), stateless, faking(), _ZeroScalars():
            fakes = [torch.empty_strided(*x[:2], dtype=x[2], device=x[3]) for x in forms]
            return [_order(y.stride()) for y in function(fakes)[:count]]
    except Exception:
        return [()] * count
    finally:
        modes.is_in_graph.reset(token)


class _ZeroScalars(TorchDispatchMode):
    """Keras reads a seed as Python's numbers, which a fake tensor lacks."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 0 if op is torch.ops.aten._local_scalar_dense.default else op(*args, **kwargs or {})


def _order(strides: Strides) -> tuple[int, ...]:
    """Returns the axes, from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


@functools.lru_cache(_KEPT_SHAPES)
def _layout(shape: Sequence[int], strides: Strides) -> tuple[int, ...]:
    """Returns the order of the axes that have more than one element, and their number."""
    return *(axis for axis in _order(strides) if shape[axis] > 1), len(shape)


@functools.lru_cache(_KEPT_SHAPES)
def _dense(shape: Sequence[int], order: tuple[int, ...]) -> Strides:
    sizes = [max(shape[axis], 1) for axis in order]
    return tuple(math.prod(sizes[order.index(axis) + 1 :]) for axis in range(len(order)))


def with_strides(x: Tensor, strides: Strides | None) -> Tensor:
    if not strides or 0 in strides or _layout(x.shape, strides) == _layout(x.shape, x.stride()):
        return x
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
