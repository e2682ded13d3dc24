"""What goes wrong only after many steps, on huge tensors, or when memory runs out."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf
from helpers import f64, needs_gpu
from kernel_calls import (
    dense_calls,
    dtype_of,
    matrix_calls,
    operand,
    plain_calls,
    shapes_in,
    window_calls,
)
from processes import ROOT, python

from keras_fused import native
from keras_fused.native import matrix

SOAK = """
import ctypes, gc, json, sys, keras, numpy as np, psutil, tensorflow as tf, keras_fused as kf
gpu = bool(tf.config.list_physical_devices("GPU"))
keras.config.set_dtype_policy("mixed_float16" if gpu else "float32")
sys.path.insert(0, sys.argv[2])
from samples import every_family
model = keras.Sequential([
    keras.Input((None, None, 8)),
    kf.FusedConvBNReLUBlock([8, 32], [3, 1], shortcut=True),
    kf.ShuffleChannel(2),
    keras.layers.Conv2D(16, 1), keras.layers.BatchNormalization(), keras.layers.ReLU(),
    kf.SwiGLU(), kf.RReLU(), kf.Clip(-1, 1),
    every_family(None),
])
kf.fuse(model).compile("sgd", "mse")
heights = range(4, 4 + int(sys.argv[1]))
batches = [np.random.normal(size=(2, height, 4, 8)).astype("float32") for height in heights]
used = []
for step in range(1, 5001):
    loss = model.train_on_batch(batches[step % len(batches)], np.zeros((2, 16), "float32"))
    if step in (500, 5000):
        # Tracing leaves some 10 MB of garbage and free heap, which go at no fixed step.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        device = tf.config.experimental.get_memory_info("GPU:0")["peak"] if gpu else 0
        # Pages that map a file, mostly libraries, are left out: the system evicts them at will.
        host = psutil.Process().memory_info()
        used.append([host.rss - host.shared, device])
assert np.isfinite(loss)
print(json.dumps(used))
"""


@pytest.mark.release
@pytest.mark.parametrize("sizes", [1, 20])
def test_memory_stays_flat(sizes):
    early, late = json.loads(python("-c", SOAK, sizes, ROOT / "tests").stdout.splitlines()[-1])
    np.testing.assert_allclose(late, early, rtol=0.01)


@needs_gpu
def test_running_out_of_memory_leaves_the_process_usable():
    script = """
import tensorflow as tf, keras_fused as kf
gpu = tf.config.list_physical_devices("GPU")[0]
tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(256)])
x = tf.ones((150, 1 << 18))
try:
    kf.ops.clip(x, 0, 0.5)
except tf.errors.ResourceExhaustedError:
    print("refused", end=", ")
del x
print("then", float(kf.ops.clip(tf.ones((2, 1 << 18)), 0, 0.5)[1, -1]))
"""
    assert re.search("refused, .*then 0.5", python("-c", script).stdout, re.DOTALL)


SIZE, WIDTH = (1, 8, 9), 128
SUMS = {
    "grad_beta",
    "grad_gamma",
    "grad_gamma2",
    "grad_weight",
    "wgrad",
    "grad_bias",
    "grad_shift",
    "grad_alpha",
    "x_grad_beta",
    "x_grad_gamma",
    "y_grad_beta",
    "y_grad_gamma",
    "outer",
    "shared_gamma",
}


def has_rows(name, shape):
    if name in ("shift", "gamma", "beta"):
        return len(shape) == 2
    return name in ("mask", "keep", "factor") or (len(shape) > 2 and "weight" not in name)


def calls_of_every_kernel():
    """Yields each call, and how often its batch must double for a tensor to pass 2**31 elements."""
    products = []
    if min(matrix.generations()) >= 80:  # a T4 has none in bfloat16
        products += matrix_calls(SIZE, WIDTH, WIDTH, "bfloat16")
        products += window_calls((*SIZE, WIDTH), (3, 3, WIDTH, WIDTH), "bfloat16", same=1)
    if matrix.generations() == {90}:
        products += [(k, arguments | {"hopper": 1}) for k, arguments in products if k != "FoldGrad"]
        products += dense_calls(SIZE, WIDTH, WIDTH)
    for kernel, arguments in [*plain_calls(SIZE, WIDTH), *products]:
        largest = max(
            np.prod(shape) for name, shape in shapes_in(arguments).items() if has_rows(name, shape)
        )
        yield kernel, arguments, int(2**31 // largest).bit_length()


@needs_gpu
@pytest.mark.xdist_group("huge")
def test_more_than_two_billion_elements():
    """The batch is one image over and over, so the last rows must equal that image's own result."""
    native.load()
    for kernel, arguments, doublings in calls_of_every_kernel():
        small, large, images, repeated = {}, {}, {}, {}
        for name, shape in shapes_in(arguments).items():
            dtype, stored = dtype_of(name, "bfloat16"), operand(name, shape, "bfloat16")
            if has_rows(name, shape):  # equal shapes share one tensor, to fit in memory
                stored = images.setdefault((shape, dtype), stored)
            small[name] = x = tf.constant(stored.view(dtype))
            if name in SUMS:
                x *= 2.0**doublings
            elif has_rows(name, shape):
                if (shape, dtype) not in repeated:
                    for _ in range(doublings):
                        x = tf.concat([x, x], int(name in ("table", "coefficients")))
                x = repeated.setdefault((shape, dtype), x)
            large[name] = x
        expected, found = (native.call(kernel, **arguments | each) for each in (small, large))
        names = [each.name for each in native.load().module.kernels()[kernel].outputs]
        pairs = zip(names, tf.nest.flatten(found), tf.nest.flatten(expected), strict=True)
        for name, ours, own in pairs:
            # These have a row for each sample, whose sums split otherwise.
            if (
                name in ("table", "sums")
                or (name == "coefficients" and own.ndim == 3)
                or (kernel in ("Squeeze", "ExciteSums") and name == "out")
            ):
                np.testing.assert_allclose(f64(ours[..., -1:, :]), f64(own), 1e-4, 1e-3)
            elif has_rows(name, own.shape):
                check_last_rows(
                    f64(ours[ours.shape[0] - own.shape[0] :]), f64(own), arguments, kernel
                )
            else:
                error = f64(ours) / 2 ** (doublings * (name in SUMS)) - f64(own)
                assert np.linalg.norm(error) <= 2**-8 * np.linalg.norm(f64(own)), (kernel, name)
        del large, repeated, found, pairs, ours, x


def check_last_rows(ours, own, arguments, kernel):
    if "seed" in arguments:  # other places draw other slopes, from 0.1 to 0.4
        assert np.all((ours >= own / 4.1) == (ours <= own * 4.1)), kernel
        assert not np.array_equal(ours, own), kernel
    elif kernel.startswith(
        ("ConvFprop", "ConvDgrad", "GroupNorm")
    ):  # whose order of summing depends on the batch
        assert np.linalg.norm(ours - own) <= 2**-9 * np.linalg.norm(own), kernel
    else:
        np.testing.assert_array_equal(ours, own, kernel)
