"""The forms in which convolutions are handed to the framework."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, graph_ops, normal, with_gradients

from keras_fused import native
from keras_fused.ops.chain import framework, reference
from keras_fused.ops.chain.units import Convolution


@pytest.mark.parametrize("for_gpu", [False, True])
@pytest.mark.parametrize(
    ("size", "channels"), [(1, 5), (2, 5), (3, 5), (3, 3), (4, 2), (6, 1), (7, 3)]
)
def test_equals_the_plain_convolution(size, channels, for_gpu, monkeypatch):
    monkeypatch.setattr(native, "has_gpu", lambda: for_gpu)
    monkeypatch.setattr(native, "matrix_kernels_serve", lambda dtype: for_gpu)
    rng = np.random.default_rng(size)
    for case in range(12):
        padding = "same" if case % 2 else tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
        strides = (2, 2) if case < 8 else tuple(rng.integers(1, 4, 2).tolist())
        convolution = Convolution(strides, padding)
        x = normal((2, *rng.integers(7, 18, 2), channels), "float64")
        kernel = normal((size, size, channels, 3), "float64")
        ours = partial(framework.convolve, convolution=convolution)
        stock = partial(reference.convolve, convolution=convolution)
        with tf.device("CPU"):
            expected = with_gradients(stock, [x, kernel])
            # A trace does not see this device, so it pads as for a GPU.
            for function in (ours, tf.function(ours, autograph=False)):
                assert_close(with_gradients(function, [x, kernel]), expected)


@pytest.mark.parametrize(("device", "padding"), [("", b"EXPLICIT"), ("CPU", b"VALID")])
def test_a_cpu_beside_a_gpu_gets_padding_that_onednn_takes(device, padding, monkeypatch):
    monkeypatch.setattr(native, "has_gpu", lambda: True)
    x, kernel = normal((2, 6, 6, 8), "float64"), normal((3, 3, 8, 8), "float64")
    convolution = Convolution((2, 2), "same")

    @tf.function
    def ours(x, kernel):
        with tf.device(device):
            return framework.convolve(x, kernel, convolution)

    (node,) = (node for node in graph_ops(ours, x, kernel) if node.op == "Conv2D")
    assert node.attr["padding"].s == padding
    assert_close(ours(x, kernel), reference.convolve(x, kernel, convolution))
