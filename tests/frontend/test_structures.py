"""Each way to put a model together, and each bad input."""

import concurrent.futures
import functools
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import (
    Residual,
    assert_same,
    batch_for,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    results,
)
from helpers import normal
from keras import layers, ops
from samples import conv_norm

import keras_fused as kf
from keras_fused.frontend import behaviour

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")

X = (4, 6, 6, 8)


def backbone(shape=(6, 6, 8)):
    return model_of(lambda x: ops.relu(x + conv_norm(ops.relu(conv_norm(x, 4, 3)))), shape)


def sequential(*extra):
    stack = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), *extra]
    return keras.Sequential([keras.Input(X[1:]), *stack])


def test_sequential_with_a_nested_backbone():
    report = check_fused(sequential(inner := backbone((None, None, 8))), normal(X, "float64"))
    (group,) = report.fused
    assert [name.startswith(f"{inner.name}/") for name in group.layers] == [False] * 3 + [True] * 7


class Task(keras.Model):
    def __init__(self):
        super().__init__()
        self.backbone, self.steps = backbone(), 0

    def call(self, x):
        return self.backbone(x)

    def train_step(self, data):
        self.steps += 1
        return super().train_step(data)


def test_a_subclass_keeps_its_train_step(jit):
    task, x = Task(), normal(X, "float64")
    task(x)
    task.compile("sgd", "mse", jit_compile=jit)
    check_fused(task, x)
    task.fit(x, x, verbose=0)
    assert type(task) is Task
    assert task.steps


def test_a_functional_subclass_keeps_its_call():
    class Doubled(keras.Model):
        def __init__(self):
            super().__init__(x := keras.Input(X[1:]), backbone()(conv_norm(x)))

        def call(self, x, training=None):
            return 2 * super().call(x)

    assert patterns(check_fused(Doubled())) == ["3 convolutions, 3 batch norms, sum, 2 activations"]


@pytest.mark.parametrize("pack", [list, tuple, lambda xs: dict(zip("ba", xs, strict=True))])
def test_several_inputs_and_outputs(pack):
    b, a = (keras.Input(X[1:], name=name) for name in "ba")
    model = keras.Model(pack([b, a]), pack([ops.relu(conv_norm(a) + b), conv_norm(b, 3)]))
    structure = keras.tree.map_structure(lambda y: y.shape, model(batch_for(model)))
    check_fused(model)
    assert keras.tree.map_structure(lambda y: y.shape, model(batch_for(model))) == structure


def test_inputs_are_standardized_as_stock_does():
    image, extra = (
        keras.Input((6, 6, 1), name="image"),
        keras.Input((1,), name="extra", optional=True),
    )

    class Maybe(layers.Layer):
        def call(self, x, extra):
            return x if extra is None else x + extra[:, None, None]

    model = keras.Model([image, extra], [Maybe()(conv_norm(image), extra)])
    given = {"image": np.arange(72).reshape(2, 6, 6), "extra": np.ones(2)}
    stock = [model(given), model([given["image"], None])]
    kf.fuse(model)
    np.testing.assert_allclose([model(given), model([given["image"], None])], stock, rtol=1e-9)


def test_shared_layers_move_their_statistics_in_the_same_order():
    conv, norm = layers.Conv2D(8, 1), layers.BatchNormalization(momentum=0.5)

    def network(x):
        long = conv_norm(ops.relu(conv_norm(ops.relu(norm(conv(x))))))
        return ops.relu(norm(conv(x * x)) + long)

    check_fused(model_of(network))


def test_a_shared_backbone():
    shared = backbone()
    check_fused(model_of(lambda x: shared(x) - shared(x * x)))


def test_unknown_height_and_width():
    model = backbone((None, None, 8))
    check_fused(model)
    traced = tf.function(model, input_signature=[tf.TensorSpec((None, None, None, 8), "float64")])
    for shape in [(2, 3, 7, 8), (1, 4, 4, 8)]:
        with kf.kernels("reference"):
            stock = model(normal(shape, "float64"))
        np.testing.assert_allclose(traced(normal(shape, "float64")), stock, atol=1e-9)


def test_training_arguments_reach_what_they_reach_in_stock():
    def network(x):
        y = ops.relu(conv_norm(x))
        y = layers.BatchNormalization()(layers.Conv2D(8, 1)(y), training=False)
        y = layers.Dropout(0.5)(conv_norm(y), training=True) + x
        return conv_norm(backbone()(conv_norm(y), training=False)) + conv_norm(x)

    check_fused(model_of(network))


