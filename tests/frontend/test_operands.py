"""Operands, arguments and shared state that a pattern could overlook."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, check_fused, model_of, results
from helpers import normal
from keras import layers, ops
from samples import conv_norm

import keras_fused as kf

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")


def norm(x, **kwargs):
    return layers.BatchNormalization(momentum=0.5)(x, **kwargs)


def constant(shape=(4, 6, 6, 8)):
    return normal(shape, "float64", seed=3)


@pytest.mark.parametrize(
    "network",
    [
        lambda x: layers.Add()([norm(x), x, constant()]),
        lambda x: layers.Add()([norm(x), constant()]),
        lambda x: ops.add(x2=norm(x), x1=constant((8,))),
        lambda x: layers.Multiply()([ops.silu(norm(x)), x, constant()]),
        lambda x: kf.ShuffleChannel(2)(ops.concatenate([norm(x), constant(), x], -1)),
        lambda x: layers.ReLU()(inputs=layers.BatchNormalization()(inputs=x)),
        lambda x: norm(x) + norm(x)[:, :1],
        lambda x: (y := norm(x)) + y,
    ],
)
def test_operands(network):
    x = keras.Input(batch_shape=(4, 6, 6, 8))
    check_fused(keras.Model(x, network(x)))


@pytest.mark.parametrize("value", [True, False, None])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv2D(8, 1),
        lambda: layers.ZeroPadding2D(),
        lambda: layers.ReLU(),
        lambda: layers.Dropout(0.0),
        lambda: layers.Lambda(ops.tanh),
        lambda: model_of(conv_norm),
    ],
)
def test_a_training_argument_on_any_layer(make, value):
    check_fused(model_of(lambda x: norm(make()(conv_norm(x), training=value))))


def test_a_batch_norm_in_a_region_and_in_a_nested_model():
    shared = layers.BatchNormalization(momentum=0.5)

    def network(x):
        long = conv_norm(ops.relu(conv_norm(ops.relu(shared(x + 4)))))
        nested = keras.Sequential([shared])(x * x + 9)
        return long + layers.TimeDistributed(layers.TimeDistributed(layers.ReLU()))(nested)

    check_fused(model_of(network))


def test_statistics_that_a_layer_reads_between_two_blocks():
    shared = layers.BatchNormalization(momentum=0.5)

    def network(x):
        long = conv_norm(ops.relu(conv_norm(ops.relu(shared(x + 4)))))
        return long * layers.Lambda(lambda y: y + shared.moving_mean)(ops.tanh(x))

    check_fused(model_of(network))


@pytest.mark.parametrize("other", [(1, 5, 5, 8), (4, 1, 1, 8), (4, 5, 1, 8), (4, 5, 5, 8)])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_sum_that_broadcasts_at_run_time(other, known, first):
    shapes = [(4, 5, 5, 8), other][:: -1 if first else 1]
    inputs = [keras.Input((*shape[1:3], 8) if known else (None, None, 8)) for shape in shapes]
    model = keras.Model(inputs, ops.relu(layers.Add()([norm(inputs[0]), inputs[1]])))
    x = [normal(shape, "float64") for shape in shapes]

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ops.square(model(x, training=True))
        return [y, *tape.gradient(y, x)]

    stock = gradients(x)
    kf.fuse(model)
    specs = [tf.TensorSpec(each.shape, "float64") for each in inputs]
    assert_same([y.numpy() for y in tf.function(gradients, [specs])(x)], stock)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("size", [1, 3])
def test_a_bias_that_is_not_finite(value, size):
    model = model_of(lambda x: conv_norm(x, 8, size, use_bias=True))
    model.layers[1].bias.assign([value, *[0.0] * 7])
    x = batch_for(model)
    stock, ours = results(model, x, True), results(kf.fuse(model), x, True)
    for index in (0, 3, -2, -1):  # the output, the bias's gradient and the moving statistics
        np.testing.assert_array_equal(np.isfinite(ours[index]), np.isfinite(stock[index]))
    assert np.isnan(ours[0][0])
