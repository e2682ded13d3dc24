"""Each kernel as a launch on PyTorch's memory and stream, differentiated by its gradient rule."""

import ast
import collections
import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from keras_fused.native.adapter import GRADIENT_RULES, KernelsUnavailableError, Tensor
from keras_fused.native.torch import modes, recorder, replay, tape
from keras_fused.native.torch.kinds import DTYPE_NAMES

_KEPT_LAUNCHES = 1 << 14
_OP = "keras_fused::launch"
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
def _prepared(name: str, attributes: tuple[int, ...], operands: Sequence[str], forms: Any) -> Any:
    """Returns what launches a kernel, its device, and the forms of its results and workspace."""
    shapes, dtypes, devices = zip(*forms, strict=True)
    device = _device_of(name, dict(zip(operands, devices, strict=True)))
    described = zip(shapes, map(DTYPE_NAMES.__getitem__, dtypes), strict=True)
    named = dict(zip(_loaded.kernels[name].attributes, attributes, strict=True))
    given, index = dict(zip(operands, described, strict=True)), device.index
    launch = _loaded.Launch(name, given, named, device.type == "cuda")

    def on_cpu(*tensors: Tensor) -> None:
        launch.run([x.data_ptr() for x in tensors], 0, torch.get_num_threads())

    def on_gpu(*tensors: Tensor) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return on_gpu(*tensors)
        launch.run([x.data_ptr() for x in tensors], torch._C._cuda_getCurrentRawStream(index), 1)

    needed = [(x, shape, getattr(torch, dtype)) for x, (shape, dtype) in launch.outputs().items()]
    return on_gpu if device.type == "cuda" else on_cpu, device, needed


def _forms_of(tensors: Iterable[Tensor]) -> Any:
    return tuple([(x.shape, x.dtype, x.device) for x in tensors])


def _launch(
    name: str, attributes: tuple[int, ...], inputs: Mapping[str, Tensor], donated: Collection[str]
) -> tuple[Tensor, ...]:
    updates, signature = _loaded.kernels[name].updates, (name, attributes, tuple(inputs))
    run, device, needed = _prepared(*signature, _forms_of(inputs.values()))
    if any(isinstance(x, _TRACED) for x in inputs.values()):
        found = torch.ops.keras_fused.launch(repr(signature), [x.detach() for x in inputs.values()])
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


# What `torch.compile` has in its graph for any kernel. The wrappers of `torch.library.custom_op`
# would take longer than all the rest of a launch.
torch.library.define(
    _OP, "(str signature, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
_parsed = functools.lru_cache(_KEPT_LAUNCHES)(ast.literal_eval)


@torch.library.impl(_OP, "default")
def _compiled_launch(signature: str, tensors: list[Tensor]) -> list[Tensor]:
    run, device, needed = _prepared(*_parsed(signature), _forms_of(tensors))
    results = [torch.empty(shape, dtype=dtype, device=device) for _, shape, dtype in needed]
    run(*map(_dense, tensors), *results)
    return results[:-1]


@torch.library.register_fake(_OP)
def _traced_launch(signature: str, tensors: list[Tensor]) -> list[Tensor]:
    *_, needed = _prepared(*_parsed(signature), _forms_of(tensors))
    return [tensors[0].new_empty(shape, dtype=dtype) for _, shape, dtype in needed[:-1]]


def _device_of(name: str, devices: Mapping[str, torch.device]) -> torch.device:
    (first, device), *others = devices.items()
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
