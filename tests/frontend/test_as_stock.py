"""Cases in which a kernel's natural result is not quite that of the stock layers."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, kernels_of, model_of, patterns, results
from helpers import f64, normal
from keras import layers, ops
from samples import conv_norm
from tensorflow.python.framework.func_graph import FuncGraph

import keras_fused as kf
from keras_fused import runtime


def stopped_norm(x):
    h = layers.Dense(8)(x) + x
    return h + ops.stop_gradient(layers.LayerNormalization(name="norm")(h))


def stopped_group_norm(x):
    h = layers.Conv2D(8, 1)(x)
    y = layers.Conv2D(8, 3, padding="same")(layers.GroupNormalization(2, name="norm")(h))
    return h + ops.cast(y > 0, h.dtype)


def stopped_pair(x):
    y, total = kf.FusedLayerNorm(name="norm")([layers.Dense(8)(x), x])
    return total + ops.stop_gradient(y)


@pytest.mark.parametrize("network", [stopped_norm, stopped_group_norm, stopped_pair])
@pytest.mark.usefixtures("float64")
def test_a_weight_that_the_loss_ignores_has_no_gradient(network, jit):
    model = model_of(lambda x: conv_norm(network(x)))
    x, norm = batch_for(model), model.get_layer("norm")
    with kf.kernels("reference"):
        stock = results(model, x, True)
    kf.fuse(model)
    assert {"LayerNorm", "GroupNorm"} & kernels_of(model, x)
    for mode in (None, jit):
        assert_same(results(model, x, True, mode), stock)
    before = norm.get_weights()
    model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5), "mse", jit_compile=jit)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        model.fit(x, x, verbose=0)
    assert_same(norm.get_weights(), before, 0)


@pytest.mark.usefixtures("float64")
def test_each_gradient_of_one_tape_has_its_own_reach():
    norm = kf.FusedLayerNorm()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := normal((3, 8), "float64"))
        y, total = norm([x, x])
    found = [tape.gradient(each, norm.trainable_weights[0].value) for each in (y, total, y, total)]
    assert [each is None for each in found] == [False, True, False, True]


@pytest.mark.parametrize("kind", [layers.BatchNormalization, layers.LayerNormalization])
@pytest.mark.usefixtures("float64")
def test_a_tape_around_a_function(kind, jit):
    model = model_of(lambda x: layers.Dropout(0.5)(ops.relu(kind()(layers.Conv2D(8, 3)(x)))))
    x, state = batch_for(model), [variable.numpy() for variable in model.variables]

    def gradients():
        for variable, value in zip(model.variables, state, strict=True):
            variable.assign(value)
        function = tf.function(lambda x: model(x, training=True), jit_compile=jit)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(function(x)))
        return list(map(f64, tape.gradient(loss, model.trainable_weights)))

    stock = gradients()
    kf.fuse(model)
    assert_same(gradients(), stock)


@pytest.mark.parametrize("make", [lambda: layers.Dropout(0.5), kf.RReLU])
@pytest.mark.usefixtures("float64")
def test_draws_before_a_sum_that_broadcasts_a_batch_of_one(make, jit):
    inputs = [keras.Input((4, 4, 8)) for _ in range(2)]
    model = keras.Model(inputs, conv_norm(make()(conv_norm(inputs[0])) + conv_norm(inputs[1])))
    state = [variable.numpy() for variable in model.variables]

    def output():
        for variable, value in zip(model.variables, state, strict=True):
            variable.assign(value)
        signature = [tf.TensorSpec((None, 4, 4, 8), "float64")] * 2
        function = tf.function(lambda *x: model(list(x), training=True), signature, jit_compile=jit)
        return [f64(function(*(normal((n, 4, 4, 8), "float64") for n in (1, 3))))]

    stock = output()
    assert len(patterns(kf.fusion_report(kf.fuse(model)))) == 2
    assert_same(output(), stock)


def test_compiling_again_and_again_leaves_no_graph_behind():
    def graphs_after_a_fit():
        model = kf.fuse(model_of(lambda x: stopped_pair(ops.relu(conv_norm(x))) + conv_norm(x)))
        model.get_layer("norm").trainable = False
        model.compile("sgd", "mse", jit_compile=False)
        model.train_on_batch(x := batch_for(model), x)
        del model
        keras.backend.clear_session()
        gc.collect()
        return sum(isinstance(each, FuncGraph) for each in gc.get_objects())

    counts = [graphs_after_a_fit() for _ in range(4)]
    assert counts[-1] <= counts[1]


@pytest.mark.usefixtures("generation")
def test_nvidias_switch_turns_tf32_off(monkeypatch):
    model = kf.fuse(model_of(lambda x: conv_norm(ops.relu(conv_norm(x)), 8, 3)))
    rounding = {"GemmWgrad", "ConvFprop"}
    assert rounding <= kernels_of(model, batch_for(model), backward=True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not runtime.current_target(True).tf32
    assert not rounding & kernels_of(model, batch_for(model), backward=True)


def test_a_check_for_nan_finds_none_in_a_dense_block():
    def network(x):
        x = conv_norm(x)
        for _ in range(3):
            x = layers.Concatenate()(
                [x, layers.Conv2D(8, 1)(ops.relu(layers.BatchNormalization()(x)))]
            )
        return conv_norm(layers.UpSampling2D()(x))

    model = kf.fuse(model_of(network))
    x = batch_for(model)
    stock = results(model, x, True)
    for width in (8, 16, 32, 64):  # which leaves NaN in the memory that is handed out next
        _ = [tf.fill((4, 6, 6, width), np.nan) for _ in range(20)]
    del _
    tf.debugging.enable_check_numerics()
    try:
        assert_same(results(model, x, True), stock, 0)
    finally:
        tf.debugging.disable_check_numerics()
