"""`fuse` on convolutions of every rank and kind, and on the window kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import (
    assert_as_accurate,
    assert_same,
    calls_of,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    reasons,
    results,
)
from helpers import assert_accurate, normal
from keras import layers, ops
from portable import seeds

import keras_fused as kf
from keras_fused import runtime


def conv_block(x, *convolution, activation="silu"):
    for layer in (*convolution, layers.BatchNormalization(momentum=0.5)):
        x = layer(x)
    return layers.Activation(activation)(x) if activation else x


LINE, IMAGE, VOLUME = (12, 3), (5, 6, 3), (4, 5, 3, 3)
KINDS = {
    "line": (LINE, lambda: [layers.Conv1D(5, 4, 2, "same")]),
    "causal": (LINE, lambda: [layers.Conv1D(5, 3, padding="causal", dilation_rate=2)]),
    "padded_line": (LINE, lambda: [layers.ZeroPadding1D((1, 2)), layers.Conv1D(5, 3)]),
    "separable_line": (LINE, lambda: [layers.SeparableConv1D(5, 3)]),
    "volume": (VOLUME, lambda: [layers.Conv3D(5, 2, (1, 2, 1), "same")]),
    "padded_volume": (VOLUME, lambda: [layers.ZeroPadding3D((0, 1, 2)), layers.Conv3D(5, 3)]),
    "transposed_line": (LINE, lambda: [layers.Conv1DTranspose(5, 3, 2, "same")]),
    "transposed": (IMAGE, lambda: [layers.Conv2DTranspose(5, (4, 1), 2)]),
    "transposed_1x1": (IMAGE, lambda: [layers.Conv2DTranspose(4, 1, use_bias=False)]),
    "transposed_volume": (VOLUME, lambda: [layers.Conv3DTranspose(2, 2, 2)]),
}


@pytest.mark.usefixtures("float64", "fused_inference")
@pytest.mark.parametrize("name", KINDS)
def test_any_convolution_is_inside_the_region(name):
    shape, make = KINDS[name]

    def network(x):
        first = getattr(layers, f"Conv{len(shape) - 1}D")(4, 1)
        return conv_block(conv_block(x, first), *make())

    report = check_fused(model_of(network, shape))
    assert patterns(report) == ["2 convolutions, 2 batch norms, 2 activations"]
    assert not report.left


@pytest.mark.usefixtures("float64", "fused_inference")
@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((None, None, 3), {}, "the size of its input is unknown"),
        (IMAGE, {"output_padding": 1}, "it uses output_padding"),
    ],
)
def test_a_transposed_convolution_that_stays_outside(shape, options, reason):
    model = model_of(lambda x: conv_block(x, layers.Conv2DTranspose(4, 3, 2, **options)), shape)
    assert reasons(kf.fusion_report(model)) == [reason]
    check_fused(model)


@pytest.mark.usefixtures("float64", "fused_inference")
def test_zeros_before_a_transposed_convolution_are_not_its_padding():
    check_fused(
        model_of(lambda x: conv_block(x, layers.ZeroPadding2D(), layers.Conv2DTranspose(4, 3)))
    )


def conv(filters=16, size=3, strides=1, **options):
    return layers.Conv2D(filters, size, strides, "same", **{"use_bias": False} | options)


def pre_activation(x):
    return x + conv()(conv_block(conv()(conv_block(x))))


def two_readers(x):
    x = conv_block(x, conv(use_bias=True))
    return conv_block(x, conv(size=(1, 5)), activation=None) + conv_block(
        x, conv(), activation=None
    )


def gated(x):
    y = conv_block(conv_block(x, conv(32, 1)), conv(32, groups=4), activation=None)
    return y * ops.sigmoid(ops.mean(y, (1, 2), keepdims=True))


def separable(x):
    x = conv_block(conv_block(x, conv()), layers.DepthwiseConv2D(3, padding="same"))
    return conv_block(conv_block(x, conv(24, strides=2)), conv(16, 1))


def line_with_a_projection(x):
    x = ops.reshape(x, (-1, 72, 16))
    y = conv_block(conv_block(x, layers.Conv1D(24, 5, 2, "same")), layers.Conv1D(24, 5, 1, "same"))
    return y + conv_block(x, layers.Conv1D(24, 1, 2), activation=None)


def decoder(x):
    x = conv_block(conv_block(x, conv(24, 1)), layers.Conv2DTranspose(16, 4, 2, "same"))
    return conv_block(x, layers.Conv2DTranspose(3, (3, 2), (1, 2)), activation=None)


def pre_activations(x):
    for bias in (True, False):
        x = x + conv(use_bias=bias)(conv_block(conv()(conv_block(x))))
    return conv_block(x)


def growing(x):
    x = conv_block(x, conv())
    for _ in range(2):
        x = layers.Concatenate()([x, conv(8)(conv_block(x))])
    return conv_block(x)


def halves(x):
    first, second = ops.split(conv_block(x, conv(32, 1)), 2, -1)
    return conv_block(layers.Concatenate()([conv_block(second, conv()), first]), conv(16, 1))


def cross_stage(x):
    parts = list(ops.split(conv_block(x, conv(32, 1)), 2, -1))
    for _ in range(2):
        parts.append(parts[-1] + conv_block(conv_block(parts[-1], conv()), conv()))
    return conv_block(layers.Concatenate()(parts), conv(16, 1))


def mixing(x):
    x = conv_block(x, conv(activation="gelu"), activation=None)
    spatial = layers.DepthwiseConv2D(9, padding="same", activation="gelu")
    return conv_block(x + conv_block(x, spatial, activation=None), conv(16, 1))


def few_filters(x):
    x = conv(12, 1, activation="silu")(conv_block(x, conv()))
    return conv(3, 1, use_bias=True)(conv_block(x, conv()))


def padded_pre_activations(x):
    x = conv_block(conv_block(x, conv()), conv(20, 1))
    return conv_block(conv_block(x + conv(20, 1)(conv_block(x))), conv(16, 1))


def padded_before_few_filters(x):
    return conv(3, 5, use_bias=True)(conv_block(conv_block(x, conv()), conv(20, 1)))


NETWORKS = [pre_activation, two_readers, gated, separable, line_with_a_projection]
NETWORKS += [decoder, pre_activations, growing, halves, cross_stage, mixing, few_filters]
NETWORKS += [padded_pre_activations, padded_before_few_filters]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_on_the_implicit_gemm(network, training, generation, pretend):
    """Its activations are smooth, so that the accuracy rule holds for all of it."""
    pretend(xla=True, onednn=False)
    keras.config.set_dtype_policy("mixed_bfloat16")
    model, x = model_of(network, (8, 9, 16)), normal((6, 8, 9, 16), "bfloat16")
    keras.config.set_dtype_policy("float64")
    keras.config.set_floatx("float64")
    with tf.device("CPU"):
        twin = model_of(network, (8, 9, 16))
        twin.set_weights([weight.astype("float64") for weight in model.get_weights()])
        exact = results(twin, tf.cast(x, "float64"), training)
    keras.config.set_floatx("float32")
    stock = results(model, x, training)
    ours = results(kf.fuse(model), x, training)
    size = max(map(np.linalg.norm, exact))
    for index, (a, b, c) in enumerate(zip(ours, exact, stock, strict=True)):
        cancelled = np.linalg.norm(b) < 1e-9 * size
        assert_accurate(a, b, "bfloat16", c, f"result {index}", zero=2**-8 * size * cancelled)
    if training:
        assert "ConvFprop" in kernels_of(model, x)


@pytest.mark.implicit_gemm
def test_a_debugger_sees_no_unset_channels_after_a_convolution(generation, pretend):
    def network(x):
        parts = [layers.Conv2DTranspose(16, 2, 2)(conv_block(x)) for _ in range(2)]
        return conv_block(layers.Concatenate()(parts))

    pretend(onednn=False, implicit_gemm="always")
    keras.config.set_dtype_policy("mixed_bfloat16")
    model, x = kf.fuse(model_of(network, (4, 5, 16))), normal((6, 4, 5, 16), "bfloat16")
    assert "Activate" not in kernels_of(model, x)
    expected = results(model, x, True)
    tf.debugging.enable_check_numerics()
    try:
        assert_same(results(model, x, True), expected, 0)
    finally:
        tf.debugging.disable_check_numerics()


def without_norms(seed):
    """Draws a small U-Net of biased convolutions, some of them narrow or depthwise."""
    rng = np.random.default_rng(seed)

    def drawn(x, widths=(3, 8, 12, 16, 40)):
        size, options = int(rng.choice([1, 3, 3, 5])), {"use_bias": bool(rng.random() < 0.8)}
        options["activation"] = [None, "relu", "leaky_relu", "tanh", "silu"][rng.integers(5)]
        if rng.random() < 0.2:
            return layers.DepthwiseConv2D((size, 9), padding="same", **options)(x)
        return conv(int(rng.choice(widths)), size, **options)(x)

    skip = drawn(conv(16, activation="relu", use_bias=True)(inputs := keras.Input((6, 8, 3))))
    x = layers.Conv2DTranspose(8, 2, 2)(drawn(drawn(layers.MaxPooling2D()(skip))))
    return keras.Model(inputs, drawn(drawn(layers.Concatenate()([x, skip])), (1, 3, 4)))


@pytest.mark.implicit_gemm
@pytest.mark.parametrize("seed", seeds(6, 60))
def test_narrow_convolutions_are_fused_without_a_norm(seed, generation, pretend):
    pretend(gpu=True, xla=seed % 2 == 0, onednn=False)
    policy = ["mixed_float16", "mixed_bfloat16", "float32"][seed % 3]
    assert_as_accurate(lambda: without_norms(seed), policy, True)
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy(policy)
    found = kernels_of(kf.fuse(without_norms(seed)), normal((2, 6, 8, 3)))
    assert any(kernel.startswith("ConvFprop") for kernel in found)


@pytest.mark.implicit_gemm
@pytest.mark.parametrize("seed", seeds(6, 90))
def test_a_convolution_to_a_few_channels(seed, generation, pretend):
    """The taps along its last axis are filters of the kernel's call."""
    pretend(gpu=True, xla=True, onednn=False)
    rng, rank = np.random.default_rng(seed), (2, 2, 1, 3)[seed % 4]
    size = [*rng.integers(1, 4, rank - 1).tolist(), int(rng.integers(2, 8))]
    strides = [*rng.integers(1, 3, rank - 1).tolist(), 1]
    options = {"dilation_rate": int(rng.integers(1, 3)) if max(strides) == 1 else 1}
    options |= {"padding": str(rng.choice(["same", "same", "valid"])), "use_bias": seed % 5 > 0}
    filters = int(rng.integers(1, 5))

    def build():
        y = conv_block(x := keras.Input((*[5] * (rank - 1), 14, 16)))
        if options["padding"] == "valid":
            y = getattr(layers, f"ZeroPadding{rank}D")(int(min(size) > 1))(y)
        y = getattr(layers, f"Conv{rank}D")(filters, size, strides, **options)(y)
        return keras.Model(x, conv_block(y) if seed % 5 == 0 else y)

    keras.config.set_dtype_policy(
        policy := ["mixed_float16", "mixed_bfloat16", "float32"][seed % 3]
    )
    assert "sum_taps" in calls_of(build(), runtime.current_target(True))
    assert_as_accurate(build, policy, True)
