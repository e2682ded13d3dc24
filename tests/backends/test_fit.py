"""A fused model trains like its stock twin. This is the check for each release of Keras."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from steps import fused_nodes

import keras_fused as kf
from keras_fused.frontend import behaviour


class Block(layers.Layer):
    def build(self, shape):
        self.conv, self.norm = layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization()
        self.dropout, self.gamma = layers.Dropout(0.3), self.add_weight((8,), "ones")

    def call(self, x, training=False):
        return ops.relu(x + self.gamma * self.dropout(self.norm(self.conv(x), training=training)))


def network():
    x = inner = keras.Input((6, 6, 8))
    y = layers.Dropout(0.3)(layers.BatchNormalization(momentum=0.5)(layers.Conv2D(8, 1)(x)))
    nested = keras.Model(inner, ops.relu(y + x))
    x = keras.Input((6, 6, 3))
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 1, use_bias=False)(x)))
    y = layers.BatchNormalization()(Block()(nested(y)), training=False)
    return keras.Model(x, layers.Dense(2)(layers.Flatten()(layers.Dropout(0.2)(y))))


class Whole(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.norm = network(), layers.BatchNormalization()

    def call(self, x):
        return self.norm(self.body(x))


@pytest.mark.parametrize(
    ("build", "jit"),
    [(network, True), (network, False), (Whole, "auto")],
    ids=["xla", "no xla", "subclass"],
)
def test_a_model_with_dropout_trains_like_its_twin(build, jit):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(12, 6, 6, 3)), rng.normal(size=(12, 2))

    def trained(prepare):
        keras.utils.set_random_seed(0)
        model = build()
        model(x[:2])
        prepare(model).compile(
            keras.optimizers.SGD(0.01),
            "mse",
            jit_compile=jit and keras.backend.backend() != "torch",
        )
        losses = model.fit(x, y, 4, 2, verbose=0, shuffle=False).history["loss"]
        return model, [losses, model.predict(x, verbose=0), *model.get_weights()]

    model, ours = trained(kf.fuse)
    is_eager = keras.backend.backend() != "tensorflow" and not model.jit_compile
    reason = "the step is eager" if is_eager else "XLA runs it"
    assert all(reason in entry.note for entry in kf.fusion_report(model).left)
    for found, expected in zip(ours, trained(lambda model: model)[1], strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-4)


def test_the_check_of_a_newer_keras_passes_on_this_one(monkeypatch):
    monkeypatch.setattr(behaviour, "NEWEST_TESTED", (0, 0))
    assert behaviour.is_as_expected.__wrapped__()


def test_kernels_run_where_keras_turns_xla_off_by_itself():
    stack = [layers.RandomZoom(0.1), layers.Conv2D(8, 1), layers.BatchNormalization(), Block()]
    model, x = keras.Sequential([keras.Input((6, 6, 8)), *stack]), np.ones((2, 6, 6, 8), "float32")
    before = kf.fusion_report(model)
    kf.fuse(model).compile("sgd", "mse")
    model.train_on_batch(x, x)
    model.train_function = None
    with fused_nodes() as nodes:
        model.train_on_batch(x, x)
    fused = [name for entry in kf.fusion_report(model).fused for name in entry.layers]
    assert nodes["Norm"] == sum("batch_norm" in name for name in fused) > 0
    assert before.fused
