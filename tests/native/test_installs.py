"""Installs what scripts/wheel has built in fresh environments, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from processes import ROOT

pytestmark = pytest.mark.release
WARNING = "cannot use its compiled kernels"
NUMPY = "numpy<2.6"  # as in the `tensorflow` extra
COLAB = ("3.13", NUMPY, "tensorflow==2.20.0", "keras==3.13.2", "jax==0.7.2")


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
    def __init__(self, folder, version, *requirements):
        self.folder, self.python = folder, folder / "bin/python"
        uv("venv", "--python", ROOT / f"build/release/python{version}/bin/python", folder)
        self.install("pip", "pytest-xdist", *requirements)

    def install(self, *requirements, **environment):
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        uv("pip", "install", "--python", self.python, *requirements, PATH=path, **environment)

    def packages(self):
        return set(uv("pip", "freeze", "--quiet", "--python", self.python).splitlines())

    def test(self, backend, *names):
        files = [ROOT / f"tests/backends/test_{name}.py" for name in names]
        options = ("-q", "-p", "no:cacheprovider")
        said = run(self.python, "-P", "-m", "pytest", *options, *files, KERAS_BACKEND=backend)
        assert " passed" in said

    def command(self, *arguments, **environment):
        return run(self.python, "-m", "keras_fused", *arguments, cwd=self.folder, **environment)

    def check_demo(self, kernels, **environment):
        output = self.command("demo", "--epochs", "2", **environment)
        assert f"Kernels: {kernels}" in output
        assert output.count(WARNING) == (kernels == "the reference")
        first, second = map(float, re.findall(r"^ +\d +[\d.]+ +([\d.]+)$", output, re.MULTILINE))
        assert second < first / 1.5


@pytest.fixture
def create(tmp_path):
    yield lambda *arguments: Environment(tmp_path / "environment", *arguments)
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture
def clone():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    return ROOT


@pytest.fixture
def wheel():
    (found,) = ROOT.glob("dist/*.whl")
    return found


def test_the_wheel_is_for_every_python_and_holds_no_paths(wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if bytes(ROOT) in archive.read(name)]


@pytest.mark.parametrize(
    "versions",
    [
        COLAB,
        ("3.12", NUMPY, "tensorflow==2.21.*", "keras==3.14.*", "jax==0.8.*"),
        ("3.11", "tensorflow==2.22.0", "keras==3.15.*", "jax==0.9.*"),
    ],
    ids=["Colab", "2.21", "2.22.0"],
)
def test_the_wheel_serves_what_is_installed(versions, wheel, create):
    environment = create(*versions)
    before = environment.packages()
    run(environment.python, "-m", "pip", "install", wheel, CXX="/no/compiler")
    assert before < environment.packages()
    for backend in ("tensorflow", "jax"):
        said = environment.command("info", KERAS_BACKEND=backend)
        assert re.search(r"Kernels: +compiled.*\n.*nvcc 12.9 for sm_75 sm_80 sm_90", said)
        environment.test(backend, "fit", *["benchmark"] * (versions is COLAB))


@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_the_newest_of_everything(version, wheel, create):
    environment = create(version, f"keras-fused[demo,jax,tensorflow] @ {wheel.as_uri()}")
    environment.check_demo("compiled")
    for backend in ("tensorflow", "jax"):
        assert "All passed" in environment.command("check", KERAS_BACKEND=backend)
        environment.test(backend, "fit", "kinks")


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_the_demo_in_a_fresh_clone(version, clone, tmp_path):
    run("git", "clone", clone, tmp_path / "clone")
    python = ROOT / f"build/release/python{version}/bin/python"
    said = run(tmp_path / "clone/scripts/demo", "--epochs", "2", PYTHON=str(python))
    assert re.search("Kernels: compiled.*x the speed", said, re.DOTALL)
    shutil.rmtree(tmp_path / "clone")


def test_a_git_url_in_one_command_with_an_earlier_tensorflow(clone, create):
    environment = create("3.11")
    requirements = ("tensorflow==2.20.0", f"git+{clone.as_uri()}")
    run(
        environment.python,
        "-m",
        "pip",
        "install",
        *requirements,
        KERAS_FUSED_CUDA_ARCHITECTURES="none",
    )
    assert re.search("Kernels: +compiled", environment.command("info"))


def test_a_notebook_installs_the_wheel_on_colab(wheel, create):
    environment = create(*COLAB)
    colab = environment.folder / "google/colab"
    colab.mkdir(parents=True)
    (colab / "files.py").write_text(f"def upload(): return {{{str(wheel)!r}: b''}}")
    cells = {
        "".join(next(c for c in json.loads(path.read_text())["cells"] if "outputs" in c)["source"])
        for path in ROOT.glob("notebooks/*.ipynb")
    }
    (cell,) = cells
    run(environment.python, "-c", f"{cell}\nimport keras_fused", cwd=environment.folder)
    environment.check_demo("compiled")


def test_kerashub(wheel, create):
    hub = "keras-hub==0.32.*", "huggingface-hub", "safetensors", "tokenizers==0.23.*", "matplotlib"
    environment = create("3.12", "keras==3.15.*", *hub, NUMPY, "tensorflow", "jax", "scipy", wheel)
    for backend in ("tensorflow", "jax"):
        environment.test(backend, "hub")
    cells = json.loads((ROOT / "notebooks/language_model.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    run(
        environment.python,
        "-c",
        "\n".join([*code, "assert after < before"]),
        cwd=environment.folder,
    )


def test_jax_alone_and_the_extra_that_is_missing(wheel, create):
    environment = create("3.12", f"keras-fused[jax] @ {wheel.as_uri()}")
    heavy = ("tensorflow", "scikit-learn", "matplotlib")
    assert not [each for each in environment.packages() if each.startswith(heavy)]
    assert re.search("Kernels: +compiled", environment.command("info", KERAS_BACKEND="jax"))
    with pytest.raises(AssertionError, match=r"keras-fused\[tensorflow\]"):
        environment.command("info", KERAS_BACKEND="tensorflow")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pytorch_alone(source, wheel, clone, create):
    environment = create("3.11")
    address = wheel.as_uri() if source == "wheel" else f"git+{clone.as_uri()}"
    pip = environment.python, "-m", "pip", "install"
    run(*pip, "torch==2.13.0")
    said = run(*pip, "-v", f"keras-fused[torch] @ {address}", KERAS_FUSED_CUDA_ARCHITECTURES="none")
    assert not re.search("Collecting (jax|tensorflow)", said)
    assert "All passed" in environment.command("check", KERAS_BACKEND="torch")
    environment.test("torch", "fit")


def test_a_later_tensorflow_needs_only_its_binding(wheel, create):
    environment = create("3.11", f"keras-fused[build,demo,tensorflow] @ {wheel.as_uri()}")
    for binding in environment.folder.rglob("libkeras_fused_tensorflow-2.2[2-9].so"):
        binding.unlink()
    environment.check_demo("the reference", CXX="/no/compiler")
    said = environment.command("build")
    assert "cc/tensorflow/ops.cc" in said
    assert "cc/kernels" not in said
    environment.check_demo("compiled")
    assert "nvcc 12.9" in environment.command("info")


def test_the_source_archive_without_nvcc(create):
    environment = create("3.11", "tensorflow==2.21.*", "matplotlib", "scikit-learn")
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin", f"{os.environ.get('CUDA_HOME')}/bin"]
    hidden = ";".join(folder for folder in folders if Path(folder, "nvcc").exists())
    setting = f"--config-settings=cmake.define.CMAKE_IGNORE_PATH={hidden}"
    run(environment.python, "-m", "pip", "install", next(ROOT.glob("dist/*.tar.gz")), setting)
    environment.check_demo("compiled")
    assert "TensorFlow 2.21, no CUDA" in environment.command("info")


def test_a_git_url_without_a_compiler(clone, create):
    environment = create("3.11")
    environment.install(f"keras-fused[demo,tensorflow] @ git+{clone.as_uri()}", CXX="/no/compiler")
    environment.check_demo("the reference")
    assert "keras_fused build" in environment.command("info")
