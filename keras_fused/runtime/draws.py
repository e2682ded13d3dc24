"""Draws what a stock dropout or RReLU layer would, inside a region.

A region's operands are all floats, so a seed travels through it as 16-bit pieces.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fused import native
from keras_fused.arguments import dtype_of
from keras_fused.ir.nodes import Dropout
from keras_fused.ir.settings import Function
from keras_fused.native import Tensor
from keras_fused.native.adapter import ListFunction


class Drawn(keras.random.SeedGenerator):
    """Hands on a seed that was drawn already. `keras.random` takes no tensor for one."""

    _initial_seed = 0  # without which Keras would draw from PyTorch's own generator

    def __init__(self, seed: Tensor) -> None:
        self.state = seed

    def next(self, ordered: bool = True) -> Tensor:
        return self.state


def _shifts(dtype: str) -> range:
    return range(0, 8 * np.dtype(dtype).itemsize, 16)


def next_seed(generator: keras.random.SeedGenerator, dtype: str) -> Tensor:
    """Advances a generator, and returns its seed in four rows of pieces."""
    return _splitter(_shifts(dtype_of(generator.state)), dtype)([generator.next()])[0]


@functools.cache
def _splitter(shifts: range, dtype: str) -> ListFunction:
    def split(seeds: list[Tensor]) -> list[Tensor]:
        pieces = [ops.cast(ops.right_shift(seeds[0], shift) & 0xFFFF, dtype) for shift in shifts]
        return [ops.pad(ops.stack(pieces), ((0, 4 - len(pieces)), (0, 0)))]

    return native.backend().replayed(split) if native.is_eager_backend() else split


def _words(pieces: Tensor, dtype: str) -> Tensor:
    pieces = ops.cast(ops.stop_gradient(pieces), dtype)
    shifted = (ops.left_shift(pieces[i], shift) for i, shift in enumerate(_shifts(dtype)))
    return functools.reduce(ops.bitwise_or, shifted)


def generator_of(pieces: Tensor, dtype: str) -> Drawn:
    """Returns a seed as `keras.random` takes it."""
    return Drawn(_words(pieces, dtype))


def seed_operand(pieces: Tensor, dtype: str, split: bool = False) -> Tensor:
    """Returns a seed as the kernels take it. With `split`, each shard of the batch gets its own."""
    seed = native.backend().seed_operand(_words(pieces, dtype))
    return native.backend().shard_seed(seed) if split else seed


def kept(node: Dropout, pieces: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns what is kept of a tensor of this shape, as booleans in the node's noise shape."""
    seed = generator_of(pieces, node.seed.dtype)
    noise = [size if n is None else n for n, size in zip(node.noise_shape, shape, strict=True)]
    return keras.random.dropout(ops.ones(noise, node.input.dtype), node.rate, seed=seed) > 0


def rrelu(x: Tensor, function: Function, seed: Tensor) -> Tensor:
    """Only the kernel can draw the kernel's slopes. It has gradients of every order."""
    bounds = {"lower": native.real(function.slope), "upper": native.real(function.ceiling)}
    return native.call("RReLU", x=x, seed=seed, **bounds).out
