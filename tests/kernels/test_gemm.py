"""Blocks on the matrix kernels, by each lowering and on each generation, against float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_accurate,
    assert_close,
    f64,
    graph_ops,
    kernels_in,
    normal,
    with_gradients,
)
from twin import compare_with_stock, make_block, watch_blocks

import keras_fused as kf

BOTTLENECK = {"filters": [16, 16, 72], "kernel_size": [1, 3, 1], "shortcut": True, "repeats": 2}
WIDENING = {"filters": 72, "kernel_size": 1}
BLOCKS = {
    "widening": WIDENING,
    "bottleneck": BOTTLENECK | {"strides": [1, 2, 1]},
    "strided_first": BOTTLENECK | {"strides": 2, "use_bias": True},
    "several_tiles": {
        "filters": [136, 280],
        "kernel_size": 1,
        "activation": ["relu6", "leaky_relu"],
    },
    "linear": {
        "filters": [8, 24],
        "kernel_size": 1,
        "activation": ["silu", None],
        "shortcut": True,
    },
}
SHAPE = (7, 9, 10, 24)


@pytest.fixture(params=["float16", "bfloat16", "tf32"])
def precision(request):
    return request.param


def inputs(precision, shape=SHAPE, mean=0.0):
    return tf.cast(normal(shape) + mean, precision.replace("tf32", "float32"))


@pytest.mark.parametrize("name", BLOCKS)
def test_training(name, precision, lowering):
    block = make_block(precision, SHAPE, **BLOCKS[name])
    assert compare_with_stock(block, inputs(precision), precision)[-1] == lowering


@pytest.mark.parametrize("name", ["bottleneck", "strided_first"])
def test_moving_statistics_are_folded(name, precision, generation):
    block = make_block(precision, SHAPE, **BLOCKS[name])
    lowerings = compare_with_stock(block, inputs(precision), precision, training=False)
    assert lowerings == ["folded", "direct", "folded"] * 2


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_blocks_that_take_many_tiles(precision, lowering, limits):
    """On Hopper, their warpgroups work in pairs."""
    limits(0, 1)
    block = make_block(precision, SHAPE, [32, 32, 128], [1, 3, 1], shortcut=True, repeats=2)
    assert compare_with_stock(block, inputs(precision), precision)[-1] == lowering


@pytest.mark.parametrize("widths", [(136, 200, 248), (264, 1064, 512)], ids=str)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_wide_weight_gradients(precision, widths):
    """On Hopper, two warpgroups share each tile of these."""
    shape = (3, 20, 21, widths[0])
    block = make_block(precision, shape, list(widths[1:]), 1)
    compare_with_stock(block, normal(shape, precision), precision)


def test_a_nan_stays_in_its_pixel_unless_statistics_spread_it(generation):
    """Narrow rows are multiplied several at a time only before batch statistics."""
    block, x = make_block("bfloat16", (2, 4, 4, 16), 96, 1), f64(normal((2, 4, 4, 16)))
    x[1, 2, 1, 5] = np.nan
    assert np.argwhere(np.isnan(f64(block(x))).any(-1)).tolist() == [[1, 2, 1]]
    assert np.isnan(f64(block(x, training=True))).all()


def test_some_layers_frozen(lowering):
    block = make_block("bfloat16", SHAPE, **BLOCKS["bottleneck"])
    block.norms[0].trainable = block.projection_norm.trainable = False
    assert compare_with_stock(block, inputs("bfloat16"), "bfloat16")[2] == lowering


def test_zero_and_negative_gamma_and_dead_channels(precision, lowering):
    block = make_block(precision, SHAPE, **BOTTLENECK)
    block.projection_norm.gamma.assign(np.resize([0, 1, -2, 0], 72))
    for norm in block.norms:
        norm.gamma.assign(np.resize([0, -1.5, 1], norm.gamma.shape))
        norm.beta.assign(np.resize([0.5, 0.1, -0.2, 0.3, -50], norm.beta.shape))
    x = inputs(precision)
    compare_with_stock(block, x * tf.cast(tf.range(24) % 5 > 0, x.dtype), precision)


def test_a_mean_that_dwarfs_the_spread(precision, lowering):
    shape = (16, 31, 31, 24)
    mean = np.resize([1, -1, 0, 0.5], 24).astype("float32") * (
        60 if precision == "bfloat16" else 500
    )
    block = make_block(precision, shape, **WIDENING)
    small = normal((*shape[:3], 72), "bfloat16", 3) / 256  # or stock's float16 gradients overflow
    x = inputs(precision, shape, mean)
    compare_with_stock(block, x, precision, upstream=lambda out: tf.cast(small, out.dtype))


def test_a_loss_that_batch_norm_cancels(precision, lowering):
    """The gradient of sum(out²) lies along the output, so nearly none of it is left."""
    block = make_block(precision, SHAPE, [16, 72], 1, activation=["relu", None], center=False)
    compare_with_stock(block, inputs(precision), precision, upstream=tf.identity)


@pytest.mark.parametrize("rest", [1e-1, 2e-2, 5e-3])
@pytest.mark.parametrize("cancelled", [tf.ones_like, tf.identity], ids=["constant", "output"])
def test_a_float32_gradient_is_not_rounded_before_batch_norm_cancels_it(cancelled, rest, lowering):
    shape = (16, 31, 31, 24)
    block = make_block("tf32", shape, **WIDENING, activation=None)
    noise = normal((*shape[:3], 72), "bfloat16", 3)

    def upstream(out):
        return cancelled(out) + rest * tf.cast(noise, out.dtype)

    assert compare_with_stock(block, inputs("tf32", shape), "tf32", upstream=upstream) == [lowering]


@pytest.mark.parametrize("size", [1, 3])
def test_a_float32_mean_of_a_thousand_spreads(size):
    """The weight's gradient multiplies by that mean whatever batch norm's does not cancel."""
    shape = (16, 31, 31, 8)
    block = make_block("float32", shape, 16, size, padding="valid", activation=None)
    noise = normal((16, 32 - size, 32 - size, 16), "bfloat16", 3)

    def upstream(out):
        return out + tf.cast(noise, out.dtype)

    compare_with_stock(block, inputs("tf32", shape, 1000.0), "float32", upstream=upstream)


def test_the_input_gradient_sums_to_zero(precision, lowering):
    """Constants taken from weights rounded otherwise would leave a bias in every row."""
    shape = (16, 31, 31, 24)
    block = make_block(precision, shape, **WIDENING, activation=None)
    x = inputs(precision, shape, 1.0)
    _, grad = with_gradients(
        lambda x: block(x, training=True), [x], lambda out: tf.sin(7 * out) + 2
    )
    rows = f64(grad).reshape(-1, 24)
    unit = 2**-8 if precision == "bfloat16" else 2**-11
    assert np.linalg.norm(rows.sum(0)) < 8 * unit * np.linalg.norm(rows)


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**5])
def test_float16_loss_scales(scale, lowering):
    block = make_block("float16", SHAPE, [16, 72], 1)

    def upstream(out):
        return tf.cast(tf.cast(normal(out.shape, seed=5) * scale, "float16"), out.dtype)

    compare_with_stock(block, inputs("float16"), "float16", upstream=upstream)


def test_float16_on_zero_input(lowering):
    block = make_block("float16", SHAPE, **WIDENING, epsilon=1e-12)
    x = tf.zeros(SHAPE, "float16")
    out, grad = with_gradients(lambda x: block(x, training=True), [x], tf.zeros_like)
    assert_accurate(out, tf.broadcast_to(tf.nn.relu(block.norms[0].beta), out.shape), "float16")
    assert not np.any(f64(grad))


def test_an_overflow_reaches_the_loss_scaler(lowering):
    block = make_block("float16", SHAPE, **BOTTLENECK)
    variables = [conv.kernel.value for conv in block.convs]
    x = inputs("float16")
    found = with_gradients(
        lambda x: block(x, training=True), [x], lambda out: out * np.inf, variables
    )
    assert not any(np.isfinite(f64(grad)).all() for grad in found[1:])
    assert np.isnan(f64(block(x * np.nan, training=True))).all()


def test_under_four_rows_take_the_direct_lowering(lowering):
    block = make_block("bfloat16", (3, 1, 1, 24), **WIDENING)
    with watch_blocks() as seen:
        block(inputs("bfloat16", (3, 1, 1, 24)), training=True)
    assert [name for name, _ in seen] == ["direct"]


def train_step(block):
    variables = [weight.value for weight in block.trainable_weights]
    return lambda x: with_gradients(lambda x: block(x, training=True), [x], tf.sin, variables)


def test_compiled_with_an_unknown_batch(lowering, jit):
    block = make_block("bfloat16", SHAPE, [16, 72], 1, 2, shortcut=True, repeats=2)
    step = tf.function(
        train_step(block), [tf.TensorSpec((None, *SHAPE[1:]), "bfloat16")], jit_compile=jit
    )
    assert ("FoldGrad" in kernels_in(graph_ops(step))) == (lowering == "folded")
    x = inputs("bfloat16")
    for ours, eager in zip(step(x), train_step(block)(x), strict=True):
        assert_accurate(ours, eager, "bfloat16")
    before = block.get_weights()
    assert not any(np.any(f64(each)) for each in step(x[:0]))
    assert_close(block.get_weights(), before, 0)


def test_stem(generation):
    shape = (8, 16, 16, 3)
    block = make_block("bfloat16", shape, 16, 7, 2, max_pool=(3, 2))
    compare_with_stock(block, inputs("bfloat16", shape), "bfloat16")


@pytest.mark.parametrize("use_bias", [False, True])
def test_pre_activation(use_bias, generation):
    layer = kf.FusedBNReLUConv(
        40, 1, use_bias=use_bias, bias_initializer="ones", dtype="mixed_bfloat16"
    )
    exact = kf.FusedBNReLUConv.from_config(layer.get_config() | {"dtype": "float64"})
    x = inputs("bfloat16")
    layer(x), exact(x)
    exact.set_weights(layer.get_weights())

    def results(layer, x):
        variables = [weight.value for weight in layer.trainable_weights]
        return with_gradients(lambda x: layer(x, training=True), [x], None, variables)

    with kf.kernels("reference"):
        expected, stock = results(exact, tf.cast(x, "float64")), results(layer, x)
    for ours, a, b in zip(results(layer, x), expected, stock, strict=True):
        assert_accurate(ours, a, "bfloat16", b)


@pytest.mark.parametrize(
    ("policy", "filters", "tf32", "served"),
    [
        ("float32", 8, True, True),
        ("float32", 8, False, False),
        ("mixed_bfloat16", 12, True, False),
        ("float64", 8, True, False),
    ],
)
def test_what_the_matrix_kernels_serve(policy, filters, tf32, served, generation):
    tf.config.experimental.enable_tensor_float_32_execution(tf32)
    keras.config.set_dtype_policy(policy)
    block = kf.FusedConvBNReLUBlock(filters, 1)
    block.build(SHAPE)
    assert (
        "GemmWgrad" in kernels_in(graph_ops(tf.function(train_step(block)), normal(SHAPE)))
    ) == served
