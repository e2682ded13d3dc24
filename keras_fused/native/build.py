"""Builds what this process lacks into the user's cache: the bindings, and maybe the kernels."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from keras_fused import extras
from keras_fused.native import builds, library
from keras_fused.native.adapter import KernelsUnavailableError, backend
from keras_fused.native.builds import Build


def rebuild(everything: bool = False) -> Path:
    """Compiles the shipped sources, and returns the folder that later processes will load.

    Processes that build at once take turns. A finished build is switched to in one step, so an
    interrupted one leaves the earlier build in use.

    Args:
        everything: Compiles the kernels even if a build at hand has them for this machine.

    Raises:
        RuntimeError: If a build tool is missing, or compiling fails.
    """
    library.require_kernel_backend()
    extras.require("build", "cmake", "filelock", "ninja", "pybind11")
    import filelock

    link = builds.rebuilt_folder()
    link.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(link.with_suffix(".lock")):
        for leftover in set(link.parent.glob(f"{link.name}-*")):
            if leftover.resolve() != link.resolve():
                shutil.rmtree(leftover)
        folder = Path(tempfile.mkdtemp(prefix=f"{link.name}-", dir=link.parent))
        compile_into(folder, None if everything else _reusable())
        (folder / "link").symlink_to(folder.name)
        (folder / "link").replace(link)
    return link


def _reusable() -> Build | None:
    """Returns a build whose kernel library has machine code for every GPU that can have any."""
    if os.environ.get("KERAS_FUSED_CUDA_ARCHITECTURES"):
        return None
    wanted = [each for each in backend().gpus().values() if each >= library.OLDEST_CAPABILITY]
    for folder in reversed(builds.folders()):
        with contextlib.suppress(KernelsUnavailableError):
            build = Build.read(folder)
            is_real = build.library.exists() and not build.compiled_as
            if is_real and all(map(build.has_machine_code, wanted)):
                return build
    return None


def compile_into(destination: Path, reused: Build | None) -> None:
    import ninja

    def cmake(*arguments: object) -> None:
        if subprocess.run([sys.executable, "-m", "cmake", *map(str, arguments)]).returncode:
            raise RuntimeError("The build failed. The compiler's messages are above.")

    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR, "ninja"),
        "Python_EXECUTABLE": sys.executable,
        "KF_DESTINATION": destination,
    }
    if (abi := backend().abi()) and (spec := importlib.util.find_spec("tensorflow")):
        settings["KF_TENSORFLOWS"] = f"{abi}={Path(str(spec.origin)).parent}"
    if reused:
        shutil.copy(reused.folder / "build.json", destination)
        settings["KF_PREBUILT"] = shutil.copy(reused.library, destination)
        settings["KF_CUDA_VERSION"] = reused.cuda
    with tempfile.TemporaryDirectory() as folder:
        # The layout is that of pip's build, so that ccache can serve one from the other.
        source, objects = Path(folder), Path(folder, "build", "kernels")
        shutil.copy(builds.source_folder() / "CMakeLists.txt", source)
        for part in ("cc", "cmake"):
            shutil.copytree(builds.source_folder() / part, source / part)
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        cmake("-S", source, "-B", objects, "-GNinja", *definitions)
        cmake("--build", objects, "--parallel", os.cpu_count())
        cmake("--install", objects, "--strip")
    if not any(destination.glob("_kernels.*")):
        raise RuntimeError("Building needs Linux, a C++ compiler and Python's headers.")
