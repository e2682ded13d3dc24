"""The build backend: scikit-build-core, told which TensorFlow to bind to.

An isolated build cannot import the TensorFlow that the user has, so it is looked for from outside.
`KERAS_FUSED_TENSORFLOW` names package folders to use instead, separated as in `PATH`.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel

Settings = dict[str, Any] | None

_FIND = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(spec.origin if spec and spec.origin else "", end="")
"""


def _package(name: str, python: str | None, environment: dict[str, str]) -> Path | None:
    command = [python or sys.executable, "-P", "-c", _FIND, name]
    origin = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    return Path(origin).parent if origin else None


def _users_package(name: str) -> Path | None:
    """pip hides the user's packages behind two variables, and uv in an environment of its own."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {key: value for key, value in os.environ.items() if key not in hiding}
    python = None
    if _is_temporary_environment():
        path = [folder for folder in os.get_exec_path() if Path(folder).parent != Path(sys.prefix)]
        python = shutil.which("python3", path=os.pathsep.join(path))
    return _package(name, python, environment)


def _is_temporary_environment() -> bool:
    return Path(sys.prefix).name.startswith((".tmp", "pip-build-env", "build-env"))


def _tensorflows() -> list[Path]:
    if named := os.environ.get("KERAS_FUSED_TENSORFLOW"):
        return [Path(folder).resolve() for folder in named.split(os.pathsep)]
    found = _users_package("tensorflow") or _package("tensorflow", None, dict(os.environ))
    return [found] if found else []


def _missing_tensorflow() -> list[str]:
    """An environment without any backend may be getting Keras's default in this same install."""
    wanted = (os.environ.get("KERAS_BACKEND") or "tensorflow") == "tensorflow"
    if not wanted or _tensorflows() or _users_package("jax") or _users_package("torch"):
        return []
    return ["tensorflow>=2.20"]


def _ffi_headers() -> list[str]:
    """Those of the oldest supported jaxlib serve every later one. PyTorch alone needs none."""
    has_torch = os.environ.get("KERAS_BACKEND") == "torch" or _users_package("torch")
    is_alone = has_torch and not (_tensorflows() or _users_package("jax"))
    return [] if is_alone else ["jaxlib==0.7.2"]


def _with_tensorflows(settings: Settings) -> Settings:
    abi_of = runpy.run_path("keras_fused/native/tensorflow_abi.py")["abi_of"]
    entries = ";".join(f"{abi_of(package)}={package}" for package in _tensorflows())
    return {"cmake.define.KF_TENSORFLOWS": entries} | (settings or {})


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    own = _missing_tensorflow() + _ffi_headers()
    return build.get_requires_for_build_wheel(config_settings) + own


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    own = _missing_tensorflow() + _ffi_headers()
    return build.get_requires_for_build_editable(config_settings) + own


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _with_tensorflows(config_settings)
    return build.build_wheel(wheel_directory, settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _with_tensorflows(config_settings)
    return build.build_editable(wheel_directory, settings, metadata_directory)
