"""Finds the build that suits this process, and checks it before the backend sees any of it."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import sysconfig
import threading
from pathlib import Path
from typing import Any

import keras
import platformdirs

from keras_fused.native.backend import KERNEL_BACKENDS, KernelsUnavailableError, backend

# The compiled code is in site-packages even when this file is not: after an editable install, or
# when the checkout shadows the installed package.
_BESIDE = Path(__file__).with_name("lib")
SHIPPED = (
    _BESIDE if _BESIDE.is_dir() else Path(sysconfig.get_path("platlib"), "keras_fused/native/lib")
)
REBUILD = "install the `build` extra and a C++ compiler, and run `python -m keras_fused build`"
REBUILD_FOR_GPU = f"put nvcc on PATH, {REBUILD}"


@dataclasses.dataclass(frozen=True)
class Library:
    """A build that is loaded, and the GPUs that it was seen to run on."""

    folder: Path
    facts: dict[str, Any]
    module: Any
    gpus: list[Any]


def cache_folder() -> Path:
    """Returns where rebuilt kernels and search results are kept."""
    return Path(os.environ.get("KERAS_FUSED_CACHE") or platformdirs.user_cache_dir("keras-fused"))


def source_folder() -> Path:
    """Returns the CMake project: the copy that a wheel ships, or else the checkout."""
    shipped = Path(__file__).with_name("source")
    return shipped if shipped.is_dir() else Path(__file__).parents[2]


def abi() -> dict[str, Any]:
    """Returns the facts that a build must share with this process."""
    return {**backend().abi(), "python": sysconfig.get_config_var("SOABI")}


def rebuilt_folder() -> Path:
    """Returns where `build` puts the kernels of these sources for this ABI."""
    digest = hashlib.sha256(json.dumps(abi()).encode())
    for path in sorted(source_folder().glob("cc/**/*.*")):
        digest.update(path.read_bytes())
    return cache_folder() / "builds" / digest.hexdigest()[:16]


def _check_facts(folder: Path) -> dict[str, Any]:
    try:
        facts = json.loads((folder / "build.json").read_text())
    except (OSError, ValueError):
        raise KernelsUnavailableError(f"there is no build in {folder}", REBUILD) from None
    for name, value in abi().items():
        if facts.get(name) != value:
            cause = f"they were built for {name} {facts.get(name)}, and this is {name} {value}"
            raise KernelsUnavailableError(cause, REBUILD)
    return facts


def _probe(module: Any, facts: dict[str, Any], index: int) -> Any:
    if not facts["cuda"]:
        raise KernelsUnavailableError("they were built without CUDA", REBUILD_FOR_GPU)
    try:
        return module.probe_gpu(index)
    except RuntimeError as error:
        cause = (
            f"GPU {index} does not run code from nvcc {facts['cuda']} for architectures "
            f"{facts['architectures']} ({error})"
        )
        raise KernelsUnavailableError(cause, f"update the driver, or {REBUILD_FOR_GPU}") from None


def require_kernel_backend() -> None:
    """Raises `KernelsUnavailableError` on a backend that has only the reference."""
    if (name := keras.backend.backend()) not in KERNEL_BACKENDS:
        cause = f"the {name} backend gets no speed-up"
        raise KernelsUnavailableError(cause, f"set KERAS_BACKEND to {' or '.join(KERNEL_BACKENDS)}")


def _open() -> Library:
    require_kernel_backend()
    rebuilt = rebuilt_folder()
    folder = rebuilt.resolve() if rebuilt.exists() else SHIPPED
    facts = _check_facts(folder)
    try:
        path = folder / f"_kernels.{facts['python']}.so"
        spec = importlib.util.spec_from_file_location("_kernels", path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        gpus = [_probe(module, facts, index) for index in backend().gpu_indices()]
        backend().register(folder, module)
    except ImportError as error:
        raise KernelsUnavailableError(f"they do not load ({error})", REBUILD) from None
    return Library(folder, facts, module, gpus)


@functools.cache
def _outcome() -> Library | KernelsUnavailableError:
    try:
        return _open()
    except KernelsUnavailableError as error:
        return error


_LOCK = threading.Lock()


def has_gpu() -> bool:
    """Returns whether the kernels run on a GPU, and a schedule should be chosen for one."""
    return bool(load().gpus)


def against_xla() -> bool:
    """Returns whether what is being traced will run on a GPU, compiled by XLA."""
    return has_gpu() and backend().compiling()


def load() -> Library:
    """Loads the kernels on the first call.

    Raises:
        KernelsUnavailableError: If no build suits this process.
    """
    with _LOCK:
        outcome = _outcome()
    if isinstance(outcome, KernelsUnavailableError):
        raise KernelsUnavailableError(outcome.cause, outcome.cure)
    return outcome
