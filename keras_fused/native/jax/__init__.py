"""The `Adapter` for JAX."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from keras_fused.native import settings
from keras_fused.native.adapter import ListFunction, Tensor
from keras_fused.native.exporting import called_by_exporter
from keras_fused.native.jax.autodiff import checkpoint, custom_gradient, vjp, with_gradient_of
from keras_fused.native.jax.calls import call, gpus, register
from keras_fused.native.jax.recorder import Recorder
from keras_fused.native.jax.sharding import all_reduce, per_shard, shard_seed, shards, varying_alike

compiled, name_scope = jax.jit, jax.named_scope


def abi() -> None:
    """Returns nothing: the pybind11 module holds the handlers."""


def tracing() -> bool:
    """Returns whether `jax.jit` is tracing, under which even a constant's sum is a tracer."""
    return isinstance(jax.lax.add(np.float32(0), np.float32(0)), jax.core.Tracer)


compiling, exporting = tracing, called_by_exporter


def differentiating() -> bool:
    """Returns `True`, since a function that is being traced cannot tell."""
    return True


def deterministic() -> bool:
    flags = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return any(map(settings.xla_flag, flags))


def allows_tf32() -> bool:
    return jax.config.jax_default_matmul_precision in (None, "default", "high", "tensorfloat32")


def checks_numerics() -> bool:
    return bool(jax.config.jax_debug_nans or jax.config.jax_debug_infs)


def as_called(function: Callable[..., Any], caller: str) -> Callable[..., Any]:
    return function


def replayed(function: ListFunction) -> ListFunction:
    return function


def has_float64() -> bool:
    return bool(jax.config.jax_enable_x64)


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def seed_operand(words: Any) -> Tensor:
    """Returns two seed words, ints or a tensor, as the kernels take them: in 32-bit halves."""
    if isinstance(words, list):
        return jnp.asarray(np.array(words, "<u8").view("<u4").reshape(2, 2))
    return jnp.pad(words.astype("uint32")[:, None], ((0, 0), (0, 1)))


def fresh_seed() -> Tensor:
    """A compiled step has no state but its arguments, so it asks the host at each run."""
    generator = np.random.default_rng(random.getrandbits(64))
    words = jax.ShapeDtypeStruct((2,), "uint32")
    return io_callback(lambda: generator.integers(1 << 32, size=2, dtype="uint32"), words)


def primals(x: Tensor) -> list[Tensor]:
    return [x, *primals(x.primal)] if hasattr(type(x), "primal") else [x]


def scan(step: Callable[[Any, Any], Any], state: Any, chunks: Any) -> Any:
    return jax.lax.scan(step, *varying_alike((state, chunks)))


def wide_matmul(x: Tensor, y: Tensor) -> Tensor:
    return jnp.matmul(x, y, preferred_element_type=jnp.promote_types(x.dtype, "float32"))


def counted_labels(labels: Tensor, classes: int) -> Tensor:
    """The one-hot vector of any other is zeros."""
    return (labels > -1) & (labels < classes)


def padded_conv(x: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int]) -> Tensor:
    padding, layouts = [(pad, pad) for pad in pads], ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layouts)


def never_empty(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns `function(x)`. JAX knows every shape while it traces."""
    return function(x)


def with_shape(name: str, x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns `x`, whose shape was compared while tracing."""
    return x


def scratch(shape: Sequence[int], dtype: str) -> Any:
    with jax.ensure_compile_time_eval():
        if dtype == "uint8":
            return jnp.full(shape, 0x5A, dtype).__dlpack__()
        return jax.random.normal(jax.random.key(0), shape, dtype).__dlpack__()
