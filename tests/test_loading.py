"""The three modes, and builds that do not suit the process."""

import dataclasses
import functools
import json
import shutil
import types

import pytest
import tensorflow as tf
from helpers import graph_ops, kernels_in, normal

import keras_fused as kf
from keras_fused.native import backend, info, library, mode


@pytest.fixture
def build(monkeypatch, tmp_path):
    """A copy of the build, which the next op will try to load."""
    folder = shutil.copytree(library.load().folder, tmp_path / "lib")
    monkeypatch.setattr(library, "SHIPPED", folder)
    monkeypatch.setattr(library, "_outcome", functools.cache(library._outcome.__wrapped__))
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
    "change", [{"tensorflow": "2.9.0"}, {"cxx11_abi": 7}, {"python": "cpython-27"}]
)
def test_another_abi(change, build):
    change_facts(build, **change)
    assert_falls_back(f"built for {next(iter(change))} {next(iter(change.values()))}")


def test_no_build(build):
    shutil.rmtree(build)
    assert_falls_back("no build")


def test_a_damaged_build(build):
    next(build.glob("_kernels*")).write_text("not a library")
    assert_falls_back("do not load")


def test_a_gpu_and_a_build_without_cuda(build, monkeypatch):
    monkeypatch.setattr(backend(), "gpu_indices", lambda: [0])
    change_facts(build, cuda="")
    assert_falls_back("without CUDA")


def test_a_gpu_that_the_build_cannot_serve(build, monkeypatch):
    if not json.loads((build / "build.json").read_text())["cuda"]:
        pytest.skip("needs a CUDA build")
    monkeypatch.setattr(backend(), "gpu_indices", lambda: [99])
    assert_falls_back("GPU 99 does not run")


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
    gpu = types.SimpleNamespace(name="A100", capability=80, code_architecture=80)
    loaded = dataclasses.replace(library.load(), gpus=[gpu])
    monkeypatch.setattr(library, "_outcome", lambda: loaded)
    monkeypatch.setenv("XLA_FLAGS", "")
    assert "--xla_gpu_force_conv_nhwc" in str(info.report())
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_force_conv_nhwc")
    assert "--xla_gpu_force_conv_nhwc" not in str(info.report())
