"""The `Adapter` for PyTorch, which runs each step eagerly."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes

from keras_fused.native.adapter import Tensor
from keras_fused.native.exporting import called_by_exporter
from keras_fused.native.torch import kinds, modes
from keras_fused.native.torch.autodiff import checkpoint, custom_gradient, vjp, with_gradient_of
from keras_fused.native.torch.averages import move_in_place
from keras_fused.native.torch.calls import call, gpus, register
from keras_fused.native.torch.convolutions import conv_grad, padded_conv
from keras_fused.native.torch.placeholders import Placeholder
from keras_fused.native.torch.recorder import Recorder
from keras_fused.native.torch.replay import Replayed
from keras_fused.native.torch.replicas import all_reduce, replica, seed_operand, uniform
from keras_fused.native.torch.strides import strides_of, with_strides

_IGNORED_LABEL = -100

per_shard, differentiating, replayed = operator.call, torch.is_grad_enabled, Replayed


def abi() -> None:
    """Returns nothing: the pybind11 module launches the kernels."""


def tracing() -> bool:
    """Returns `False`, since even `torch.compile` is given what an eager call does."""
    return False


def compiling() -> bool:
    return modes.is_in_graph.get()


def exporting() -> bool:
    return modes.needs_standard_ops() or called_by_exporter()


def deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)


def allows_tf32() -> bool:
    """The kernels stand in for matrix products and for convolutions, which have a switch each."""
    return all(each.fp32_precision == "tf32" for each in modes.PRECISION_SWITCHES)


def checks_numerics() -> bool:
    """Anomaly detection looks only at whole gradients."""
    return False


def is_hooked(layer: keras.Layer) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    backward = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward or backward or torch.nn.modules.module._has_any_global_hook())


def is_converted(x: Any, dtype: str | None) -> bool:
    """Keras moves a tensor to its device, and may narrow one of 64 bits."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or modes.needs_standard_ops():
        return False
    with torch._C.DisableTorchFunction():
        is_narrow = x.element_size() < 8 and dtype in (None, kinds.DTYPE_NAMES[x.dtype])
        return is_narrow and x.device == kinds.resolved(modes.keras_device())


def as_called(function: Callable[..., Any], caller: str) -> Callable[..., Any]:
    return function


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def has_float64() -> bool:
    """Keras may be set to narrow each operand of its ops."""
    return keras.ops.convert_to_tensor(torch.empty(0, dtype=torch.float64)).dtype is torch.float64


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


def shards(rows: Sequence[Tensor], whole: Sequence[Tensor]) -> int:
    """Returns 1 for tensors in plain memory. Any others, such as a `DTensor`, get the reference."""
    classes: tuple[type, ...] = torch.Tensor, torch.nn.Parameter, Placeholder
    classes += (FakeTensor, FunctionalTensor) * compiling()
    are_plain = all(
        type(x) in classes and x.layout is torch.strided and not (x.is_meta or x.is_nested)
        for x in (*rows, *whole)
    )
    return int(are_plain and not modes.rewrites_ops(besides_dispatch=compiling()))


def fresh_seed() -> Tensor:
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=modes.keras_device())


def scan(step: Callable[[Any, Any], Any], state: Any, chunks: Any) -> Any:
    results = []
    for parts in zip(*chunks.values(), strict=True):
        state, result = step(state, dict(zip(chunks, parts, strict=True)))
        results.append(result)
    return state, {name: torch.stack([each[name] for each in results]) for name in results[0]}


def wide_matmul(x: Tensor, y: Tensor) -> Tensor:
    """Only CUDA has a product whose result is wider than its operands."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if x.is_cuda and x.dtype != wide:
        return torch.mm(x, y, out_dtype=wide)
    return x.to(wide) @ y.to(wide)


def counted_labels(labels: Tensor, classes: int) -> Tensor:
    """PyTorch ignores one label, and fails on any other that is no class."""
    counted = labels != _IGNORED_LABEL
    is_bad = counted & ((labels <= -1) | (labels >= classes))
    problem = f"Labels must be in [0, {classes})"
    if labels.is_cpu and not compiling() and is_bad.any():
        raise IndexError(f"{problem}. Received: {labels[is_bad][0]:.0f}")
    torch._assert_async(~is_bad.any(), problem)
    return counted


def primals(x: Tensor) -> list[Tensor]:
    return [x]


def never_empty(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns `function(x)`. Every shape is known."""
    return function(x)


def with_shape(name: str, x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns `x`, whose shape was compared already."""
    return x


def scratch(shape: Sequence[int], dtype: str) -> Any:
    """It draws from a generator of its own, so that a search changes no later draw."""
    with _disable_current_modes():
        x = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda" if gpus() else "cpu")
        x.fill_(0x5A) if dtype == "uint8" else x.normal_(generator=torch.Generator(x.device))
        return torch.to_dlpack(x)


def name_scope(name: str) -> contextlib.AbstractContextManager[Any]:
    is_profiling = torch.autograd._profiler_enabled()
    return torch.profiler.record_function(name) if is_profiling else contextlib.nullcontext()
