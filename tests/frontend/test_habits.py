"""What users do with a model still works, before or after `fuse`."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, check_fused, kernels_of, model_of, patterns, results
from helpers import assert_close, graph_ops, kernels_in, normal
from keras import layers, ops
from processes import python
from samples import conv_norm

import keras_fused as kf
from keras_fused.bench.kits import stock_swiglu

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")


def classifier(**conv_options):
    keras.backend.clear_session(free_memory=False)
    keras.config.set_dtype_policy("float64")
    keras.utils.set_random_seed(0)

    def network(x):
        x = layers.ReLU(name="early")(conv_norm(x, 8, 3, **conv_options))
        y = conv_norm(layers.ReLU(name="inner")(conv_norm(x, 4)), use_bias=True)
        x = layers.ReLU(name="late")(layers.Add()([x, y]))
        return layers.Dense(3)(layers.GlobalAveragePooling2D()(x))

    return model_of(network)


def fit(model, jit=False, **kwargs):
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit)
    x, y = normal((10, 6, 6, 8), "float64"), normal((10, 3), "float64")
    return model.fit(x, y, 4, 2, verbose=0, shuffle=False, **kwargs).history["loss"]


def assert_train_alike(stock, fused, **kwargs):
    assert_close(fit(fused, **kwargs), fit(stock, **kwargs), 1e-6)
    assert_close(fused.get_weights(), stock.get_weights(), 1e-6)


@pytest.mark.release
def test_freezing_and_unfreezing(jit):
    stock, fused = classifier(), kf.fuse(classifier())
    for model in (stock, fused):
        for layer in model.layers:
            layer.trainable = not isinstance(layer, layers.BatchNormalization)
    assert_train_alike(stock, fused, jit=jit)
    for model in (stock, fused):
        for layer in model.layers:
            layer.trainable = layer in model.layers[-6:]
    assert_train_alike(stock, fused, jit=jit)


def test_regularizers_and_constraints():
    options = {"kernel_regularizer": "l2", "kernel_constraint": "non_neg"}
    assert_train_alike(classifier(**options), kf.fuse(classifier(**options)))


def test_steps_that_were_traced_before_are_traced_again():
    model = classifier()
    x = batch_for(model)
    fit(model)
    model.predict(x, verbose=0)
    for change, has_kernels in [(kf.fuse, True), (kf.unfuse, False)]:
        change(model)
        assert model.train_function is model.test_function is model.predict_function is None
        model.make_predict_function()
        nodes = graph_ops(tf.function(lambda x: model.predict_function([(x,)])), x)
        assert bool(kernels_in(nodes)) == has_kernels


def test_models_cut_from_it():
    def grad_cam(model):
        cut = keras.Model(
            model.input, [model.get_layer(n).output for n in ("inner", "late")] + model.outputs
        )
        with tf.GradientTape() as tape:
            *features, logits = cut(batch_for(model))
        return cut, tape.gradient(logits, features)

    model = classifier()
    _, stock = grad_cam(model)
    cut, ours = grad_cam(kf.fuse(model))
    assert_close(ours, stock)
    assert len(check_fused(cut).fused) == 3


def test_nothing_else_about_the_model_changes(tmp_path):
    def described(model, name):
        lines = []
        model.summary(print_fn=lines.append)
        model.save(tmp_path / f"{name}.keras")
        with zipfile.ZipFile(tmp_path / f"{name}.keras") as file:
            saved = json.loads(file.read("config.json")), file.read("model.weights.h5")
        variables = [id(each) for each in model.variables]
        return type(model), model.layers, variables, lines, saved, len(model.losses)

    model = keras.Sequential([keras.Input((6, 6, 8)), classifier(), layers.BatchNormalization()])
    stock = described(model, "stock")
    kf.fuse(model)(normal((2, 6, 6, 8), "float64"))
    assert described(model, "fused") == stock
    assert "call" not in {*vars(kf.unfuse(model)), *vars(model.layers[0])}


@pytest.mark.release
def test_checkpoints_load_without_the_package(tmp_path):
    model, paths = kf.fuse(classifier()), [tmp_path / "a.keras", tmp_path / "a.weights.h5"]
    savers = [
        keras.callbacks.ModelCheckpoint(p, save_weights_only=p.suffix == ".h5") for p in paths
    ]
    fit(model, callbacks=savers)
    x = batch_for(model)
    other = kf.fuse(classifier())
    other.load_weights(paths[1])
    assert_close(other(x), model(x), 0)
    np.save(tmp_path / "x.npy", x)
    script = f"""
