"""FusedConvBNReLUBlock against stock layers, on the framework's convolutions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import HAS_GPU, assert_close, graph_ops, kernels_in, normal, with_gradients
from twin import compare_with_stock, make_block

import keras_fused as kf

STAGE = {
    "filters": [4, 4, 12],
    "kernel_size": [1, 3, 1],
    "strides": [1, 2, 1],
    "shortcut": True,
    "repeats": 2,
}
BLOCKS = {
    "single": {"filters": 19},
    "width_one": {"filters": 1, "kernel_size": 1},
    "strided": {"filters": 6, "kernel_size": (3, 2), "strides": 2},
    "explicit_padding": {"filters": 6, "padding": ((2, 0), (1, 3)), "strides": (2, 1)},
    "dilated": {"filters": 6, "dilation_rate": 2, "padding": "valid"},
    "grouped": {"filters": 8, "groups": 2},
    "inverted_residual": {
        "filters": [18, 36, 6],
        "kernel_size": [1, 3, 1],
        "depthwise": [False, True, False],
        "activation": ["relu6", "relu6", None],
        "shortcut": True,
    },
    "smooth": {
        "filters": [24, 24, 24],
        "activation": ["swish", "hard_swish", "silu"],
        "shortcut": True,
    },
    "leaky": {
        "filters": [5, 6],
        "activation": [keras.layers.LeakyReLU(s, dtype="float64") for s in (0.25, 1.5)],
    },
    "unfused_activation": {
        "filters": [6, 6],
        "activation": ["softplus", "tanh"],
        "shortcut": True,
        "repeats": 2,
    },
    "bias": {"filters": [7, 7], "use_bias": True},
    "no_affine": {"filters": 6, "center": False, "scale": False, "epsilon": 0.1},
    "stage": STAGE,
    "pool": {"filters": 16, "max_pool": (3, 2)},
    "pool_padded": {"filters": 6, "max_pool": (3, 2, 1)},
    "pool_odd": {"filters": 6, "max_pool": ((2, 4), (3, 1), "valid"), "activation": None},
    "pool_of_zeros": {"filters": 6, "max_pool": (2, 2, 1), "activation": None},
    "pool_smooth": {"filters": 6, "max_pool": (2, 2), "activation": "silu"},
}
SHAPE = (4, 9, 10, 6)


@pytest.fixture(autouse=True)
def _framework_convolutions(monkeypatch):
    monkeypatch.setenv("KERAS_FUSED_MATRIX", "off")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_equals_stock_layers(name, training, mode):
    block = make_block("float64", SHAPE, **BLOCKS[name])
    compare_with_stock(block, normal(SHAPE, "float64"), "float64", training)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", ["single", "inverted_residual", "smooth", "stage", "pool"])
def test_accuracy(name, precision):
    shape = (16, 9, 10, 6)
    block = make_block(precision, shape, **BLOCKS[name])
    assert {weight.dtype for weight in block.weights} == {"float32"}
    compare_with_stock(block, normal(shape, precision), precision)


@pytest.mark.parametrize("name", ["stage", "pool"])
def test_zero_and_negative_gamma(name, mode):
    block = make_block("float64", SHAPE, **BLOCKS[name])
    for norm in block.norms:
        norm.gamma.assign(np.resize([0, -1.5, 1], norm.gamma.shape))
        norm.beta.assign(np.abs(norm.beta))
    compare_with_stock(block, normal(SHAPE, "float64"), "float64")


def test_one_frozen_layer(mode):
    block = make_block("float64", SHAPE, **STAGE)
    block.norms[1].trainable = block.projection_norm.trainable = block.convs[2].trainable = False
    compare_with_stock(block, normal(SHAPE, "float64"), "float64")


@pytest.mark.parametrize("when", ["constructor", "later"])
def test_frozen(when, mode):
    block = make_block("float64", SHAPE, **STAGE, trainable=when == "later")
    if when == "later":
        block.trainable = False
    before = block.get_weights()
    assert not block.trainable_weights
    compare_with_stock(block, normal(SHAPE, "float64"), "float64")
    assert_close(block.get_weights(), before, 0)


def train_step(block):
    variables = [weight.value for weight in block.trainable_weights]
    return lambda x: with_gradients(lambda x: block(x, training=True), [x], tf.sin, variables)


@pytest.mark.parametrize("name", ["stage", "pool"])
def test_compiled_with_unknown_sizes(name, jit):
    block = make_block("float64", (None, None, None, 6), **BLOCKS[name])
    spec = tf.TensorSpec((None, None, None, 6), "float64")
    step = tf.function(train_step(block), [spec], jit_compile=jit)
    assert step.get_concrete_function().structured_outputs[0].shape[-1] == block.convs[-1].filters
    for shape in [SHAPE, (1, 8, 7, 6)]:
        with kf.kernels("reference"):
            expected = train_step(block)(normal(shape, "float64"))
        assert_close(step(normal(shape, "float64")), expected)


@pytest.mark.parametrize("known", [True, False])
def test_empty_batch(known, mode, jit):
    if mode == "reference" and not (known or jit or HAS_GPU):
        pytest.skip("oneDNN gives stock convolutions the wrong shape here, and so the reference")
    block = make_block("float32", SHAPE, **STAGE, max_pool=(3, 2))
    before = block.get_weights()
    spec = tf.TensorSpec((0 if known else None, *SHAPE[1:]))
    out, grad, *grads = tf.function(train_step(block), [spec], jit_compile=jit)(
        tf.zeros((0, *SHAPE[1:]))
    )
    assert (out.shape, grad.shape) == ((0, 3, 3, 12), (0, *SHAPE[1:]))
    assert not any(np.any(each) for each in grads)
    assert_close(block.get_weights(), before, 0)


def test_channels_first(mode):
    last = make_block("float64", SHAPE, **STAGE)
    first = make_block("float64", (4, 6, 9, 10), **STAGE, data_format="NCHW")
    first.set_weights(last.get_weights())
    x = normal(SHAPE, "float64")
    out, grad, *grads = train_step(first)(tf.transpose(x, (0, 3, 1, 2)))
    assert_close(
        [*(tf.transpose(t, (0, 2, 3, 1)) for t in (out, grad)), *grads], train_step(last)(x)
    )


@pytest.mark.release
def test_gradient_penalty(jit):
    block = make_block("float64", SHAPE, **STAGE)
    variables = [weight.value for weight in block.trainable_weights]

    def penalty(x):
        return with_gradients(lambda x: train_step(block)(x)[1] ** 2, [x], None, variables)

    x = normal(SHAPE, "float64")
    with kf.kernels("reference"):
        expected = penalty(x)
    assert_close(tf.function(penalty, jit_compile=jit)(x), expected, 1e-7)
    assert_close(penalty(x), expected, 1e-7)


def test_jacobian_forward_mode_and_vectorized_map():
    block = make_block("float64", (2, 2, 2, 2), 3)

    def derivatives(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = block(x, training=True)
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as forward:
            again = block(x)
        return (
            tape.jacobian(out, x),
            forward.jvp(again),
            tf.vectorized_map(block, tf.stack([x, -x])),
        )

    x, start = normal((2, 2, 2, 2), "float64"), block.get_weights()
    with kf.kernels("reference"):
        expected = derivatives(x)
    block.set_weights(start)
    assert_close(derivatives(x), expected)


def test_second_derivative_taken_around_a_traced_function():
    block = make_block("float64", SHAPE, [4, 4])

    def derivatives(x):
        step = tf.function(train_step(block))
        return with_gradients(lambda x: step(x)[1], [x])

    with kf.kernels("reference"):
        expected = derivatives(normal(SHAPE, "float64"))
    assert_close(derivatives(normal(SHAPE, "float64")), expected, 1e-7)


def test_a_region_goes_back_through_fused_dconv_drelu_dbn():
    nodes = graph_ops(tf.function(train_step(make_block("float32", SHAPE, [4, 4]))), normal(SHAPE))
    inside = [node for node in nodes if "fused_dconv_drelu_dbn" in node.name]
    assert kernels_in(inside) == {"NormalizeSums", "NormalizeGrad"}
    assert {"Conv2DBackpropInput", "Conv2DBackpropFilter"} <= {node.op for node in inside}


def test_regularizers_constraints_and_initializers():
    block = kf.FusedConvBNReLUBlock(
        [6, 6, 6],
        depthwise=[False, False, True],
        kernel_initializer=keras.initializers.HeNormal(),
        kernel_regularizer=keras.regularizers.L2(0.5),
        gamma_regularizer="l1",
        gamma_initializer="zeros",
        kernel_constraint="non_neg",
    )
    block(normal(SHAPE))
    kernels = [conv.kernel for conv in block.convs]
    assert not np.allclose(kernels[0], kernels[1])
    assert_close(sum(block.losses), sum(0.5 * np.sum(np.square(k)) for k in kernels), 1e-5)
    assert len(block.losses) == 6
    assert all(isinstance(kernel.constraint, keras.constraints.NonNeg) for kernel in kernels)


def test_an_activation_layer_has_weights_for_each_use():
    block = kf.FusedConvBNReLUBlock([4, 5], activation=keras.layers.PReLU(shared_axes=[1, 2]))
    assert block(normal(SHAPE)).shape == (4, 9, 10, 5)
    assert [w.shape for w in block.weights if w.name == "alpha"] == [(1, 1, 4), (1, 1, 5)]


def test_config_spells_out_every_convolution():
    config = kf.FusedConvBNReLUBlock(
        [4, 8], [1, (3, 5)], 2, [1, "SAME"], max_pool=(3, 2)
    ).get_config()
    assert config["kernel_size"] == [(1, 1), (3, 5)]
    assert config["strides"] == [(2, 2), (1, 1)]
    assert config["padding"] == [((1, 1), (1, 1)), "same"]
    assert kf.FusedConvBNReLUBlock.from_config(config).get_config() == config
    assert (
        kf.FusedConvBNReLUBlock([4, 8], (3, 3), (1, 1)).get_config()["kernel_size"] == [(3, 3)] * 2
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filters": 0}, "filters=0"),
        ({"filters": []}, r"filters=\[\]"),
        ({"filters": [4, 4], "kernel_size": (1, 3)}, r"kernel_size=\(1, 3\)"),
        ({"filters": [4, 4], "strides": (2, 2)}, r"strides=\(2, 2\)"),
        ({"filters": [4, 4], "kernel_size": [1, 3, 1]}, r"kernel_size=\[1, 3, 1\]"),
        ({"kernel_size": 0}, "kernel_size=0"),
        ({"padding": "full"}, "padding='full'"),
        ({"padding": -1}, "padding=-1"),
        ({"groups": 4}, "groups=4"),
        ({"groups": 3}, "groups=3"),
        ({"depthwise": True}, "filters=4"),
        ({"strides": 2, "dilation_rate": 2}, "dilation_rate"),
        ({"activation": "rectify"}, "rectify"),
        ({"repeats": 0}, "repeats=0"),
        ({"max_pool": 3}, "max_pool=3"),
        ({"momentum": 2}, "momentum=2"),
        ({"epsilon": -1}, "epsilon=-1"),
        ({"shortcut": True, "padding": "valid"}, "shortcut"),
        ({"kernel_size": 11, "padding": "valid"}, "size 11"),
        ({"kernel_initializer": "random"}, "random"),
    ],
    ids=str,
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        kf.FusedConvBNReLUBlock(**{"filters": 4} | arguments).build(SHAPE)
