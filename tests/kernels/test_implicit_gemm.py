"""The window kernels against float64: alone, and in blocks of every rank."""

import numpy as np
import pytest
import tensorflow as tf
from exact_windows import check, random_convolution
from helpers import (
    HAS_GPU,
    assert_accurate,
    f64,
    graph_ops,
    kernels_in,
    normal,
    with_gradients,
)
from kernel_calls import window_calls
from twin import compare_with_stock, make_block

import keras_fused as kf
from keras_fused import native
from keras_fused.native import matrix
from keras_fused.planner.cost.model import CARDS

pytestmark = pytest.mark.implicit_gemm

SEEDS = [*range(24), *(pytest.param(n, marks=pytest.mark.release) for n in range(24, 120))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_convolution(seed, limits):
    """On a GPU, few multiprocessors give each block many tiles, and little memory short ones."""
    dtype, xp, tilings = ("bfloat16", "float16", "float32")[seed % 3], np, [{}]
    if HAS_GPU:
        if min(matrix.architectures()) < 80:
            pytest.skip("needs sm_80")
        xp = pytest.importorskip("cupy")
        limits(*[(0, 0), (0, 2), (100, 5), (164, 1)][seed // 3 % 4])
        tilings = [{"hopper": h, "tile": tile} for h in (0, 1) for tile in (32, 64, 128)]
    x, weight, slides = random_convolution(seed, dtype, 1500 if HAS_GPU else 400)
    for kernel, arguments in window_calls(x, weight, dtype, **slides):
        check(native.load().module, kernel, arguments, dtype, tilings, xp)


IMAGE = (5, 9, 11, 24)
BASIC = {"filters": [24, 24], "shortcut": True, "repeats": 2}
BLOCKS = {
    "basic": (IMAGE, BASIC),
    "strided": (IMAGE, BASIC | {"filters": [16, 40], "strides": [2, 1], "use_bias": True}),
    "strided_inside": (IMAGE, {"filters": [16, 24], "kernel_size": [3, 4], "strides": [1, 2]}),
    "wide": (IMAGE, {"filters": [72, 136, 16], "activation": ["silu", "relu6", "leaky_relu"]}),
    "dilated": (IMAGE, {"filters": [16, 16], "dilation_rate": [2, 3], "activation": "hard_silu"}),
    "padded": (IMAGE, {"filters": [16, 16, 8], "padding": ["valid", 2, ((2, 0), 1)]}),
    "grouped": (IMAGE, {"filters": [32, 48, 16], "groups": [1, 8, 2]}),
    "ragged_widths": ((5, 9, 11, 20), {"filters": [22, 18]}),
    "stem": ((4, 17, 20, 3), {"filters": 16, "kernel_size": 7, "strides": 2, "max_pool": (3, 2)}),
    "even_stem": ((4, 9, 12, 1), {"filters": [16, 8], "kernel_size": [4, 3], "strides": [2, 1]}),
    "line": ((6, 70, 12), BASIC | {"kernel_size": 7, "strides": [2, 1]}),
    "causal": ((6, 70, 16), {"filters": [16, 16], "padding": "causal", "dilation_rate": [1, 4]}),
    "volume": ((2, 5, 6, 7, 1), BASIC | {"filters": [16, 16], "strides": [2, 1]}),
}


@pytest.fixture
def always(generation, monkeypatch):
    """Takes every convolution that the kernels can, however wide."""
    for generation, card in CARDS.items():
        monkeypatch.setitem(CARDS, generation, card._replace(implicit_intensity=1e9))


def train_step(block):
    variables = [weight.value for weight in block.trainable_weights]
    return lambda x: with_gradients(lambda x: block(x, training=True), [x], tf.sin, variables)


def inputs(shape, precision, mean=0.0):
    return tf.cast(normal(shape) + mean, precision.replace("tf32", "float32"))


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@pytest.mark.parametrize("name", BLOCKS)
def test_training(name, precision, always):
    shape, arguments = BLOCKS[name]
    block, x = make_block(precision, shape, **arguments), inputs(shape, precision)
    compare_with_stock(block, x, precision)
    assert "ConvFprop" in kernels_in(graph_ops(tf.function(lambda x: block(x, training=True)), x))


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("name", ["strided", "wide", "stem", "line"])
def test_frozen_statistics(name, lean, always, monkeypatch):
    """A lean forward pass keeps nothing for a gradient, which must be right all the same."""
    monkeypatch.setattr(native.backend(), "differentiating", lambda: not lean)
    shape, arguments = BLOCKS[name]
    block, x = make_block("bfloat16", shape, **arguments), inputs(shape, "bfloat16")
    compare_with_stock(block, x, "bfloat16", training=False)
    kernels = kernels_in(graph_ops(tf.function(lambda x: block(x, training=False)), x))
    assert ("ConvFpropNormalize" in kernels) == (lean and name != "stem")


def test_the_activated_tensor_is_never_written(always):
    block = make_block("bfloat16", IMAGE, [16, 16, 16])
    nodes = graph_ops(tf.function(train_step(block)), inputs(IMAGE, "bfloat16"))
    names = [node.op.removeprefix("KerasFused>") for node in nodes]
    assert [names.count(name) for name in ("Normalize", "Statistics", "NormalizeGrad")] == [1, 0, 0]
    assert not any(name.startswith("Conv2D") for name in names)
    assert not any(n.attr["want_activated"].i for n in nodes if n.op.endswith("Sums"))


def test_padding_is_zero_after_the_activation(always):
    layer = kf.FusedBNReLUConv(
        8, 3, beta_initializer="ones", kernel_initializer="ones", dtype="mixed_bfloat16"
    )
    y = layer(tf.zeros((1, 3, 3, 16)), training=True)
    np.testing.assert_array_equal(f64(y)[0, ..., 0], 16 * np.outer([2, 3, 2], [2, 3, 2]))


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
def test_a_mean_that_dwarfs_the_spread(precision, always):
    shape, mean = (8, 21, 21, 16), 60 if precision == "bfloat16" else 500
    block = make_block(precision, shape, [16, 16], padding="valid")
    small = normal((8, 17, 17, 16), "bfloat16", 3) / 256  # or stock's float16 gradients overflow
    x = inputs(shape, precision, mean)
    compare_with_stock(block, x, precision, upstream=lambda out: tf.cast(small, out.dtype))


def test_an_overflow_reaches_the_loss_scaler(always):
    block, x = make_block("float16", IMAGE, **BASIC), inputs(IMAGE, "float16")
    variables = [conv.kernel.value for conv in block.convs]
    found = with_gradients(
        lambda x: block(x, training=True), [x], lambda out: out * np.inf, variables
    )
    assert not any(np.isfinite(f64(grad)).all() for grad in found[1:])
    assert np.isnan(f64(block(x * np.nan, training=True))).all()


@pytest.mark.parametrize("name", ["strided", "stem", "volume"])
def test_compiled_with_unknown_sizes(name, always, jit):
    shape, arguments = BLOCKS[name]
    unknown = (*[None] * (len(shape) - 1), shape[-1])
    block, x = make_block("bfloat16", unknown, **arguments), inputs(shape, "bfloat16")
    step = tf.function(train_step(block), [tf.TensorSpec(unknown, "bfloat16")], jit_compile=jit)
    first = step(x)
    for ours, again, eager in zip(first, step(x), train_step(block)(x), strict=True):
        assert_accurate(ours, eager, "bfloat16")
        if name == "strided":  # a stem's input gradient is the backend's
            np.testing.assert_array_equal(f64(ours), f64(again))
    assert not any(np.any(f64(each)) for each in step(x[:0]))