import sys, keras, numpy as np
sys.modules["keras_fused"] = None
np.save("{tmp_path}/y.npy", keras.saving.load_model("{paths[0]}")(np.load("{tmp_path}/x.npy")))
"""
    python("-c", script)
    assert_close(np.load(tmp_path / "y.npy"), model(x))


def test_sequential_grows_and_shrinks():
    model = keras.Sequential(
        [keras.Input((6, 6, 8)), layers.Conv2D(8, 1), layers.BatchNormalization()]
    )
    x = normal((4, 6, 6, 8), "float64")
    kf.fuse(model)(x)
    for change in (lambda: model.add(layers.ReLU()), lambda: model.add(layers.Dense(2)), model.pop):
        change()
        with kf.kernels("reference"):
            stock = results(model, x, True)
        assert_same(results(model, x, True), stock)
        assert kernels_of(model, x)


def add_lora(model):
    model.layers[1].enable_lora(2)
    model.layers[1].lora_kernel_b.assign(ops.ones_like(model.layers[1].lora_kernel_b))


@pytest.mark.parametrize(
    "change",
    [
        add_lora,
        lambda model: setattr(model.layers[2], "activity_regularizer", keras.regularizers.L2()),
        lambda model: setattr(model.layers[2], "momentum", 0.1),
        lambda model: setattr(model.layers[2], "scale", False),
        lambda model: setattr(model.layers[7], "use_bias", False),
        lambda model: setattr(model.layers[1], "activation", keras.activations.tanh),
        lambda model: setattr(model.layers[1], "convolution_op", lambda x, kernel: x),
        lambda model: setattr(model.get_layer("inner"), "call", keras.ops.tanh),
        lambda model: setattr(model.get_layer("inner"), "negative_slope", 0.5),
    ],
)
def test_changes_after_fuse(change):
    model = kf.fuse(classifier())
    x = batch_for(model)
    results(model, x, True)
    change(model)
    ours, losses = results(model, x, True), model.losses
    assert_same(ours, results(kf.unfuse(model), x, True))
    assert_close(losses, model.losses)


def test_quantizing_after_fuse():
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")
    model = model_of(lambda x: layers.Dense(8)(stock_swiglu(layers.Dense(32)(x))), (8,))
    x = batch_for(model)
    before = kf.fuse(model)(x)
    model.compile(jit_compile=False)
    assert patterns(kf.fusion_report(model)) == ["gated MLP"]
    model.quantize("int8")
    assert patterns(kf.fusion_report(model)) == ["SwiGLU"]
    ours, stock = model(x), kf.unfuse(model)(x)
    assert np.linalg.norm(ours - stock) < 0.1 * np.linalg.norm(before - stock)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float32"])
def test_dtype_policies_set_after_fuse(policy):
    keras.config.set_dtype_policy("float32")
    model = kf.fuse(model_of(lambda x: conv_norm(layers.ReLU()(conv_norm(x, 8, 3)))))
    x = batch_for(model)
    for layer in model.layers[1:4]:
        layer.dtype_policy = policy
    assert kernels_of(model, x)
    ours, stock = model(x, training=True), kf.unfuse(model)(x, training=True)
    assert ours.dtype == stock.dtype
    assert np.linalg.norm(ours - stock) < 2**-6 * np.linalg.norm(stock)
