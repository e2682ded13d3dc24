"""The three modes, and builds that do not suit the process."""

import dataclasses
import functools
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import graph_ops, kernels_in, normal
from processes import python

import keras_fused as kf
from keras_fused.native import backend, binding, builds, info, library, matrix, mode
from keras_fused.native.tensorflow_abi import abi_of


@pytest.fixture
def build(monkeypatch, tmp_path):
    """A copy of the build, which the next op will try to load."""
    folder = shutil.copytree(library.load().folder, tmp_path / "lib")
    monkeypatch.setattr(builds, "SHIPPED", folder)
    monkeypatch.setattr(library, "attempt", functools.cache(library.attempt.__wrapped__))
    mode._warn_once.cache_clear()
    return folder


def change_facts(build, **changes):
    path = build / "build.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_falls_back(cause):
    with (
        kf.kernels("auto"),
        pytest.warns(RuntimeWarning, match=f"{cause}.*keras_fused build") as caught,
    ):
        outputs = [kf.ops.clip([-1.0, 2.0], 0) for _ in range(2)]
    assert len(caught) == 1
    assert outputs[1].numpy().tolist() == [0, 2]
    with pytest.raises(kf.KernelsUnavailableError, match=cause):
        kf.ops.clip([1.0], 0)
    report = dict(info.report())
    assert cause in report["Cause"]
    assert "keras_fused build" in report["Cure"]


