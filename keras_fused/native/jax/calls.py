"""Each kernel as an FFI call, differentiated by its gradient rule."""

import collections
import functools
import re
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from keras_fused.native.adapter import GRADIENT_RULES, KernelsUnavailableError, Tensor
from keras_fused.native.builds import REBUILD
from keras_fused.native.jax import sharding
from keras_fused.native.jax.linear import with_backward

_TARGET = "KerasFused"
_loaded = SimpleNamespace()


def gpus() -> dict[int, int]:
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return {}
    if "cuda" not in devices[0].client.platform_version:
        cause = f"JAX runs on a {devices[0].device_kind}"
        raise KernelsUnavailableError(cause, "use a CPU or an NVIDIA GPU")
    return {d.local_hardware_id: int(d.compute_capability.replace(".", "")) for d in devices}


def ffi_version() -> tuple[int, ...]:
    """Returns the major and minor version of this JAX's FFI."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M\w+ (\d+)", header)))


def register(module: Any, op_library: None) -> None:
    """Hands the handlers to XLA, unless they are too new: one such would break all of JAX."""
    if not hasattr(module, "ffi_version"):
        raise KernelsUnavailableError("they were built where there was no JAX", REBUILD)
    ours, theirs = module.ffi_version, ffi_version()
    cause = "they were built for XLA's FFI {}.{}, and JAX has {}.{}".format(*ours, *theirs)
    cure = "upgrade JAX, or install the `build` extra and run `python -m keras_fused build`"
    if ours[0] != theirs[0] or ours[1] > theirs[1]:
        raise KernelsUnavailableError(cause, cure)
    try:
        for platform in ["cpu", "CUDA"] if gpus() else ["cpu"]:
            jax.ffi.register_ffi_target(_TARGET, module.ffi_handler(platform == "CUDA"), platform)
    except jax.errors.JaxRuntimeError:  # this JAX has dropped our version
        raise KernelsUnavailableError(cause, cure) from None
    _loaded.plan, _loaded.kernels = module.plan, module.kernels()


def call(name: str, arguments: dict[str, Any], donated: Collection[str] = ()) -> Any:
    """Runs a kernel. An output that it does not produce is `None`."""
    kernel = _loaded.kernels[name]
    inputs = {o.name: arguments[o.name] for o in kernel.inputs if arguments.get(o.name) is not None}
    attributes = {each: int(arguments.get(each, 0)) for each in kernel.attributes}
    if name in GRADIENT_RULES:
        outputs = _on_shards(name, attributes, inputs)
    else:  # a step of a region, which `custom_gradient` differentiates as a whole
        outputs = _launch(name, attributes, inputs)
    found = _outputs_of(name)(*(outputs.get(each.name) for each in kernel.outputs))
    return found[0] if len(found) == 1 else found


@functools.cache
def _outputs_of(name: str) -> Any:
    return collections.namedtuple(name, [each.name for each in _loaded.kernels[name].outputs])


def _launch(name: str, attributes: dict[str, int], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    kernel = _loaded.kernels[name]
    order = [each.name for each in kernel.inputs]
    given = [operand for operand in order if operand in inputs]
    described = {operand: (x.shape, x.dtype.name) for operand, x in inputs.items()}
    if "seed" in inputs:
        described["seed"] = ((2,), "int64")
    needed = _loaded.plan(name, described, attributes)
    results = [jax.ShapeDtypeStruct(*each) for each in needed.values()]
    updates = [each for each in kernel.outputs if each.updates in inputs]
    aliases = {given.index(each.updates): list(needed).index(each.name) for each in updates}
    found = jax.ffi.ffi_call(
        _TARGET, results, vmap_method="sequential", input_output_aliases=aliases
    )(
        *(inputs[operand] for operand in given),
        kernel=name,
        present=np.int64(sum(1 << order.index(operand) for operand in inputs)),
        **{attribute: np.int64(value) for attribute, value in attributes.items()},
    )
    outputs = dict(zip(needed, found[:-1], strict=False))  # the last is the workspace
    return sharding.varying_alike((inputs, outputs))[1]


def _on_shards(name: str, attributes: dict[str, int], inputs: dict[str, Tensor]) -> Any:
    """Runs a pointwise kernel on each device's own rows."""
    whole = {operand: x for operand, x in inputs.items() if operand == "seed" or not x.ndim}
    rows = {operand: x for operand, x in inputs.items() if operand not in whole}
    axes = sharding.batch_axes(list(rows.values()))

    def run(rows: dict[str, Tensor], whole: dict[str, Tensor]) -> tuple[Any, None]:
        if "seed" in whole and axes:
            whole = whole | {"seed": sharding.shard_seed(whole["seed"], axes)}
        return _differentiable(name, attributes, sharding.varying_alike(rows | whole)), None

    return sharding.per_shard(run, rows, whole)[0] if rows else run(rows, whole)[0]


def _differentiable(name: str, attributes: dict[str, int], inputs: dict[str, Tensor]) -> Any:
    kernel, names, produced = _loaded.kernels[name], list(inputs), list[str]()

    def run(*tensors: Tensor) -> tuple[list[Tensor], None]:
        found = _launch(name, attributes, dict(zip(names, tensors, strict=True)))
        produced[:] = found
        return list(found.values()), None

    def forward(*tensors: Tensor) -> tuple[list[Tensor], None, Any]:
        found = _differentiable(name, attributes, dict(zip(names, tensors, strict=True)))
        produced[:] = found
        return list(found.values()), None, tensors

    def backward(tensors: Any, grads: list[Tensor], wanted: list[int]) -> list[Tensor]:
        values, given = (
            dict(zip(names, tensors, strict=True)),
            dict(zip(produced, grads, strict=True)),
        )
        op = SimpleNamespace(**{o.name: values.get(o.name) for o in kernel.inputs}, **attributes)
        upstream = SimpleNamespace(**{o.name: given.get(o.name) for o in kernel.outputs})
        reached = any(grad is not None for grad in grads)
        found = GRADIENT_RULES[name](op, upstream, {names[i] for i in wanted}) if reached else {}
        return [found.get(names[i]) for i in wanted]

    outputs, _ = with_backward(run, forward, backward, list(inputs.values()))
    return dict(zip(produced, outputs, strict=True))
