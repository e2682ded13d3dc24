import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ["KERAS_FUSED_KERNELS"] = "native"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each shape is used once, so timing cuDNN's algorithms for it would take longer than the tests.
os.environ.setdefault("TF_CUDNN_USE_AUTOTUNE", "0")
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import contextlib
import dataclasses
import importlib
import re
from pathlib import Path

import keras
import pytest

import keras_fused as kf
from keras_fused import runtime
from keras_fused.native import matrix
from keras_fused.planner.cost import convolution, terms, transformers
from keras_fused.runtime.lru import LruCache

BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf
else:
    collect_ignore = [x.name for x in Path(__file__).parent.iterdir() if x.name != "backends"]
if BACKEND == "torch":
    import torch.nn.attention


def pytest_addoption(parser):
    parser.addoption("--split-gpu", action="store_true", help="make two logical GPUs of the first")


def pytest_configure(config):
    """Gives the tests of `tf.distribute` two devices."""
    if BACKEND != "tensorflow":
        return
    (cpu,), gpus = map(tf.config.list_physical_devices, ("CPU", "GPU"))
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if config.getoption("--split-gpu"):
        halves = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * 2
        tf.config.set_logical_device_configuration(gpus[0], halves)


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_FUSED_CACHE", str(tmp_path / "cache"))
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")
    if BACKEND == "tensorflow":
        tf.config.experimental.enable_tensor_float_32_execution(False)
    if BACKEND == "torch":
        allow_tf32(False)
        monkeypatch.setattr(runtime.plan_cache, "plans", LruCache(256))


def allow_tf32(allowed):
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed


@pytest.fixture
def pretend(monkeypatch):
    """Returns a function that changes fields of every target that `fuse` plans for."""
    real = runtime.current_target

    def change(**fields):
        def current_target(*args):
            return dataclasses.replace(real(*args), **fields)

        monkeypatch.setattr(runtime, "current_target", current_target)

    return change


@pytest.fixture
def fused_inference(pretend):
    """`fuse` leaves most inference on a CPU to stock layers, which would then pass for kernels."""
    pretend(onednn=False)


@pytest.fixture
def as_on_a_cpu(pretend):
    """Under XLA on a GPU, some small patterns would rightly be left."""
    pretend(xla=False, onednn=False)


@pytest.fixture
def exact_products(monkeypatch):
    """Turns TF32 off on JAX too, and fuses attention although it then lacks tensor cores."""
    monkeypatch.setattr(transformers, "LONG", 0)
    with contextlib.ExitStack() as stack:
        if BACKEND == "jax":
            stack.enter_context(importlib.import_module("jax").default_matmul_precision("highest"))
        if BACKEND == "torch":  # whose other kernels get a row without keys wrong
            stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
        yield


@pytest.fixture
def float64():
    """Makes everything float64, so that a difference from stock is a fault and not rounding."""
    keras.config.set_dtype_policy("float64")
    keras.config.set_floatx("float64")


@pytest.fixture(params=["native", "reference"])
def mode(request):
    with kf.kernels(request.param):
        yield request.param


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["graph", "xla"])
def jit(request):
    return request.param


@pytest.fixture(params=["sm80", "auto"])
def generation(request, monkeypatch):
    """Turns on the matrix kernels of each generation. Without a GPU, they are emulated."""
    if request.param == "auto" and matrix.architectures() != {90}:
        pytest.skip("needs a Hopper GPU")
    if not kf.native.load().gpus:
        monkeypatch.setattr(matrix, "architectures", lambda: {80})
    if min(matrix.architectures()) < 80:
        # A T4 has the 1x1 kernels in float16 alone.
        in_float16 = re.search(r"(?<!b)float16", request.node.name)
        if not in_float16 or request.node.get_closest_marker("implicit_gemm"):
            pytest.skip("needs sm_80")
    monkeypatch.setenv("KERAS_FUSED_MATRIX", request.param)
    if BACKEND == "tensorflow":
        tf.config.experimental.enable_tensor_float_32_execution(True)
    if BACKEND == "torch":
        allow_tf32(True)


@pytest.fixture(params=["direct", "folded"])
def lowering(request, generation, monkeypatch):
    """Sends every convolution that can be folded down one lowering, whatever its number of rows."""
    monkeypatch.setattr(
        convolution, "ROWS_PER_CHANNEL", 0 if request.param == "folded" else 1 << 40
    )
    return request.param


@pytest.fixture
def free_terms(monkeypatch):
    """Has a convolution read the parts of its input one by one, however small they are."""
    monkeypatch.setattr(terms, "TERM_MOVES", 0)
    monkeypatch.setattr(terms, "TERM_LAUNCHES", 0)


@pytest.fixture
def limits():
    """Returns a function that imposes KiB of shared memory and multiprocessors on any GPU."""

    def impose(kib, multiprocessors):
        if kf.native.load().gpus:
            kib = min(filter(None, (kib, kf.native.load().limits.shared_kib)), default=0)
            kf.native.load().module.impose_limits(kib << 10, multiprocessors)

    yield impose
    impose(*kf.native.load().limits)
