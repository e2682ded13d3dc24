"""Records the ATen ops and the launches of a function, and from then on runs those alone.

That saves the Python around them, which takes longer than a GPU takes to run them.
"""

from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from keras_fused.native.adapter import ListFunction, Tensor
from keras_fused.native.torch import kinds, modes
from keras_fused.native.torch.tape import Tape

_ALIGNMENT = 16  # bytes, of a kernel's operands


class Replayed:
    """A function that is recorded once it gets tensors of the same forms twice in a row."""

    def __init__(self, function: ListFunction) -> None:
        self._function = function
        self._latest: _Forms | None = None
        self._recorded: tuple[_Forms | None, ListFunction] = None, function

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        if modes.is_traced():
            return self._function(tensors)
        (recorded, replay), latest = self._recorded, self._latest  # which another thread may change
        if recorded and recorded.describes(tensors):
            return replay(tensors)
        if not (latest and latest.describes(tensors)):
            self._latest = _Forms(tensors)
            return self._function(tensors)
        # One tensor may stand for two inputs now, and not at the next call.
        lasts = {id(x): i for i, x in enumerate(tensors) if torch.is_tensor(x)}
        tensors[:] = [x if lasts.get(id(x), i) == i else x.detach() for i, x in enumerate(tensors)]
        with Tape(tensors) as tape:
            results = self._function(tensors)
        self._recorded = latest, tape.function(results) or self._function
        return results


class _Forms:
    """All that the recorded ops follow from. Dynamo's guards compare the tensors, in C++."""

    def __init__(self, given: list[Any]) -> None:
        tensors, self._rest = _split(given)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def describes(self, given: list[Any]) -> bool:
        tensors, rest = _split(given)
        return rest == self._rest and bool(self._guards.check(*tensors))


def _split(given: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Returns the tensors, and all that their guards do not check."""
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    others = (
        [] if len(tensors) == len(given) else [None if torch.is_tensor(x) else [x] for x in given]
    )
    offsets = [address % _ALIGNMENT for address in map(torch.Tensor.data_ptr, tensors)]
    # These decide on a convolution's library, and that on the layout of its result.
    switches = (
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
        torch.get_num_threads(),
    )
    return tensors, [others, offsets, kinds.current_gpu(), switches]


def is_addressable(x: Tensor) -> bool:
    """Returns whether a tensor's memory is aligned, and holds its elements as they are."""
    return not (x.is_neg() or x._is_zerotensor() or x.data_ptr() % _ALIGNMENT)
