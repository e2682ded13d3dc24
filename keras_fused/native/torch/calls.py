"""Each kernel as a launch on PyTorch's memory and stream, differentiated by its gradient rule."""

import collections
import functools
import os
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from keras_fused.native.adapter import GRADIENT_RULES, KernelsUnavailableError, Tensor
from keras_fused.native.torch import modes, recorder, replay, tape
from keras_fused.native.torch.kinds import DTYPE_NAMES

_KEPT_LAUNCHES = 1 << 14
_TRACED = FakeTensor, FunctionalTensor
_loaded = SimpleNamespace()


def gpus() -> dict[int, int]:
    """Looks at the current GPU alone, since each process of a job would take memory on all."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not accelerator or os.environ.get("KERAS_TORCH_DEVICE") == "cpu":
        return {}
    if accelerator.type != "cuda" or torch.version.hip:
        cause = f"PyTorch runs on {'ROCm' if torch.version.hip else accelerator.type.upper()}"
        raise KernelsUnavailableError(cause, "use a CPU or an NVIDIA GPU")
    major, minor = torch.cuda.get_device_capability()
    return {torch.cuda.current_device(): 10 * major + minor}


class _Kernel(NamedTuple):
    """`updates` has the input of which each output is a changed copy, if any."""

    inputs: list[str]
    attributes: list[str]
    updates: dict[str, str | None]
    outputs: Any


def register(module: Any, op_library: None) -> None:
    _loaded.Launch, _loaded.kernels = module.Launch, {}
    for name, kernel in module.kernels().items():
        updates = {each.name: each.updates for each in kernel.outputs}
        inputs, outputs = (
            [each.name for each in kernel.inputs],
            collections.namedtuple(name, updates),
        )
        _loaded.kernels[name] = _Kernel(inputs, kernel.attributes, updates, outputs)


def call(name: str, arguments: dict[str, Any], donated: Collection[str] = ()) -> Any:
    """Runs a kernel. An output that it does not produce is `None`."""
    kernel = _loaded.kernels[name]
    inputs = {each: x for each in kernel.inputs if (x := arguments.get(each)) is not None}
    attributes = tuple(int(arguments.get(each, 0)) for each in kernel.attributes)
    with recorder.paused():
        is_varied = torch.is_grad_enabled() and any(x.requires_grad for x in inputs.values())
        if is_varied and name in GRADIENT_RULES:
            found = _Differentiable.apply(name, attributes, list(inputs), *inputs.values())
        else:  # as in a region, which `custom_gradient` differentiates as a whole
            found = _launch(name, attributes, inputs, donated)
    return found[0] if len(found) == 1 else kernel.outputs(*found)


@functools.lru_cache(_KEPT_LAUNCHES)
def _prepared(name: str, attributes: tuple[int, ...], forms: Any, device: torch.device) -> Any:
    """Returns what launches a kernel on its operands and results, and the forms of the latter."""
    described = {operand: (shape, DTYPE_NAMES[dtype]) for operand, shape, dtype in forms}
    named = dict(zip(_loaded.kernels[name].attributes, attributes, strict=True))
    launch, index = _loaded.Launch(name, described, named, device.type == "cuda"), device.index

    def on_cpu(*tensors: Tensor) -> None:
        launch.run([x.data_ptr() for x in tensors], 0, torch.get_num_threads())

    def on_gpu(*tensors: Tensor) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return on_gpu(*tensors)
        launch.run([x.data_ptr() for x in tensors], torch._C._cuda_getCurrentRawStream(index), 1)

    needed = [(x, shape, getattr(torch, dtype)) for x, (shape, dtype) in launch.outputs().items()]
    return on_gpu if device.type == "cuda" else on_cpu, needed


def _launch(
    name: str, attributes: tuple[int, ...], inputs: Mapping[str, Tensor], donated: Collection[str]
) -> tuple[Tensor, ...]:
    updates, device = _loaded.kernels[name].updates, _device_of(name, inputs)
    run, needed = _needs(name, attributes, inputs, device)
    if any(isinstance(x, _TRACED) for x in inputs.values()):
        found = _custom_op(
            name, attributes, " ".join(inputs), [x.detach() for x in inputs.values()]
        )
        return tuple(map(dict(zip((x for x, *_ in needed), found, strict=False)).get, updates))
    inputs = {operand: _dense(x) for operand, x in inputs.items()}
    results = {
        result: inputs[updated]
        if (updated := updates.get(result)) in donated
        else torch.empty(shape, dtype=dtype, device=device)
        for result, shape, dtype in needed
    }
    run(*inputs.values(), *results.values())
    tape.note(run, [*inputs.values(), *results.values()])
    return tuple(map(results.get, updates))


def _needs(name: str, attributes: Any, inputs: Mapping[str, Tensor], device: torch.device) -> Any:
    forms = tuple((operand, x.shape, x.dtype) for operand, x in inputs.items())
    return _prepared(name, tuple(attributes), forms, device)


@torch.library.custom_op("keras_fused::launch", mutates_args=())
def _custom_op(
    name: str, attributes: list[int], operands: str, tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """What `torch.compile` has in its graph for any kernel."""
    found = _launch(name, tuple(attributes), dict(zip(operands.split(), tensors, strict=True)), ())
    return [x for x in found if x is not None]


@_custom_op.register_fake
def _forms(name: str, attributes: list[int], operands: str, tensors: list[Tensor]) -> list[Tensor]:
    inputs, outputs = (
        dict(zip(operands.split(), tensors, strict=True)),
        _loaded.kernels[name].updates,
    )
    needed = _needs(name, attributes, inputs, tensors[0].device)[1]
    return [tensors[0].new_empty(shape, dtype=dtype) for x, shape, dtype in needed if x in outputs]


def _device_of(name: str, inputs: Mapping[str, Tensor]) -> torch.device:
    (first, device), *others = ((operand, x.device) for operand, x in inputs.items())
    for operand, other in others:
        if other != device:
            raise ValueError(
                f"The tensors of `{name}` must be on one device. "
                f"Received: `{first}` on {device}, and `{operand}` on {other}"
            )
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"`{name}` runs on a CPU or an NVIDIA GPU. Received: {device}")
    return device


def _dense(x: Tensor) -> Tensor:
    """Copies a view that is strided or misaligned, and a tensor whose sign or zeros are lazy."""
    if x.is_contiguous() and replay.is_addressable(x):
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


class _Differentiable(torch.autograd.Function):
    """The rules call kernels too, so it has derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, names: list[str], *tensors: Tensor) -> Any:
        ctx.call = name, attributes, names
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return _launch(name, attributes, dict(zip(names, tensors, strict=True)), ())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        name, attributes, names = ctx.call
        kernel, tensors = _loaded.kernels[name], ctx.saved_tensors
        values = dict.fromkeys(kernel.inputs) | dict(zip(names, tensors, strict=True))
        op = SimpleNamespace(**values, **dict(zip(kernel.attributes, attributes, strict=True)))
        upstream = SimpleNamespace(**dict(zip(kernel.updates, grads, strict=True)))
        wanted = {each for each, need in zip(names, ctx.needs_input_grad[3:], strict=True) if need}
        reached = any(grad is not None for grad in grads)
        with modes.on(tensors[0].device):
            found = GRADIENT_RULES[name](op, upstream, wanted) if reached else {}
        return None, None, None, *(found.get(each) if each in wanted else None for each in names)