@pytest.mark.parametrize(
    ("prefix", "other", "cause"),
    [("libkeras_fused_tensorflow-", "2.9", "TensorFlow 2.9"), ("_kernels.", "cp27", "Python cp27")],
)
def test_another_abi(prefix, other, cause, build, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")
    for each in list(build.glob(f"{prefix}*")):
        each.replace(build / f"{prefix}{other}.so")
    assert_falls_back(f"built for {cause}")


def without_binding(build):
    for each in build.glob("libkeras_fused_tensorflow-*"):
        each.unlink()
    return builds.Build.read(build)


def test_a_compiler_that_fails_is_tried_once(build, monkeypatch, tmp_path):
    without_binding(build)
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\necho . >>"$0.calls"\necho no >&2\nexit 1')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert_falls_back("Compiling a binding failed")
    with pytest.raises(kf.KernelsUnavailableError) as caught:
        binding.op_library(builds.Build.read(build))
    assert Path(re.search(r"as (\S+) says", caught.value.cause)[1]).read_text() == "no\n"
    assert (tmp_path / "c++.calls").read_text() == ".\n"


@pytest.mark.release
def test_a_missing_binding_is_compiled_on_first_use(build):
    without_binding(build)
    script = """
import sys, pathlib, keras_fused as kf
kf.native.builds.SHIPPED = pathlib.Path(sys.argv[1])
print(kf.native.backend().compiled(lambda x: kf.ops.clip(x, 0, 1))([2.0]).numpy())
"""
    first, second = (python("-c", script, build).stdout for _ in range(2))
    assert ["compiling its binding" in each for each in (first, second)] == [True, False]
    assert [each.strip().endswith("[1.]") for each in (first, second)] == [True, True]


@pytest.mark.parametrize(
    ("record", "tag", "abi"),
    [
        ("tensorflow-2.20.0", "manylinux_2_27", "2.20"),
        ("tensorflow_cpu-2.22.7", "manylinux_2_27", "2.22"),
        ("tensorflow-2.22.1", "linux", "build-"),
        ("tensorflow-2.23.0rc0", "manylinux_2_27", "build-"),
        ("tf_nightly-2.23.0.dev1", "manylinux_2_27", "build-"),
    ],
)
def test_only_official_patch_releases_share_a_binding(record, tag, abi, tmp_path):
    for path in (f"{record}.dist-info/WHEEL", "tensorflow/libtensorflow_framework.so.2"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(f"Tag: cp313-cp313-{tag}_x86_64")
    assert abi_of(tmp_path / "tensorflow").startswith(abi)


def test_a_bad_build_in_the_cache_does_not_hide_a_good_one(build, monkeypatch):
    monkeypatch.setattr(backend(), "register", lambda *_: None)  # the installed build has done so
    monkeypatch.setattr(library, "probe", lambda *_: library.Gpu("GPU", 90, 90, 228))
    cached = shutil.copytree(build, builds.rebuilt_folder())
    for module in cached.glob("_kernels*"):
        module.write_text("not a library")
    assert library.load().folder == build


@pytest.mark.release
def test_xla_refuses_a_handler(build):
    """A copy of the op library has handlers of the same names, at other addresses."""
    script = """
import sys, pathlib, keras_fused as kf
loaded = kf.native.load()
copy = pathlib.Path(sys.argv[1], loaded.build.op_library().name)
try:
    kf.native.backend().register(loaded.module, copy)
except ImportError as error:
    print(error)
print(kf.ops.clip([2.0], 0, 1).numpy())
"""
    refusal, result = python("-c", script, build).stdout.strip().rsplit("\n", 1)
    assert re.search("XLA refused a handler: .*KerasFused", refusal)
    assert result == "[1.]"


def test_no_build(build):
    shutil.rmtree(build)
    assert_falls_back("no build")


def test_a_damaged_build(build):
    for module in build.glob("_kernels*"):
        module.write_text("not a library")
    assert_falls_back("do not load")


def test_a_gpu_and_a_build_without_cuda(build, monkeypatch):
    monkeypatch.setattr(backend(), "gpus", lambda: {0: 80})
    change_facts(build, cuda="")
    assert_falls_back("without CUDA")


def test_a_gpu_that_the_build_cannot_serve(build, monkeypatch):
    if not builds.Build.read(build).serves(90):
        pytest.skip("needs a CUDA build")
    monkeypatch.setattr(backend(), "gpus", lambda: {99: 90})
    assert_falls_back("GPU 99 does not run")


def test_a_gpu_that_the_build_has_no_code_for(build, monkeypatch):
    monkeypatch.setattr(backend(), "gpus", lambda: {0: 120})
    change_facts(build, cuda="12.9", architectures="90", ptx="")
    assert_falls_back("no code for GPU 0, an sm_120")


@pytest.mark.parametrize("details", [{}, {"device_name": "Radeon", "compute_capability": "gfx90a"}])
def test_a_gpu_that_is_not_nvidias(details, build, monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda *_: [gpu])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    with kf.kernels("auto"), pytest.warns(RuntimeWarning, match="without CUDA.*NVIDIA") as caught:
        outputs = [kf.ops.clip([-1.0, 2.0], 0) for _ in range(2)]
    assert len(caught) == 1
    assert outputs[1].numpy().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("error", "cause", "cure"),
    [
        ("AttributeError('no attribute _tf_api_names')", "with NumPy", '"numpy<2.6"'),
        ("ImportError('libfoo.so is missing')", "libfoo.so is missing", "pip check"),
    ],
)
def test_info_explains_a_backend_that_does_not_import(error, cause, cure, tmp_path):
    (tmp_path / "tensorflow.py").write_text(f"raise {error}")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = python("-m", "keras_fused", "info", check=False, PYTHONPATH=path)
    assert done.returncode == 1
    assert re.fullmatch(f"Cause: .*{cause}.*\nCure: .*{cure}.*\n", done.stdout)


def test_a_gpu_that_is_too_old(build, monkeypatch):
    monkeypatch.setattr(backend(), "gpus", lambda: {0: 70})
    report = dict(info.report())
    assert report["Kernels"] == "the reference"
    assert "sm_70" in report["Cause"]


def test_two_different_gpus_each_have_their_kernels(monkeypatch):
    gpus = [library.Gpu("T4", 75, 75, 64), library.Gpu("Next", 130, 80, 100)]
    code = library.load().build._replace(
        cuda="12.9", architectures=(75, 80), ptx=80, compiled_as=None
    )
    loaded = dataclasses.replace(library.load(), build=code, gpus=gpus)
    monkeypatch.setattr(library, "attempt", lambda: loaded)
    monkeypatch.delenv("KERAS_FUSED_MATRIX", raising=False)
    lines = [text for label, text in info.report() if label == "GPU"]
    assert lines == ["T4, sm_75, runs machine code", "Next, sm_130, runs PTX for sm_80"]
    assert matrix.generations() == {75, 80}


def test_the_mode_is_read_when_tracing(monkeypatch):
    def traced():
        return kernels_in(graph_ops(tf.function(lambda x: kf.ops.swiglu(x)), normal((2, 2))))

    assert traced() == {"SwiGLU"}
    monkeypatch.setenv("KERAS_FUSED_KERNELS", "reference")
    assert traced() == set()
    with kf.kernels("auto"):
        assert traced() == {"SwiGLU"}


def test_bad_settings(monkeypatch):
    with pytest.raises(ValueError, match="'fast'"), kf.kernels("fast"):
        pass
    monkeypatch.setenv("KERAS_FUSED_MATRIX", "sm70")
    with pytest.raises(ValueError, match=r"KERAS_FUSED_MATRIX.*'sm70'"):
        kf.FusedConvBNReLUBlock(8, 1)(normal((1, 2, 2, 8)))
    monkeypatch.setenv("KERAS_FUSED_KERNELS", "gpu")
    with pytest.raises(ValueError, match=r"KERAS_FUSED_KERNELS.*'gpu'"):
        kf.ops.clip([1.0])


def test_info_names_the_cure_for_layout_copies(monkeypatch):
    loaded = dataclasses.replace(library.load(), gpus=[library.Gpu("A100", 80, 80, 164)])
    monkeypatch.setattr(library, "attempt", lambda: loaded)
    monkeypatch.setenv("XLA_FLAGS", "")
    assert "--xla_gpu_force_conv_nhwc" in str(info.report())
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_force_conv_nhwc")
    assert "--xla_gpu_force_conv_nhwc" not in str(info.report())
