"""What differs between the processes of `torch.distributed`, and what they share."""

from typing import Any

import keras
import torch
from torch import distributed

from keras_fused.native.adapter import REPLICA_STRIDE, Tensor


def replica() -> int | None:
    is_one_of_many = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if is_one_of_many and distributed.get_world_size() > 1 else None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        distributed.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_reduce(grad)


def all_reduce(x: Tensor) -> Tensor:
    return x if x.is_meta else _AllReduce.apply(x)


def seed_operand(words: Any) -> Tensor:
    words = keras.ops.convert_to_tensor(torch.as_tensor(words), "int64")
    if number := replica():
        words = words + words.new_tensor([REPLICA_STRIDE, 0]) * number
    return words


def uniform(shape: Any, seed: Tensor, low: float, high: float, dtype: str) -> Tensor:
    number = 0 if seed.is_meta else hash(tuple(seed.tolist())) % 2**31
    return keras.random.uniform(shape, low, high, dtype, number)
