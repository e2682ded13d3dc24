"""Rebuilds the kernels against the installed TensorFlow and JAX, into the user's cache."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

from keras_fused.native import library


def rebuild() -> Path:
    """Compiles the shipped sources, and returns the folder that later processes will load.

    Processes that build at once take turns. A finished build is switched to in one step, so an
    interrupted one leaves the earlier build in use.

    Raises:
        RuntimeError: If a build tool is missing, or compiling fails.
    """
    library.require_kernel_backend()
    tools = ("cmake", "ninja", "pybind11", "tensorflow")
    missing = [name for name in tools if not importlib.util.find_spec(name)]
    if missing:
        raise RuntimeError(f"Building needs {', '.join(missing)}. Install the `build` extra.")
    link = library.rebuilt_folder()
    link.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(link.with_suffix(".lock")):
        for leftover in set(link.parent.glob(f"{link.name}-*")):
            if leftover.resolve() != link.resolve():
                shutil.rmtree(leftover)
        folder = Path(tempfile.mkdtemp(prefix=f"{link.name}-", dir=link.parent))
        _compile(folder)
        (folder / "link").symlink_to(folder.name)
        (folder / "link").replace(link)
    return link


def _compile(destination: Path) -> None:
    import ninja

    def cmake(*arguments: object) -> None:
        if subprocess.run([sys.executable, "-m", "cmake", *map(str, arguments)]).returncode:
            raise RuntimeError("The build failed. The compiler's messages are above.")

    with tempfile.TemporaryDirectory() as folder:
        # The layout is that of pip's build, so that ccache can serve one from the other.
        source, objects = Path(folder), Path(folder, "build", "kernels")
        shutil.copy(library.source_folder() / "CMakeLists.txt", source)
        for part in ("cc", "cmake"):
            shutil.copytree(library.source_folder() / part, source / part)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": Path(ninja.BIN_DIR, "ninja"),
            "Python_EXECUTABLE": sys.executable,
            "KF_DESTINATION": destination,
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        cmake("-S", source, "-B", objects, "-GNinja", *definitions)
        cmake("--build", objects, "--parallel", os.cpu_count())
        cmake("--install", objects, "--strip")
    if not (destination / "build.json").exists():
        raise RuntimeError("Building needs Linux, a C++ compiler and Python's headers.")
