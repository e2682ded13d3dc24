"""Compiles the op library for a TensorFlow that a build has none for, on first use.

An install cannot always know its TensorFlow: pip builds this package before it installs the others
of the same command, and any of them may be upgraded later. This needs only a C++ compiler, and so
states what `cmake/bindings.cmake` does as one command.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from keras_fused.native import builds
from keras_fused.native.adapter import KernelsUnavailableError, backend
from keras_fused.native.builds import Build

_SOURCES = ("tensorflow/ops.cc", "tensorflow/xla_lowering.cc", "xla/handlers.cc")
_HEADERS = ("include", "include/external/highwayhash", "include/external/farmhash_archive/src")
_FLAGS = "-shared -fPIC -O1 -std=c++17 -fvisibility=hidden -s -DNDEBUG -DEIGEN_MAX_ALIGN_BYTES=64"


def op_library(build: Build) -> Path | None:
    """Returns the build's own binding for this TensorFlow, or else one in the user's cache."""
    try:
        return build.op_library()
    except KernelsUnavailableError as error:
        cause, cure = error.cause, error.cure
    key = f"{builds.rebuilt_folder().name} {build.library.resolve()}".encode()
    path = builds.cache_folder() / "bindings" / f"{hashlib.sha256(key).hexdigest()[:16]}.so"
    # A compiler that failed once would only make every later process wait.
    log, compiler = path.with_suffix(".log"), shutil.which(os.environ.get("CXX") or "c++")
    try:
        if compiler and not (path.exists() or log.exists()):
            _compile(compiler, build, path, log)
    except OSError as error:
        raise KernelsUnavailableError(
            f"{cause}. Compiling a binding failed: {error}", cure
        ) from None
    if not path.exists():
        failure = f". Compiling a binding failed, as {log} says" if log.exists() else ""
        raise KernelsUnavailableError(cause + failure, cure)
    return path


def _compile(compiler: str, build: Build, path: Path, log: Path) -> None:
    spec, sources = importlib.util.find_spec("tensorflow"), builds.source_folder() / "cc"
    assert spec
    package = Path(str(spec.origin)).parent
    path.parent.mkdir(parents=True, exist_ok=True)
    print(
        f"keras-fused is compiling its binding for TensorFlow {backend().abi()}. "
        "That takes a minute or two, and happens once.",
        file=sys.stderr,
    )
    command = [compiler, *_FLAGS.split(), "-D_GLIBCXX_USE_CXX11_ABI=1", f"-I{sources}"]
    command += [f"-isystem{package / folder}" for folder in _HEADERS]
    command += [str(sources / source) for source in _SOURCES]
    command += [str(build.library), f"-Wl,-rpath,{build.folder}", "-Wl,--exclude-libs,ALL"]
    command += [str(package / f"libtensorflow_{part}.so.2") for part in ("framework", "cc")]
    # Other processes may be doing the same, so the file appears in one step.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        result = Path(folder, path.name)
        done = subprocess.run([*command, "-o", result], capture_output=True, check=False)
        if done.returncode:
            log.write_bytes(done.stderr)
        else:
            result.replace(path)
