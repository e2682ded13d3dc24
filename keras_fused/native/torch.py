"""The adapter for PyTorch, which has only the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_fused.native.adapter import Tensor


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Tensor]:
    return list(torch.func.vjp(function, *inputs)[1](upstream))


def counted_labels(labels: Tensor, classes: int) -> Tensor:
    return torch.ones_like(labels, dtype=torch.bool)
