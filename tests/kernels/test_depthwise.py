"""The depthwise kernels, and the mobile blocks that are built around them."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, graph_ops, kernels_in, normal, with_gradients
from keras.layers import LeakyReLU
from kernel_calls import SMALL_WINDOWS
from portable import seeds
from twin import compare_with_stock, make_block

import keras_fused as kf
from keras_fused.planner import Target
from keras_fused.runtime import execution

INVERTED = {"filters": [72, 72, 24], "kernel_size": [1, 3, 1], "depthwise": [False, True, False]}
SHAPE = (7, 9, 10, 24)


def separable(dtype, shape, size, stride, activation="relu6", **options):
    """Two depthwise convolutions: one reads a tensor, and one its pending output."""
    options |= {"depthwise": True, "activation": activation}
    return make_block(dtype, shape, [shape[3]] * 2, size, [1, stride], **options)


def kernels_of(block, x):
    step = tf.function(lambda x: with_gradients(lambda x: block(x, training=True), [x]))
    return [
        node.op.removeprefix("KerasFused>") for node in graph_ops(step, x) if kernels_in([node])
    ]


@pytest.mark.parametrize("width", [7, 40, 58])
@pytest.mark.parametrize(("size", "stride"), SMALL_WINDOWS)
def test_accuracy(size, stride, width, dtype):
    shape = (4, 17, 16, width)
    compare_with_stock(separable(dtype, shape, size, stride, "silu"), normal(shape, dtype), dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "activation", ["relu", "relu6", LeakyReLU(0.25, dtype="float64"), "hard_silu", None]
)
def test_activations(activation, training):
    block = separable("float64", SHAPE, 3, 1, activation, use_bias=True)
    block.norms[0].gamma.assign(np.resize([0, -4, 4], 24))
    compare_with_stock(block, normal(SHAPE, "float64"), "float64", training)


@pytest.mark.parametrize("padding", ["valid", ((0, 1), (2, 0)), 6])
@pytest.mark.parametrize(("size", "stride"), SMALL_WINDOWS)
def test_paddings(size, stride, padding):
    shape = (3, 14, 15, 24)
    block = separable("float64", shape, size, stride, padding=[padding] * 2)
    compare_with_stock(block, normal(shape, "float64"), "float64")


@pytest.mark.parametrize(
    "options", [{"max_pool": (3, 2)}, {"shortcut": True, "repeats": 2}], ids=str
)
def test_before_a_pool_or_a_sum(options):
    compare_with_stock(
        separable("float64", SHAPE, 3, 2, **options), normal(SHAPE, "float64"), "float64"
    )


@pytest.mark.parametrize(("dtype", "mean"), [("bfloat16", 60), ("float16", 500)])
def test_a_mean_that_dwarfs_the_spread(dtype, mean):
    shape = (16, 20, 20, 16)
    block = make_block(dtype, shape, 16, depthwise=True, padding="valid")
    small = normal((16, 18, 18, 16), "bfloat16", 3) / 256  # or stock's float16 gradients overflow
    x = tf.cast(normal(shape) + mean, dtype)
    compare_with_stock(block, x, dtype, upstream=lambda out: tf.cast(small, out.dtype))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pixel_reaches_only_its_windows(bad):
    x = normal(SHAPE).numpy()
    x[0, 0, 9, 3] = bad
    block = separable("float32", SHAPE, 3, 1, None)
    ours = block(x)
    with kf.kernels("reference"):
        np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(block(x)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["relu6", "silu"])
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
def test_inverted_residual(precision, activation, training, lowering):
    activations = [activation, activation, None]
    block = make_block(precision, SHAPE, **INVERTED, activation=activations, shortcut=True)
    x = normal(SHAPE, precision.replace("tf", "float"))
    assert compare_with_stock(block, x, precision, training)[0] == (
        lowering if training else "folded"
    )


def test_no_pass_is_spent_on_either_side_of_it():
    block = make_block("float64", SHAPE, **INVERTED)
    found = kernels_of(block, normal(SHAPE, "float64"))
    assert found.count("Depthwise") == found.count("DepthwiseGrad") == 1
    each = ("Statistics", "Normalize", "NormalizeSums", "NormalizeGrad")
    assert [found.count(kernel) for kernel in each] == [2] * 4  # of three batch norms


@pytest.mark.parametrize("widths", [(40, 8), (136, 72), (328, 264)])
def test_the_projection_activates_as_it_loads(widths, generation):
    shape, (wide, narrow) = (5, 9, 10, widths[0]), widths
    block = make_block("bfloat16", shape, [wide, narrow], [3, 1], depthwise=[True, False])
    assert kernels_of(block, normal(shape, "bfloat16")).count("Normalize") == 1
    compare_with_stock(block, normal(shape, "bfloat16"), "bfloat16")


@pytest.mark.parametrize("seed", seeds(40, 400))
def test_any_window_meets_the_accuracy_rule(seed):
    rng, dtype = (
        np.random.default_rng(seed),
        ("float16", "bfloat16", "float32", "float64")[seed % 4],
    )
    rank = int(rng.integers(1, 4))
    size = rng.integers(1, (32, 14, 5)[rank - 1], rank).tolist()
    steps = {"strides": int(rng.integers(1, 3))} if seed % 3 else {"dilation_rate": 3}
    spans = [(each - 1) * steps.get("dilation_rate", 1) + 1 for each in size]
    zeros = tuple(tuple(rng.integers(0, span, 2).tolist()) for span in spans)
    padding, width = [["same"], ["valid"], [zeros]][rng.integers(3)], int(rng.choice([3, 8, 20]))
    shape = (3, *(span + int(rng.integers(2, 20 // rank)) for span in spans), width)
    options = {"depthwise": True, "padding": padding, "activation": None, **steps}
    options |= {"depthwise": False, "groups": width} if rank == 3 else {}
    block, x = make_block(dtype, shape, [width], [tuple(size)], **options), normal(shape, dtype)
    assert {"DepthwiseWgrad", "DepthwiseGrad"} & set(kernels_of(block, x))
    compare_with_stock(block, x, dtype)


@pytest.mark.parametrize("options", [{"strides": 3}, {"filters": 48}], ids=str)
def test_other_shapes_go_to_the_framework(options):
    block = make_block("float64", SHAPE, **{"filters": 24, "depthwise": True} | options)
    assert "Depthwise" not in kernels_of(block, normal(SHAPE, "float64"))
    compare_with_stock(block, normal(SHAPE, "float64"), "float64")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("width", [58, 116])
def test_widths_of_shufflenet_reach_the_matrix_kernels(width, training, generation):
    shape = (8, 7, 7, width)
    options = INVERTED | {"filters": [width] * 3, "activation": ["relu", None, "relu"]}
    block = make_block("bfloat16", shape, **options, shortcut=True)
    assert kernels_of(block, normal(shape, "bfloat16")).count("GemmWgrad") == 2
    compare_with_stock(block, normal(shape, "bfloat16"), "bfloat16", training)


def test_xla_may_write_the_last_output(monkeypatch):
    block, x = separable("float64", SHAPE, 5, 2, "silu"), normal(SHAPE, "float64")
    expected = with_gradients(block, [x])
    monkeypatch.setattr(execution, "current_target", lambda *_, **__: Target(xla=True, insist=True))
    assert "Normalize" not in kernels_of(block, x)
    assert_close(with_gradients(block, [x]), expected)
