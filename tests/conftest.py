import os

os.environ["KERAS_FUSED_KERNELS"] = "native"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each shape is used once, so timing cuDNN's algorithms for it would take longer than the tests.
os.environ.setdefault("TF_CUDNN_USE_AUTOTUNE", "0")
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import keras
import pytest
import tensorflow as tf

import keras_fused as kf
from keras_fused.native import matrix
from keras_fused.ops.chain import folded


def pytest_addoption(parser):
    parser.addoption("--split-gpu", action="store_true", help="make two logical GPUs of the first")


def pytest_configure(config):
    """Gives the tests of `tf.distribute` two devices."""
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
    tf.config.experimental.enable_tensor_float_32_execution(False)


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
    """Turns on the matrix kernels of each generation. Without a GPU, their CPU twins stand in."""
    if request.param == "auto" and matrix.architecture() != 90:
        pytest.skip("needs a Hopper GPU")
    if not kf.native.load().gpus:
        monkeypatch.setattr(matrix, "architecture", lambda: 80)
    if matrix.architecture() < 80:
        pytest.skip("needs sm_80")
    monkeypatch.setenv("KERAS_FUSED_MATRIX", request.param)
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.fixture(params=["direct", "folded"])
def route(request, generation, monkeypatch):
    """Sends every convolution that can be folded down one route, whatever its number of rows."""
    monkeypatch.setattr(folded, "ROWS_PER_CHANNEL", 0 if request.param == "folded" else 1 << 40)
    return request.param
