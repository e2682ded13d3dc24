"""The forms in which convolutions are handed to the backend."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, graph_ops, normal, with_gradients

from keras_fused.ir.settings import Window
from keras_fused.runtime import operations, windows


@pytest.mark.parametrize(
    ("form", "size", "channels"),
    [
        ("gemm", 1, 5),
        *(("even", size, 5) for size in (1, 2, 3, 6)),
        *(("blocks", *each) for each in [(3, 3), (4, 2), (6, 1), (7, 3)]),
    ],
)
def test_equals_the_plain_convolution(form, size, channels):
    rng = np.random.default_rng(size)
    for case in range(8):
        padding = "same" if case % 2 else tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
        strides = (2, 2) if case < 4 or form == "blocks" else rng.integers(1, 4, 2).tolist()
        settings = ((1, 1), "valid") if form == "gemm" else (strides, padding)
        window = Window.of((size, size), *settings)
        x = normal((2, *rng.integers(7, 18, 2), channels), "float64")
        kernel = normal((size, size, channels, 3), "float64")
        ours = partial(windows.convolve_as, window=window, depthwise=False, form=form)
        with tf.device("CPU"):
            expected = with_gradients(partial(windows.convolve, window=window), [x, kernel])
            # A trace does not see this device, so it pads as for a GPU.
            for function in (ours, tf.function(ours, autograph=False)):
                assert_close(with_gradients(function, [x, kernel]), expected)


@pytest.mark.parametrize("form", ["grouped", "by group"])
@pytest.mark.parametrize("rank", [1, 2])
def test_the_gradients_of_a_grouped_convolution(form, rank):
    x, kernel = normal((2, *[7] * rank, 6), "float64"), normal((*[3] * rank, 2, 9), "float64")
    settings = {"window": Window.of([3] * rank, 2, "same"), "depthwise": False}
    y, *expected = with_gradients(partial(windows.convolve, **settings), [x, kernel], tf.sin)
    settings["form"] = form
    assert_close(operations.conv(x, kernel, **settings), y)
    passes = operations.conv_input_grad, operations.conv_kernel_grad
    assert_close([each(tf.sin(y), x, kernel, **settings) for each in passes], expected)


@pytest.mark.parametrize(("device", "padding"), [("", b"EXPLICIT"), ("CPU", b"VALID")])
def test_a_cpu_beside_a_gpu_gets_padding_that_onednn_takes(device, padding):
    x, kernel = normal((2, 6, 6, 8), "float64"), normal((3, 3, 8, 8), "float64")
    window = Window.of((3, 3), (2, 2), "same")

    @tf.function
    def ours(x, kernel):
        with tf.device(device):
            return windows.convolve_as(x, kernel, window, False, "even")

    (node,) = (node for node in graph_ops(ours, x, kernel) if node.op == "Conv2D")
    assert node.attr["padding"].s == padding
    assert_close(ours(x, kernel), windows.convolve(x, kernel, window))
