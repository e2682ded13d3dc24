"""Loads the first build that suits this process, and checks it before the backend sees it."""

import dataclasses
import functools
import importlib.util
import threading
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_fused.native import binding, builds, settings
from keras_fused.native.adapter import BACKENDS, KernelsUnavailableError, backend
from keras_fused.native.builds import REBUILD, REBUILD_FOR_GPU, Build

OLDEST_CAPABILITY = 75


class Gpu(NamedTuple):
    """A GPU that ran a kernel. `architecture` is what the code that runs on it was compiled for."""

    name: str
    capability: int
    architecture: int
    shared_kib: int


@dataclasses.dataclass(frozen=True)
class Library:
    """A build that is loaded, the GPUs that it runs on, and the limits imposed on them."""

    build: Build
    module: Any
    gpus: list[Gpu]
    limits: settings.Limits

    @property
    def folder(self) -> Path:
        return self.build.folder


def require_kernel_backend() -> None:
    """Raises `KernelsUnavailableError` on a backend that has only the reference."""
    if (name := keras.backend.backend()) not in BACKENDS:
        cause = f"the {name} backend gets no speed-up"
        raise KernelsUnavailableError(cause, f"set KERAS_BACKEND to one of {BACKENDS}")


def _check_gpus(build: Build, capabilities: dict[int, int]) -> None:
    for index, capability in capabilities.items():
        if capability < OLDEST_CAPABILITY:
            raise KernelsUnavailableError(
                f"GPU {index} is an sm_{capability}, and they need sm_{OLDEST_CAPABILITY} or later",
                "use a T4 or a newer GPU, or hide this one with CUDA_VISIBLE_DEVICES",
            )
        if not build.cuda:
            raise KernelsUnavailableError("they were built without CUDA", REBUILD_FOR_GPU)
        if not build.serves(capability):
            cause = f"they have no code for GPU {index}, an sm_{capability}"
            raise KernelsUnavailableError(cause, REBUILD_FOR_GPU)


def probe(build: Build, module: Any, index: int, limits: settings.Limits) -> Gpu:
    """Runs a kernel on a GPU, and returns what that found."""
    try:
        gpu = module.probe_gpu(index)
    except RuntimeError as error:
        cause = f"GPU {index} does not run code from nvcc {build.cuda} ({error})"
        raise KernelsUnavailableError(cause, f"update the driver, or {REBUILD_FOR_GPU}") from None
    own = gpu.shared_bytes >> 10
    return Gpu(gpu.name, gpu.capability, gpu.code_architecture, min(own, limits.shared_kib or own))


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("_kernels", path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _open(folder: Path, limits: settings.Limits) -> Library:
    build, capabilities = Build.read(folder), backend().gpus()
    _check_gpus(build, capabilities)
    module_path, op_library = build.module(), binding.op_library(build)
    try:
        module = _import(module_path)
        gpus = [probe(build, module, index, limits) for index in capabilities]
        backend().register(module, op_library)
    except ImportError as error:
        raise KernelsUnavailableError(f"they do not load ({error})", REBUILD) from None
    if gpus:
        module.impose_limits(limits.shared_kib << 10, limits.multiprocessors)
    return Library(build, module, gpus, limits)


@functools.cache
def attempt() -> Library | KernelsUnavailableError:
    """Returns the first build that loads, or else why the first does not. It tries once."""
    require_kernel_backend()
    limits, errors = settings.limits(), []
    for folder in builds.folders():
        try:
            return _open(folder, limits)
        except KernelsUnavailableError as error:
            errors.append(error)
    return errors[0]


_LOCK = threading.Lock()


def load() -> Library:
    """Loads the kernels on the first call.

    Raises:
        KernelsUnavailableError: If no build suits this process.
    """
    with _LOCK:
        outcome = attempt()
    if isinstance(outcome, KernelsUnavailableError):
        raise KernelsUnavailableError(outcome.cause, outcome.cure)
    return outcome
