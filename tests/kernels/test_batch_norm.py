"""FusedBatchNormReLU and FusedBNReLUConv."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_accurate, assert_close, f64, normal, with_gradients
from keras import layers
from samples import randomize
from twin import POLICIES

import keras_fused as kf


def results(model, inputs, training):
    variables = [weight.value for weight in model.trainable_weights]
    found = with_gradients(lambda *x: model(list(x), training=training), inputs, None, variables)
    return found + model.get_weights()


def assert_same(fused, stock, shapes, training):
    keras.config.set_dtype_policy("float64")
    models = []
    for function in (fused, stock):
        inputs = [keras.Input(shape[1:]) for shape in shapes]
        models.append(keras.Model(inputs, function(*inputs)))
    randomize(models[1])
    models[0].set_weights(models[1].get_weights())
    inputs = [normal(shape, "float64", seed) for seed, shape in enumerate(shapes)]
    assert_close(*(results(model, inputs, training) for model in models))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((20, 7), -1), ((4, 18, 5), 1), ((2, 3, 4, 2, 33), -1)]
)
@pytest.mark.parametrize("activation", ["relu", "silu", "elu"])
def test_equals_stock_layers(activation, shape, axis, residual, training, mode):
    def fused(*inputs):
        return kf.FusedBatchNormReLU(axis, activation, 0.8)(list(inputs) if residual else inputs[0])

    def stock(x, *others):
        return layers.Activation(activation)(sum(others, layers.BatchNormalization(axis, 0.8)(x)))

    assert_same(fused, stock, [shape] * (1 + residual), training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("use_bias", [False, True])
def test_pre_activation_equals_stock_layers(use_bias, training, mode):
    def stock(x):
        x = layers.ReLU()(layers.BatchNormalization()(x))
        return layers.Conv2D(5, 3, 2, "same", use_bias=use_bias)(x)

    assert_same(
        lambda x: kf.FusedBNReLUConv(5, 3, 2, use_bias=use_bias)(x), stock, [(3, 7, 8, 4)], training
    )


@pytest.mark.parametrize("channels", [1, 7, 58, 64, 1031])
def test_accuracy_at_any_width(channels, dtype):
    x = normal((300, channels), dtype) + 1

    def run(layer, x):
        layer(x)
        variables = [weight.value for weight in layer.trainable_weights]
        return with_gradients(lambda x: layer(x, training=True), [x], None, variables)

    policy = POLICIES.get(dtype, dtype)
    ours = run(kf.FusedBatchNormReLU(activation=None, dtype=policy), x)
    exact = run(layers.BatchNormalization(dtype="float64"), tf.cast(x, "float64"))
    for a, b, c in zip(ours, exact, run(layers.BatchNormalization(dtype=policy), x), strict=True):
        assert_accurate(a, b, dtype, c)


def test_variance_beside_a_large_mean(mode):
    layer = kf.FusedBatchNormReLU(momentum=0)
    layer(normal((100_000, 8)) * 0.01 + 1000, training=True)
    np.testing.assert_allclose(layer.norm.moving_variance, 1e-4, rtol=0.01)


def test_the_variance_is_biased(mode):
    layer = kf.FusedBatchNormReLU(momentum=0.5)
    layer(tf.constant([[1.0], [2], [3], [4]]), training=True)
    assert_close(layer.get_weights()[2:], [np.array([1.25]), np.array([1.125])], 1e-7)


@pytest.mark.parametrize("rows", [1, 37])
def test_a_constant_channel_gives_beta(rows, dtype):
    layer = kf.FusedBatchNormReLU(beta_initializer=keras.initializers.Constant(0.5), dtype=dtype)
    x = tf.cast(tf.fill((rows, 8), 123.456), dtype)
    out, grad = with_gradients(lambda x: layer(x, training=True), [x])
    np.testing.assert_array_equal(f64(out), 0.5)
    assert np.isfinite(f64(grad)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "silu", "hard_silu", None])
def test_nan_and_infinity(activation, bad, mode):
    x = tf.constant([[bad, 1.0], [-bad, 2.0], [1, 4]])
    layer = kf.FusedBatchNormReLU(activation=activation)
    expected = keras.activations.get(activation)(x / np.sqrt(1.001)).numpy()
    expected[np.isnan(x)] = np.nan
    np.testing.assert_allclose(layer(x), expected, rtol=1e-5)
    assert (np.isnan(layer(x, training=True)) == [True, False]).all()
    _, grad = with_gradients(
        lambda x: layer(x, training=True), [normal((9, 2))], lambda out: out * bad
    )
    assert not np.isfinite(grad).any()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0, 4), (3, 0)])
def test_empty(shape, mode):
    layer = kf.FusedBatchNormReLU()
    layer.build(shape)
    before = layer.get_weights()
    variables = [weight.value for weight in layer.trainable_weights]
    out, grad, *grads = with_gradients(
        lambda x: layer(x, training=True), [tf.zeros(shape)], None, variables
    )
    assert out.shape == grad.shape == shape
    assert not np.any(grads)
    assert_close(layer.get_weights(), before, 0)


def test_masks(mode):
    x = normal((3, 4, 5, 6)) * tf.cast(normal((3, 4, 5, 1), seed=1) > 0, "float32")
    masked = layers.Masking()(x)
    for layer in (
        kf.SwiGLU(),
        kf.RReLU(),
        kf.Clip(0, 1),
        kf.ShuffleChannel(2),
        kf.FusedBatchNormReLU(),
    ):
        np.testing.assert_array_equal(layer(masked)._keras_mask, masked._keras_mask)
    stock = layers.BatchNormalization()
    expected = tf.nn.relu(stock(masked, training=True))
    assert_close(kf.FusedBatchNormReLU()(masked, training=True), expected, 1e-6)
    for layer in (kf.FusedConvBNReLUBlock(2), kf.FusedBNReLUConv(2)):
        assert getattr(layer(masked, training=True), "_keras_mask", None) is None
    assert_close(layer.norm.get_weights(), stock.get_weights(), 1e-6)


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(2, 4\)"):
        kf.FusedBatchNormReLU()([tf.zeros((2, 3)), tf.zeros((2, 4))])
    with pytest.raises(ValueError, match="axis=3"):
        kf.FusedBatchNormReLU(3).build((2, 3))
    with pytest.raises(ValueError, match=r"\(2, None\)"):
        kf.FusedBatchNormReLU().build((2, None))
    with pytest.raises(ValueError, match=r"\(2, 3\)"):
        kf.FusedBNReLUConv(4).build((2, 3))


@pytest.mark.parametrize("width", [7, 17, 48, 1025, 2051])
def test_passes_that_work_in_place(width):
    """In a graph on a CPU, a tensor that nothing else reads gives its memory to the output."""
    layer, x = kf.FusedBatchNormReLU(dtype="float64"), normal((37, width), "float64")
    layer.build(x.shape)
    layer.norm.gamma.assign(normal([width], "float64"))

    def run(x):
        return layer(x * 2), with_gradients(lambda x: 3 * layer(x * 2, training=True), [x])

    layer.norm.momentum = 1
    with kf.kernels("reference"):
        expected = run(x)
    assert_close(tf.function(run)(x), expected)