def test_masked_rows_stay_out_of_the_statistics():
    model = model_of(
        lambda x: layers.ReLU()(layers.BatchNormalization()(layers.Masking()(x))), (5, 3)
    )
    x = normal((4, 5, 3), "float64") * tf.constant([[1], [1], [0], [1], [0]], "float64")
    stock = results(model, x, True)
    assert_same(results(kf.fuse(model), x, True), stock, 0)


def test_a_sum_of_two_dtypes_is_promoted_as_in_stock():
    keras.config.set_dtype_policy("float32")
    x = keras.Input(X[1:], dtype="float64")
    model = keras.Model(x, ops.relu(conv_norm(x) + x))
    stock, ours = model(batch_for(model)), kf.fuse(model)(batch_for(model))
    assert ours.dtype == stock.dtype == "float64"
    np.testing.assert_allclose(ours, stock, atol=1e-5)


def test_a_gan_without_a_call():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = backbone(), backbone()

    gan = kf.fuse(Gan())
    assert kernels_of(gan.generator, batch_for(gan.generator))
    assert kernels_of(gan.critic, batch_for(gan.critic))
    report = kf.fusion_report(gan)
    assert (len(report.fused), report.active) == (2, True)


def test_threads_leave_python_and_keras_as_they_were():
    def state():
        return sys.getrecursionlimit(), *(dict(vars(c)) for c in (keras.Layer, keras.Operation))

    models, before = [model_of(Residual()) for _ in range(8)], state()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(lambda model: kf.fusion_report(kf.fuse(model)), models))
    assert [len(report.fused) for report in reports] == [1] * 8
    assert state() == before


@pytest.mark.parametrize("breaks", [False, True])
def test_a_newer_keras_is_checked_once(breaks, monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    monkeypatch.setattr(
        behaviour, "is_as_expected", functools.cache(behaviour.is_as_expected.__wrapped__)
    )
    if breaks:
        call = layers.BatchNormalization.call
        monkeypatch.setattr(
            layers.BatchNormalization,
            "call",
            lambda self, x, training=None, mask=None: 2 * call(self, x),
        )
    with warnings.catch_warnings(record=True, action="always") as caught:
        models = [kf.fuse(backbone()) for _ in range(2)]
    assert ["Keras 3.99.0" in str(each.message) for each in caught] == [True] * breaks
    assert [kf.fusion_report(model).active for model in models] == [not breaks] * 2
    assert bool(kernels_of(models[0], batch_for(models[0]))) != breaks


@pytest.mark.parametrize("function", [kf.fuse, kf.fusion_report])
def test_bad_input(function):
    with pytest.raises(ValueError, match=r"Wrap a lone layer.*Dense"):
        function(layers.Dense(2))
    for inside in ("Residual", [Residual()], None):
        with pytest.raises(ValueError, match=r"`inside` must hold subclasses.*Received"):
            function(backbone(), inside)


def test_fuse_warns_of_nothing_to_fuse_without_running_the_users_code():
    with pytest.warns(UserWarning, match="nothing to fuse"):
        kf.fuse(model_of(layers.Dense(2, "relu")))
    calls = []
    model = model_of(layers.Dense(2, lambda x: calls.append(1) or x))
    calls.clear()
    kf.fuse(model)
    assert not calls


def test_fuse_twice_equals_fuse_once():
    model = kf.fuse(backbone())
    attributes, report = dict(vars(model)), kf.fusion_report(model)
    assert all(attributes[name] is value for name, value in vars(kf.fuse(model)).items())
    assert kf.fusion_report(model) == report
    assert not kernels_of(kf.unfuse(model), batch_for(model))
    with pytest.raises(ValueError, match="Received: model=3"):
        kf.unfuse(3)


@pytest.mark.release
def test_the_deepest_model_that_stock_builds():
    x = y = keras.Input((2,))
    outputs = []
    for _ in range(sys.getrecursionlimit() // 2):
        outputs.append(y := layers.ReLU()(layers.BatchNormalization()(y)))
    while True:
        try:
            model = keras.Model(x, outputs.pop())
            break
        except RecursionError:
            continue
    (entry,) = kf.fusion_report(kf.fuse(model)).fused
    assert len(entry.layers) == len(model.layers) - 1
    assert model(np.ones((3, 2))).shape == (3, 2)
