"""The convolution layers in 1D and 3D."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import HAS_GPU, assert_close, graph_ops, kernels_in, normal, with_gradients
from keras import layers
from samples import randomize
from twin import compare_with_stock, make_block

import keras_fused as kf

LINE, VOLUME = (4, 21, 6), (3, 5, 6, 7, 6)
STAGE = {"filters": [4, 4, 12], "kernel_size": [1, 3, 1], "strides": [1, 2, 1], "repeats": 2}
BLOCKS = {
    "line": (LINE, {"filters": 7, "kernel_size": (4,), "use_bias": True}),
    "line_stage": (LINE, STAGE | {"shortcut": True, "max_pool": (3, 2)}),
    "line_padded": (LINE, {"filters": 5, "padding": ((3, 1),), "max_pool": (2, 2, 1)}),
    "line_dilated": (LINE, {"filters": [6, 6], "dilation_rate": [1, 3], "activation": "silu"}),
    "line_depthwise": (LINE, {"filters": [12, 4], "depthwise": [True, False], "strides": 2}),
    "volume": (VOLUME, {"filters": 7, "kernel_size": (1, 3, 2), "strides": (2, 1, 2)}),
    "volume_stage": (VOLUME, STAGE | {"shortcut": True}),
    "volume_padded": (VOLUME, {"filters": 4, "padding": (0, (2, 1), 1), "activation": "gelu"}),
    "volume_grouped": (VOLUME, {"filters": [6, 6], "groups": [1, 3]}),
}


def train_step(layer):
    variables = [weight.value for weight in layer.trainable_weights]
    return lambda x: with_gradients(lambda x: layer(x, training=True), [x], tf.sin, variables)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_equals_stock_layers(name, training, mode):
    shape, arguments = BLOCKS[name]
    block = make_block("float64", shape, **arguments)
    compare_with_stock(block, normal(shape, "float64"), "float64", training)


def test_a_pool_in_3d(mode):
    """TensorFlow has none in float64."""
    pooled = make_block("float32", VOLUME, 4, max_pool=((2, 3, 2), 2))
    plain = keras.Sequential(
        [make_block("float32", VOLUME, 4), layers.MaxPooling3D((2, 3, 2), 2, "same")]
    )
    plain.build(VOLUME)
    plain.set_weights(pooled.get_weights())
    assert_close(train_step(pooled)(normal(VOLUME)), train_step(plain)(normal(VOLUME)), 1e-5)


@pytest.mark.parametrize("shape", [LINE, VOLUME], ids=["line", "volume"])
def test_a_region_is_one_region_that_compiles_with_unknown_sizes(shape, jit):
    unknown = (*[None] * (len(shape) - 1), 6)
    block = make_block("float64", unknown, [4, 6], strides=2)
    step = tf.function(train_step(block), [tf.TensorSpec(unknown, "float64")], jit_compile=jit)
    with kf.kernels("reference"):
        expected = train_step(block)(x := normal(shape, "float64"))
    assert_close(step(x), expected)
    nodes = graph_ops(tf.function(train_step(block)), x)
    backward = [node for node in nodes if "fused_dconv_drelu_dbn" in node.name]
    assert kernels_in(backward) == {"NormalizeSums", "NormalizeGrad"}
    assert any("BackpropFilter" in node.op for node in backward)


cudnn_refuses = pytest.mark.xfail(
    HAS_GPU,
    reason="TensorFlow hands cuDNN the empty batch, for the gradient of a 3D kernel",
    raises=tf.errors.UnknownError,
)


@pytest.mark.parametrize(
    "shape", [LINE, pytest.param(VOLUME, marks=cudnn_refuses)], ids=["line", "volume"]
)
def test_an_empty_batch(shape):
    block = make_block("float32", shape, [4, 6], max_pool=(2, 2))
    before, spec = block.get_weights(), tf.TensorSpec((None, *shape[1:]))
    out, *grads = tf.function(train_step(block), [spec])(tf.zeros((0, *shape[1:])))
    assert out.shape == block.compute_output_shape((0, *shape[1:]))
    assert not any(np.any(each) for each in grads)
    assert_close(block.get_weights(), before, 0)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("shape", "conv", "arguments"),
    [
        (LINE, layers.Conv1D, {"padding": "causal", "dilation_rate": 2}),
        (LINE, layers.Conv1D, {"padding": "causal", "strides": 2}),
        (VOLUME, layers.Conv3D, {"padding": "valid", "strides": (1, 2, 1)}),
    ],
    ids=["causal_dilated", "causal_strided", "volume"],
)
def test_the_pre_activation_unit(shape, conv, arguments, data_format, float64, mode):
    parts = [layers.BatchNormalization(), layers.ReLU(), conv(5, 3, use_bias=False, **arguments)]
    stock = keras.Sequential([keras.Input(shape[1:]), *parts])
    unit = kf.FusedBNReLUConv(5, data_format=data_format, **arguments)
    order = np.arange(len(shape))
    if data_format == "channels_first":
        order = np.insert(order[:-1], 1, order[-1])
    there, back = (layers.Permute(each[1:].tolist()) for each in (order, np.argsort(order)))
    ours = keras.Sequential([keras.Input(shape[1:]), there, unit, back])
    randomize(stock)
    ours.set_weights(stock.get_weights())
    x = normal(shape, "float64")
    assert_close(train_step(ours)(x), train_step(stock)(x))
    assert_close(ours.get_weights(), stock.get_weights())


@pytest.mark.parametrize("kind", [kf.FusedConvBNReLUBlock, kf.FusedBNReLUConv])
@pytest.mark.parametrize("shape", [LINE, VOLUME], ids=["line", "volume"])
def test_a_config_keeps_the_rank_open_until_it_is_known(kind, shape):
    def copy(layer):
        return kind.from_config(json.loads(json.dumps(layer.get_config())))

    layer, expected = copy(kind(8, 3, 2, 1)), (shape[0], *(-(-n // 2) for n in shape[1:-1]), 8)
    assert layer(normal(shape)).shape == expected
    assert copy(layer)(normal(shape)).shape == expected
    with pytest.raises(ValueError, match=f"is for a {len(shape) - 2}D input"):
        copy(layer).build((2, 8, 8, 6))


def test_an_edited_config_keeps_its_tuple():
    config = kf.FusedConvBNReLUBlock(4).get_config() | {"kernel_size": [(1, 3)]}
    block = kf.FusedConvBNReLUBlock(**config)
    block.build((2, 8, 8, 6))
    assert block.convs[0].kernel_size == (1, 3)


def test_a_tuple_of_three_still_means_three_convolutions_in_2d():
    block = kf.FusedConvBNReLUBlock([4, 4, 4], (1, 3, 1))
    block.build((2, 8, 8, 6))
    assert [conv.kernel_size for conv in block.convs] == [(1, 1), (3, 3), (1, 1)]


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((4, 6), {}, r"shape \(4, 6\)"),
        ((1, 2, 2, 2, 2, 6), {}, "rank 3, 4 or 5"),
        (LINE, {"kernel_size": (3, 3)}, r"kernel_size=\(3, 3\)"),
        (VOLUME, {"strides": (2, 2)}, r"strides=\(2, 2\)"),
        (VOLUME, {"kernel_size": (3, 3, 3), "strides": (2,)}, r"strides=\(2,\)"),
        (VOLUME, {"kernel_size": (3, 3, 3, 3)}, r"kernel_size=\(3, 3, 3, 3\)"),
        (VOLUME, {"max_pool": ((2, 2), 2)}, r"max_pool's size=\(2, 2\)"),
        (VOLUME, {"padding": "causal"}, "padding='causal'"),
        (LINE, {"max_pool": (2, 2, "causal")}, "max_pool='causal'"),
        (VOLUME, {"filters": 6, "depthwise": True}, "depthwise=True"),
        (VOLUME, {"filters": [4, 4, 4], "kernel_size": (1, 3, 3)}, r"kernel_size=\(1, 3, 3\)"),
        (LINE, {"kernel_size": 30, "padding": "valid"}, "size 30"),
    ],
    ids=str,
)
def test_bad_arguments(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        kf.FusedConvBNReLUBlock(**{"filters": 4} | arguments).build(shape)
