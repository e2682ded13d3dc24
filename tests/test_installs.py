"""Installs in fresh environments outside the checkout, each tried by running the demo."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from processes import ROOT

from keras_fused.native import library

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installs")]
WARNING = "cannot use its compiled kernels"


def run(*command, cwd=None, **environment):
    ours = ("KERAS_FUSED_KERNELS", "KERAS_FUSED_CUDA_ARCHITECTURES", "PYTHONPATH")
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


def uv(*arguments, **options):
    return run(sys.executable, "-m", "uv", *arguments, **options)


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin/python"
        uv("venv", "--python", sys.executable, folder)

    def install(self, *requirements, **environment):
        uv("pip", "install", "--python", self.python, *requirements, **environment)

    def command(self, *arguments, **environment):
        return run(self.python, "-m", "keras_fused", *arguments, cwd=self.folder, **environment)

    def check_demo(self, kernels):
        output = self.command("demo", "--epochs", "2")
        assert f"Kernels: {kernels}" in output
        assert output.count(WARNING) == (kernels == "the reference")
        first, second = map(float, re.findall(r"^ +\d +[\d.]+ +([\d.]+)$", output, re.MULTILINE))
        assert second < first / 1.5


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It has the CUDA code that the checkout has, and reuses the checkout's objects."""
    folder = tmp_path_factory.mktemp("dist")
    architectures = library.load().facts["architectures"] or "none"
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    options = ["--wheel", "--no-build-isolation", "--python", sys.executable, "--out-dir", folder]
    uv("build", *options, cwd=ROOT, KERAS_FUSED_CUDA_ARCHITECTURES=architectures, PATH=path)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_tagged_truthfully_and_holds_no_paths(wheel):
    python = f"cp{sysconfig.get_config_var('py_version_nodot')}"
    assert wheel.name.endswith(
        f"-{python}-{python}-{sysconfig.get_platform().replace('-', '_')}.whl"
    )
    paths = [
        os.fsencode(each) for each in (f"{ROOT}/", f"{sys.prefix}/", f"{sys.base_prefix}/include")
    ]
    with zipfile.ZipFile(wheel) as archive:
        assert sum(name.endswith(".so") for name in archive.namelist()) == 3
        for name in archive.namelist():
            assert not [path for path in paths if path in archive.read(name)], name


def test_a_wheel_under_this_tensorflow_another_and_none(wheel, environment):
    environment.install(f"keras-fused[build,jax] @ {wheel.as_uri()}", "tensorflow==2.22.*")
    environment.check_demo("compiled")
    cuda = library.load().facts["cuda"]
    assert (f"nvcc {cuda}" if cuda else "no CUDA") in environment.command("info")

    environment.install("tensorflow==2.21.*")
    environment.check_demo("the reference")
    environment.command("build", KERAS_FUSED_CUDA_ARCHITECTURES="none")
    environment.check_demo("compiled")

    uv("pip", "uninstall", "--python", environment.python, "tensorflow")
    assert re.search("Kernels: +compiled", environment.command("info", KERAS_BACKEND="jax"))


def test_a_source_archive_without_nvcc(environment, tmp_path):
    uv("build", "--sdist", "--out-dir", tmp_path, cwd=ROOT)
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin", f"{os.environ.get('CUDA_HOME')}/bin"]
    hidden = ";".join(folder for folder in folders if Path(folder, "nvcc").exists())
    setting = f"cmake.define.CMAKE_IGNORE_PATH={hidden}"
    environment.install(next(tmp_path.glob("*.tar.gz")), "--config-setting", setting)
    environment.check_demo("compiled")
    assert "no CUDA" in environment.command("info")


def test_a_git_url_without_a_compiler(environment):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    environment.install(f"git+{ROOT.as_uri()}", CXX="/no/compiler")
    environment.check_demo("the reference")
    assert "keras_fused build" in environment.command("info")
