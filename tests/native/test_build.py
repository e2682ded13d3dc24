"""`python -m keras_fused build`."""

import concurrent.futures
import re
import shutil

import pytest
from processes import ROOT, python

from keras_fused.__main__ import main
from keras_fused.native import build, builds, library


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for the compiler with a copy of the installed build."""
    installed = library.load().folder
    monkeypatch.setattr(
        build, "compile_into", lambda to, _: shutil.copytree(installed, to, dirs_exist_ok=True)
    )


def test_several_builds_at_once(compiler):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: build.rebuild(), range(4)))
    assert builds.Build.read(folder).library.name == library.load().build.library.name


def test_an_interrupted_build_leaves_the_earlier_one(compiler, monkeypatch):
    def interrupted(destination, _):
        (destination / "build.json").write_text("{")
        raise KeyboardInterrupt

    folder = build.rebuild()
    monkeypatch.setattr(build, "compile_into", interrupted)
    with pytest.raises(KeyboardInterrupt):
        build.rebuild()
    assert builds.Build.read(folder).library.name == library.load().build.library.name


def test_a_cache_that_cannot_be_written_is_named(compiler):
    builds.cache_folder().write_text("a file in the folder's place")
    with pytest.raises(SystemExit, match=str(builds.cache_folder())):
        main(["build"])


@pytest.mark.parametrize(
    ("wanted", "machine_code", "ptx"),
    [
        ("60", "", ""),
        ("70;75", "75", ""),
        ("86", "86", ""),
        ("80;90", "80;90", "80"),
        ("90;130", "90", "80"),
        ("compute_80", "90", ""),
    ],
)
def test_no_gpu_fails_the_build(wanted, machine_code, ptx, tmp_path):
    assert re.findall(r"\[(.*?)\]", architectures(wanted, tmp_path).stdout) == [machine_code, ptx]


@pytest.mark.parametrize("wanted", ["compute_70", "compute_80;90"])
def test_a_bad_virtual_architecture_is_named(wanted, tmp_path):
    done = architectures(wanted, tmp_path)
    assert done.returncode
    assert re.search(rf"Received:\s+{wanted}", done.stdout)


def architectures(wanted, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho sm_70 sm_75 sm_80 sm_86 sm_90\n")
    nvcc.chmod(0o755)
    script = ["-DCMAKE_POLICY_DEFAULT_CMP0057=NEW", "-P", ROOT / "cmake/architectures.cmake"]
    return python("-m", "cmake", f"-DKF_NVCC={nvcc}", f"-Dwanted={wanted}", *script, check=False)
