"""Where compiled code lives: the folder that came with the package, and one in the user's cache."""

import hashlib
import json
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import platformdirs

from keras_fused.native.adapter import KernelsUnavailableError, backend

REBUILD = "install the `build` extra and a C++ compiler, and run `python -m keras_fused build`"
REBUILD_FOR_GPU = f"put nvcc on PATH, {REBUILD}"

# The compiled code is in site-packages even when this file is not: after an editable install, or
# when the checkout shadows the installed package.
_BESIDE = Path(__file__).with_name("lib")
SHIPPED = (
    _BESIDE if _BESIDE.is_dir() else Path(sysconfig.get_path("platlib"), "keras_fused/native/lib")
)


class Build(NamedTuple):
    """A folder with one kernel library, and bindings of it for some Pythons and TensorFlows.

    Attributes:
        cuda: The version of nvcc, or an empty text if there is no GPU code.
        architectures: The compute capabilities that have machine code.
        ptx: The one whose PTX the driver can compile for any later GPU.
        compiled_as: The earlier one whose branches the machine code takes, in a build for testing.
    """

    folder: Path
    library: Path
    cuda: str
    architectures: tuple[int, ...]
    ptx: int | None
    compiled_as: int | None

    @classmethod
    def read(cls, folder: Path) -> "Build":
        try:
            facts = json.loads((folder / "build.json").read_text())
            architectures = tuple(int(each) for each in facts["architectures"].split(";") if each)
            virtual = (int(facts[name]) if facts[name] else None for name in ("ptx", "compiled_as"))
            return cls(folder, folder / facts["library"], facts["cuda"], architectures, *virtual)
        except (OSError, ValueError, KeyError):
            raise KernelsUnavailableError(f"there is no build in {folder}", REBUILD) from None

    def has_machine_code(self, capability: int) -> bool:
        """Machine code also runs on the later GPUs of its major version."""
        return any(a // 10 == capability // 10 and a <= capability for a in self.architectures)

    def serves(self, capability: int) -> bool:
        return self.has_machine_code(capability) or (self.ptx or capability + 1) <= capability

    def module(self) -> Path:
        """Returns the pybind11 module for this Python."""
        return self._binding("_kernels.", sysconfig.get_config_var("SOABI"), "Python")

    def op_library(self) -> Path | None:
        """Returns the binding for this TensorFlow, or `None` on another backend."""
        abi = backend().abi()
        return self._binding("libkeras_fused_tensorflow-", abi, "TensorFlow") if abi else None

    def _binding(self, prefix: str, wanted: str, host: str) -> Path:
        found = {p.stem.removeprefix(prefix): p for p in sorted(self.folder.glob(f"{prefix}*.so"))}
        if wanted not in found:
            built = f"{host} {', '.join(found)}" if found else f"no {host}"
            cause = f"they were built for {built}, and this is {host} {wanted}"
            raise KernelsUnavailableError(cause, REBUILD)
        return found[wanted]


def cache_folder() -> Path:
    """Returns where rebuilt kernels and search results are kept."""
    return Path(os.environ.get("KERAS_FUSED_CACHE") or platformdirs.user_cache_dir("keras-fused"))


def source_folder() -> Path:
    """Returns the CMake project: the copy that a wheel ships, or else the checkout."""
    shipped = Path(__file__).with_name("source")
    return shipped if shipped.is_dir() else Path(__file__).parents[2]


def rebuilt_folder() -> Path:
    """Returns where `build` puts the kernels of these sources, for this Python and backend."""
    digest = hashlib.sha256(f"{sysconfig.get_config_var('SOABI')} {backend().abi()}".encode())
    for path in sorted(source_folder().glob("cc/**/*.*")):
        digest.update(path.read_bytes())
    return cache_folder() / "builds" / digest.hexdigest()[:16]


def folders() -> list[Path]:
    """Returns the folders to try, the user's own build first."""
    rebuilt = rebuilt_folder()
    return [rebuilt.resolve(), SHIPPED] if rebuilt.exists() else [SHIPPED]
