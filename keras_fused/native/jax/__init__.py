"""The adapter for JAX."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_fused.native.backend import Tensor
from keras_fused.native.jax.autodiff import custom_gradient, vjp, with_gradient_of
from keras_fused.native.jax.calls import call, gpu_indices, register
from keras_fused.native.jax.sharding import all_reduce, per_shard

__all__ = [
    "all_reduce",
    "call",
    "custom_gradient",
    "gpu_indices",
    "per_shard",
    "register",
    "vjp",
    "with_gradient_of",
]

name_scope = jax.named_scope


def abi() -> dict[str, Any]:
    """Returns nothing: the FFI is stable, and `register` checks its version."""
    return {}


def compiling() -> bool:
    """Returns whether XLA compiles what is being traced, which on JAX is the rule."""
    return True


def deterministic() -> bool:
    """Returns whether the user asked for results that repeat bit for bit."""
    flags = os.environ.get("XLA_FLAGS", "")
    return "deterministic_ops" in flags


def allows_tf32() -> bool:
    """Returns whether a float32 product may round its operands."""
    return jax.config.jax_default_matmul_precision in (None, "default", "high", "tensorfloat32")


def has_float64() -> bool:
    """Returns whether tensors can have 64 bits."""
    return bool(jax.config.jax_enable_x64)


def out_of_memory(error: Exception) -> bool:
    """Returns whether an error says that the device's memory ran out."""
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def seed_operand(words: Any) -> Tensor:
    """Returns two seed words, ints or a tensor, as the kernels take them: in 32-bit halves."""
    if isinstance(words, list):
        return jnp.asarray(np.array(words, "<u8").view("<u4").reshape(2, 2))
    return jnp.pad(words.astype("uint32")[:, None], ((0, 0), (0, 1)))


def padded_conv(x: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int]) -> Tensor:
    """Convolves with zeros on both sides of the height and the width, and no padded copy."""
    padding, layouts = [(pad, pad) for pad in pads], ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layouts)


def never_empty(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns `function(x)`. JAX knows every shape while it traces."""
    return function(x)


def scratch(shape: Sequence[int], dtype: str) -> Any:
    """Returns a DLPack capsule of random numbers on the first GPU, also while tracing."""
    with jax.ensure_compile_time_eval():
        if dtype == "uint8":
            return jnp.full(shape, 0x5A, dtype).__dlpack__()
        return jax.random.normal(jax.random.key(0), shape, dtype).__dlpack__()
