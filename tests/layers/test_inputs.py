"""What the layers and ops take, and what they refuse."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import results
from helpers import assert_close, normal
from samples import randomize

import keras_fused as kf

LAYERS = [
    lambda: kf.Clip(0, 1),
    kf.RReLU,
    kf.SwiGLU,
    lambda: kf.ShuffleChannel(2),
    lambda: kf.SwiGLUFeedForward(4),
    kf.FusedBatchNormReLU,
    lambda: kf.FusedBNReLUConv(4),
    lambda: kf.FusedConvBNReLUBlock(4),
]


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("make", LAYERS)
def test_a_missing_or_surplus_input_is_named(make, built):
    layer, x = make(), normal((2, 4, 4, 4))
    if built:
        layer(x)
    for inputs, shown in [(None, "None"), ([x, None], "None"), ([x] * 3, "4, 4"), ({"x": x}, "x")]:
        with pytest.raises(ValueError, match=f"`{layer.name}`.*Received: inputs=.*{shown}"):
            layer(inputs)
    assert layer.built or not built


OPTIONS = [
    {"depthwise": True},
    {"use_bias": True},
    {"groups": 2},
    {"strides": 2},
    {"dilation_rate": 2},
    {"kernel_size": 1},
    {"padding": ((1, 0), (2, 1))},
    {"activation": "tanh"},
    {"data_format": "channels_first"},
    {"center": False, "scale": False},
]
EXCLUSIVE = [{"depthwise", "groups"}, {"strides", "dilation_rate"}]


@pytest.mark.usefixtures("float64")
@pytest.mark.release
@pytest.mark.parametrize("kind", [kf.FusedBNReLUConv, kf.FusedConvBNReLUBlock])
def test_every_pair_of_options(kind):
    x = normal((2, 4, 4, 4), "float64")
    for first, second in itertools.combinations(OPTIONS, 2):
        if {*first, *second} not in EXCLUSIVE:
            layer = kind(8, **first, **second)
            assert layer(keras.Input(x.shape[1:])).shape[1:] == layer(x).shape[1:]
            randomize(layer)
            ours = results(layer, x, True)
            with kf.kernels("reference"):
                assert_close(ours, results(layer, x, True), 1e-8)


def dconv(x, grad, **more):
    vectors = {f"bn1_{name}": np.ones(4) for name in ("mean", "inv_std", "gamma", "beta")}
    return kf.ops.fused_dconv_drelu_dbn(
        grad, np.ones((1, 1, 4, 4)), bn1_input=x, **vectors, **more
    )[:4]


@pytest.mark.parametrize(
    "op",
    [
        dconv,
        lambda x, other: dconv(x, x, grad_output_add=other, fuse_add=True),
        lambda x, other: kf.ops.fused_scale_bias_add_relu(x, np.ones(4), np.ones(4), other),
        lambda x, other: kf.ops.swiglu(x, other),
    ],
)
@pytest.mark.parametrize("wrong", [(1, 2, 2, 4), (1, 4, 4, 4)])
def test_shapes_that_disagree_only_at_run_time(op, wrong, jit, mode):
    spec = tf.TensorSpec((None, None, None, 4))
    function = tf.function(op, [spec, spec], jit_compile=jit)
    function(tf.ones((2, 4, 4, 4)), tf.ones((2, 4, 4, 4)))
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError)) as error:
        function(tf.ones((2, 4, 4, 4)), tf.ones(wrong))
    for shape in ((2, 4, 4, 4), wrong):
        assert ",".join(map(str, shape)) in str(error.value).replace(" ", "")
