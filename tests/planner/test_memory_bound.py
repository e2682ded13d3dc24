"""Concatenations, splits, sums, pools, upsampling, dropout and gates inside a region."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import (
    assert_as_accurate,
    assert_same,
    batch_for,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    results,
)
from helpers import f64, normal
from keras import layers, ops
from kernel_calls import UNIT
from samples import conv_norm
from small_networks import NETWORKS, conv_block, dense_block, excited, norm

import keras_fused as kf

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")

TOLERANCES = {"activation_first": 1e-7}  # TensorFlow rounds a leaky ReLU's slope to float32


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_one_region(name):
    network, kernels = NETWORKS[name]
    model = model_of(network, (6, 8, 8))
    report = check_fused(model, tolerance=TOLERANCES.get(name, 1e-9))
    assert len(report.fused) == 1
    assert not report.left
    assert kernels <= kernels_of(model, batch_for(model), backward=True)


@pytest.mark.parametrize("name", NETWORKS)
def test_under_xla(name):
    model = model_of(NETWORKS[name][0], (6, 8, 8))
    x = batch_for(model)
    # XLA draws other masks. Otherwise it is the worse reference, since on a GPU it errs by 1e-9.
    draws = any(isinstance(layer, layers.Dropout) for layer in model.layers)
    stock = results(model, x, True, jit=True if draws else None)
    assert_same(results(kf.fuse(model), x, True, jit=True), stock, TOLERANCES.get(name, 1e-9))


@pytest.mark.parametrize(
    ("policy", "training"),
    [
        ("mixed_bfloat16", True),
        ("mixed_float16", False),
        pytest.param("float32", True, marks=pytest.mark.release),
    ],
)
@pytest.mark.parametrize("name", NETWORKS)
def test_on_the_matrix_kernels(name, policy, training, generation, pretend):
    pretend(xla=training, onednn=False)
    assert_as_accurate(lambda: model_of(NETWORKS[name][0], (6, 8, 8)), policy, training)


@pytest.mark.parametrize("name", ["dense", "u_net", "excited", "pyramid", "scaled"])
def test_a_gradient_that_was_not_expected(name, pretend):
    model = model_of(NETWORKS[name][0], (6, 8, 8))
    stock = results(model, batch_for(model), False)
    pretend(onednn=False, lean=True)
    assert_same(results(kf.fuse(model), batch_for(model), False, jit=False), stock)


@pytest.mark.parametrize("name", ["dense", "u_net", "excited", "dropped", "random_slopes"])
def test_second_derivatives(name):
    model = model_of(NETWORKS[name][0], (6, 8, 8))
    x, start = batch_for(model), model.get_weights()
    seeds = [(v, v.numpy()) for v in model.variables if "seed" in v.name]

    def penalty_gradient():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = ops.sum(ops.sin(model(x, training=True)))
            penalty = ops.sum(ops.square(inner.gradient(y, x)))
        found = outer.gradient(penalty, model.trainable_weights, unconnected_gradients="zero")
        model.set_weights(start)
        for variable, value in seeds:
            variable.assign(value)
        return [each.numpy() for each in found]

    stock = penalty_gradient()
    kf.fuse(model)
    assert_same(penalty_gradient(), stock, 1e-7)


def test_each_part_of_a_dense_block_is_measured_once():
    model = kf.fuse(model_of(lambda x: ops.relu(norm(dense_block(conv_block(x), 4))), (6, 8, 8)))
    model.compile(jit_compile=False)
    plan = kf.fusion_report(model).plan
    # The first block and four bottlenecks. Each part is measured as it is written.
    assert plan.count("Statistics(") == 1 + 4
    (kept,) = (line for line in plan.splitlines() if "keeps" in line)
    written = [line for line in plan.splitlines() if "= Activate(" in line and "into=" in line]
    tensors = [re.search(r"(\w+):\S+ = ", line)[1] for line in written]
    assert [name for name in tensors if name in kept.replace(",", "").split()] == tensors[3:4]


def plan_of(network):
    model = kf.fuse(model_of(network, (6, 8, 8)))
    model.compile(jit_compile=False)
    return kf.fusion_report(model).plan


def test_a_sum_is_measured_as_it_is_written():
    plan = plan_of(NETWORKS["shared_moments"][0])
    assert (plan.count("Statistics("), plan.count("rescaled(")) == (2, 2)


def test_a_gate_costs_no_pass_of_its_own(generation):
    keras.config.set_dtype_policy("mixed_bfloat16")
    keras.config.set_floatx("float32")

    def network(x):
        y = ops.silu(norm(layers.DepthwiseConv2D(3, padding="same")(conv_block(x, 48))))
        return conv_norm(excited(y), 16)

    plan = plan_of(network)
    assert "Activate(" not in plan
    assert "Gather(" not in plan
    assert_as_accurate(lambda: model_of(network, (6, 8, 8)), "mixed_bfloat16", True)


class DropPath(layers.Layer):
    """Stochastic depth, as it is written by hand. The mask is a weight here, to repeat itself."""

    def build(self, shape):
        self.noise = self.add_weight((4, 1, 1, 1), "random_normal", trainable=False)

    def call(self, x):
        return x / 0.75 * ops.cast(self.noise[: ops.shape(x)[0]] > 0, x.dtype)


def test_a_mask_over_the_samples():
    x = keras.Input((6, 8, 8), 4)
    y = conv_block(x)
    model = keras.Model(x, norm(y + DropPath()(conv_block(y))))
    assert "scale" in patterns(check_fused(model))[0]


POOLS = {
    "line": ((9, 8), lambda: layers.MaxPooling1D(3)),
    "leftover pixels": ((7, 5, 8), lambda: layers.AveragePooling2D((2, 3))),
    "same": ((6, 8, 8), lambda: layers.AveragePooling2D((3, 2), padding="same")),
    "unknown size": ((None, None, 8), lambda: layers.AveragePooling2D(2)),
    "upsampled line": ((5, 8), lambda: layers.UpSampling1D(3)),
    "upsampled volume": ((2, 3, 2, 8), lambda: layers.UpSampling3D((2, 1, 3))),
    "upsampled unknown size": ((None, None, 8), lambda: layers.UpSampling2D((1, 2))),
}


@pytest.mark.parametrize("name", POOLS)
def test_cells(name):
    shape, make = POOLS[name]
    model = model_of(lambda x: norm(make()(ops.silu(norm(x)))), shape)
    assert len(check_fused(model).fused) == 1
    assert "Pool" in kernels_of(model, batch_for(model), backward=True)


@pytest.mark.parametrize("kind", [layers.MaxPooling3D, layers.AveragePooling3D])
def test_pools_of_volumes(kind):
    """TensorFlow has them in float32 alone."""
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")
    model = model_of(lambda x: norm(kind((2, 3, 2))(ops.silu(norm(x)))), (5, 6, 4, 8))
    assert len(check_fused(model, tolerance=1e-3).fused) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.AveragePooling2D(4, padding="same"),
        lambda: layers.AveragePooling2D(2, 1),
        lambda: layers.UpSampling2D(9),
        lambda: layers.UpSampling2D(interpolation="bilinear"),
        lambda: layers.Dropout(1.0),
        lambda: lambda x: x + 0.5,
        lambda: lambda x: 2.0 / (x + 3),
        lambda: lambda x: x * np.linspace(1, 2, 8)[:, None],
        lambda: lambda x: ops.concatenate([x, x], 1),
        lambda: lambda x: ops.split(x, 2, -1)[0],
        lambda: lambda x: x * ops.mean(x, (0, 1, 2), keepdims=True),
        lambda: lambda x: x * ops.mean(x, (2, 3), keepdims=True),
    ],
)
def test_what_is_no_memory_bound_op(make):
    model = model_of(lambda x: norm(make()(ops.silu(norm(x)))), (6, 8, 8))
    assert patterns(check_fused(model)) == ["batch norm, activation", "batch norm"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dropout(0.3),
        lambda: layers.Dropout(0.5, (None, 1, 1, 1), seed=2**31 + 5),
        lambda: layers.Dropout(0.5, (1, 6, 1, None)),
        lambda: layers.SpatialDropout2D(0.25),
    ],
)
def test_dropout_draws_the_stock_mask(make):
    model = model_of(lambda x: make()(ops.silu(conv_norm(x))))
    assert patterns(check_fused(model)) == ["convolution, batch norm, activation, dropout"]


def test_a_dropout_that_is_called_twice():
    def network(x):
        dropout = layers.Dropout(0.5)
        return norm(dropout(conv_block(x)) + dropout(ops.sin(x)) + dropout(conv_block(x)))

    check_fused(model_of(network))


def test_dropout_moves_on_with_each_step_of_fit():
    weights, x = [], np.random.normal(size=(10, 6, 8, 8))
    for change in (lambda model: model, kf.fuse):
        keras.utils.set_random_seed(0)
        model = change(model_of(NETWORKS["dropped"][0], (6, 8, 8)))
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        model.fit(x, np.ones((10, 6, 8, 16)), 4, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_same(*weights, 1e-6)


def test_what_is_dropped_may_be_nan():
    model = kf.fuse(model_of(lambda x: layers.Dropout(0.5)(norm(x))))
    y = model(tf.fill((4, 6, 6, 8), np.float64("nan")), training=True).numpy()
    assert 0.4 < np.mean(y == 0) < 0.6
    assert np.all(np.isnan(y) | (y == 0))


def test_channels_first():
    def network(x):
        first = {"data_format": "channels_first"}
        a, b = ops.split(ops.silu(norm(x, axis=1)), 2, 1)
        y = norm(layers.Concatenate(1)([b, a + b, x]), axis=1)
        gate = layers.Dense(32, "sigmoid")(layers.GlobalAveragePooling2D(**first)(y))
        y = layers.UpSampling2D(**first)(y * layers.Reshape((32, 1, 1))(gate))
        return layers.GlobalAveragePooling2D(**first)(norm(y, axis=1))

    assert len(check_fused(model_of(network, (16, 3, 5))).fused) == 1


def test_an_empty_batch():
    def network(x):
        x = layers.AveragePooling2D(2)(excited(ops.relu(norm(dense_block(conv_block(x), 2)))))
        return layers.GlobalAveragePooling2D()(norm(layers.Dropout(0.5)(x)))

    model = kf.fuse(model_of(network, (6, 8, 8)))
    with tf.GradientTape() as tape:
        y = model(batch_for(model, 0), training=True)
    assert y.shape == (0, 24)
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    assert not np.any([np.any(g) for g in tape.gradient(y, [each.gamma for each in norms])])


@pytest.mark.parametrize("own", [True, False])
def test_a_last_sigmoid_keeps_its_logits_for_the_loss(own):
    def network(x):
        if own:
            return layers.Conv2D(1, 1, activation="sigmoid")(conv_block(x))
        return layers.Activation("sigmoid")(conv_norm(x, 1))

    model = model_of(network)
    model.layers[-1 if own else -2].weights[1].assign([100.0])
    x = batch_for(model)

    def loss():
        y = model(x, training=True)
        return float(ops.mean(keras.losses.binary_crossentropy(ops.zeros_like(y), y)))

    stock = loss()
    assert stock > 50  # from probabilities, it would be clipped at 16
    assert kernels_of(kf.fuse(model), x)
    assert loss() == pytest.approx(stock)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_a_dense_blocks_correction_survives_rounding(policy):
    """With this many rows, it is smaller than the last bit of the gradient that it is added to."""

    def network(x):
        for _ in range(3):
            x = layers.Concatenate()([x, layers.Conv2D(8, 1, use_bias=False)(ops.silu(norm(x)))])
        return ops.silu(norm(x))

    def kernel_gradients(policy, prepare):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        model = prepare(model_of(network, x.shape[1:]))
        found = results(model, tf.cast(x, model.input.dtype), True)[1:]
        return [f64(each) for each in found if len(each.shape) == 4 and each.shape[0] == 1]

    keras.config.set_floatx("float32")
    x = normal((64, 64, 64, 8), "bfloat16")
    pairs = kernel_gradients(policy, kf.fuse), kernel_gradients("float32", lambda model: model)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(*pairs, strict=True)]
    assert len(errors) == 3
    assert max(errors) < 4 * UNIT[policy.removeprefix("mixed_")]
