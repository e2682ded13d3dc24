"""A NaN or an infinity reaches what it does in stock layers, though products have zero weights."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import kernels_of
from helpers import f64, normal
from keras import layers

import keras_fused as kf

pytestmark = pytest.mark.implicit_gemm

CONVOLUTIONS = {  # the input's shape, and the layer's arguments
    "narrow groups": ((3, 9, 10, 32), (32, 3, 1, "same"), {"groups": 8}),
    "groups at stride 2": ((3, 9, 10, 48), (96, 3, 2, "same"), {"groups": 3}),
    "taps that do not fill a step": ((3, 9, 10, 16), (24, 3, 1, "same"), {}),
    "a stem of 7": ((3, 20, 22, 3), (32, 7, 2, "same"), {}),
    "a stem of 3": ((3, 16, 16, 3), (16, 3, 2, "same"), {}),
    "a stem that leaves pixels unread": ((3, 18, 18, 3), (16, 3, 2, "valid"), {}),
    "groups in 1D": ((3, 70, 16), (16, 5), {"groups": 4, "dilation_rate": 2}),
    "a stem in 3D": ((2, 6, 7, 10, 1), (8, 3, 2, "same"), {}),
}


def twins(name, policy, trains_norm=False):
    """Returns a model with positive weights in float64, and the same fused."""
    shape, arguments, options = CONVOLUTIONS[name]
    models = []
    for dtype in ("float64", policy):
        positive = {"kernel_initializer": keras.initializers.RandomUniform(0.05, 0.1, seed=1)}
        kind = getattr(layers, f"Conv{len(shape) - 2}D")
        convolution = kind(*arguments, **options, **positive, use_bias=False, dtype=dtype)
        norm = layers.BatchNormalization(trainable=trains_norm, dtype=dtype)
        x = keras.Input(batch_shape=shape, dtype=norm.compute_dtype)
        with tf.device("CPU") if dtype == "float64" else contextlib.nullcontext():
            models.append(keras.Model(x, norm(convolution(x))))
    models[1].set_weights(models[0].get_weights())
    return models[0], kf.fuse(models[1])


def spoiled(shape):
    """Each sample has one bad value, in the last channel of a pixel near its middle."""
    x = f64(normal(shape, "bfloat16"))
    for sample, value in zip(x, [np.nan, -np.inf, np.inf], strict=False):
        sample[*(size // 2 + (value < 0) for size in shape[1:-1]), -1] = value
    return x


def reach(stock, x, upstream=None):
    """Returns what a convolution with positive weights gives, with no product of a zero in it.

    It is linear, so a bad value reaches exactly what a one in its place does.
    """

    def apply(x):
        x = tf.constant(x, "float64")
        if upstream is None:
            return f64(stock(x))
        with tf.GradientTape() as tape:
            tape.watch(zeros := tf.zeros(stock.input_shape, "float64"))
            y = stock(zeros)
        return f64(tape.gradient(y, zeros, x))

    with tf.device("CPU"):
        found = apply(np.nan_to_num(x, nan=0, posinf=0, neginf=0))
        for value, places in [(np.inf, x == np.inf), (-np.inf, x == -np.inf), (np.nan, x != x)]:
            found[apply(places.astype("float64")) > 1e-9] = value
    return found


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float32"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.usefixtures("generation", "fused_inference")
def test_the_output(name, policy):
    stock, fused = twins(name, policy)
    x = spoiled(stock.input_shape)
    given = tf.cast(x, fused.input.dtype)
    assert any(kernel.startswith("ConvFprop") for kernel in kernels_of(fused, given))
    for training in (False, True):
        np.testing.assert_allclose(
            f64(fused(given, training=training)), reach(stock, x), 0.02, 0.02
        )


@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if "stem" not in name])
@pytest.mark.usefixtures("generation")
def test_the_gradient_of_the_input(name):
    stock, fused = twins(name, "mixed_bfloat16")
    upstream = spoiled(stock.output_shape)
    with tf.GradientTape() as tape:
        tape.watch(x := normal(stock.input_shape, "bfloat16"))
        y = fused(x, training=True)
    found = tape.gradient(y, x, tf.cast(upstream, y.dtype))
    np.testing.assert_allclose(f64(found), reach(stock, upstream, True), 0.02, 0.02)


@pytest.mark.parametrize("trains_norm", [False, True])
@pytest.mark.usefixtures("generation")
def test_a_pixel_that_no_window_reads(trains_norm, pretend):
    pretend(gpu=True, onednn=False)
    _, fused = twins("a stem that leaves pixels unread", "mixed_float16", trains_norm)
    x = f64(normal(fused.input_shape))
    x[:, -1], x[:, :, -1] = np.nan, np.inf
    with tf.GradientTape() as tape:
        y = fused(tf.cast(x, "float16"), training=True)
    gradients = tape.gradient(y, fused.trainable_weights, normal(y.shape, "float16"))
    assert all(np.isfinite(f64(each)).all() for each in (y, *gradients))
