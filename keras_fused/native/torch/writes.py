"""New values for variables, which can wait until something next uses those."""

import collections
from collections.abc import Iterable

import torch

from keras_fused.native.adapter import Tensor
from keras_fused.native.torch.variables import memory_of


class Writes:
    def __init__(self) -> None:
        self._pending: dict[int, tuple[Tensor, Tensor, float | None]] = {}  # by their memory

    def add(self, target: Tensor, x: Tensor, momentum: float | None = None) -> None:
        """With a momentum, the target is a moving average."""
        self._pending[memory_of(target)] = target, x, momentum

    def reach(self, tensors: Iterable[Tensor]) -> bool:
        """Returns whether any goes to the memory of one of these tensors."""
        return bool(self._pending) and any(memory_of(x) in self._pending for x in tensors)

    @torch.no_grad()
    def run(self) -> None:
        """Moves all the averages of one momentum in two launches."""
        averages = collections.defaultdict(list)
        for target, x, momentum in self._pending.values():
            target.copy_(x) if momentum is None else averages[momentum].append((target, x))
        for momentum, pairs in averages.items():
            targets, news = zip(*pairs, strict=True)
            torch._foreach_mul_(targets, momentum)
            torch._foreach_add_(targets, news, alpha=1 - momentum)
