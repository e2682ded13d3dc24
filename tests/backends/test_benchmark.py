"""`benchmark`."""

import random

import keras
import numpy as np
import pytest
from keras import layers

import keras_fused as kf
from keras_fused import native
from keras_fused.bench import measure
from keras_fused.runtime import regions

X = np.random.default_rng(0).normal(size=(6, 6, 6, 3))
Y = np.arange(6) % 3


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 2)
    monkeypatch.setattr(measure, "ROUND_SECONDS", 0.001)


def classifier(compiled=True):
    stack = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack, layers.Flatten(), layers.Dense(3)])
    if compiled:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
    return model


def state(model):
    optimizer = model.optimizer.variables if model.compiled else []
    variables = [*model.variables, *optimizer, *model.metrics_variables]
    active = kf.fusion_report(model).active
    return [v.numpy().tobytes() for v in variables], model.compiled, model.metrics_names, active


@pytest.mark.parametrize("start", ["new", "compiled", "trained and fused"])
def test_the_model_is_left_as_it_was(start):
    def prepared():
        keras.utils.set_random_seed(0)
        model = classifier(compiled=start != "new")
        if start == "trained and fused":
            kf.fuse(model).fit(X, Y, verbose=0)
        return model

    def future(model):
        if not model.compiled:
            model.compile("sgd", "sparse_categorical_crossentropy")
        return model.fit(X, Y, verbose=0, shuffle=False).history, float(keras.random.normal(()))

    model = prepared()
    before = state(model)
    result = kf.benchmark(model, verbose=0)
    assert state(model) == before
    assert future(model) == future(prepared())
    assert result.speedup == result.stock_ms / result.fused_ms
    assert result.difference < 1e-3
    assert "training on a batch of 32" in str(result)


def test_only_the_fused_side_runs_kernels_and_a_difference_shows(monkeypatch, capsys):
    run = regions.run

    def wrong(region, *args):
        found = run(region, *args)
        return found | {region.output: 2 * found[region.output]}

    monkeypatch.setattr(regions, "run", wrong)
    assert kf.benchmark(kf.fuse(classifier()), X, Y).difference > 0.5
    assert "5/5" in capsys.readouterr().out


def test_an_interrupt_leaves_it_as_it_was(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = classifier()
    before = state(model)
    monkeypatch.setattr(measure, "milliseconds", interrupt)
    with pytest.raises(KeyboardInterrupt):
        kf.benchmark(model, X, Y, verbose=0)
    assert state(model) == before


def test_stock_runs_out_of_memory(monkeypatch):
    def moments(*args, **kwargs):
        raise MemoryError

    model = classifier()
    monkeypatch.setattr("keras.src.ops.moments", moments)
    monkeypatch.setattr(native.backend(), "out_of_memory", lambda e: isinstance(e, MemoryError))
    result = kf.benchmark(model, X, Y, verbose=0)
    assert (result.stock_ms, result.speedup, result.difference) == (None, None, None)
    assert "ran out of memory" in str(result)
    assert f"{result.fused_ms:.2f} ms" in str(result)


def test_a_dataset_and_inference():
    dataset = ((X, Y, np.ones(6)) for _ in range(2))
    assert "batch of 4" in kf.benchmark(classifier(), dataset, batch_size=4, verbose=0).setting
    assert "inference" in kf.benchmark(classifier(False), X, training=False, verbose=0).setting


def test_a_subclass_with_several_outputs():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.calls = classifier(False), 0

        def call(self, x):
            self.calls += 1
            return {"logits": (y := self.body(x)), "total": keras.ops.sum(y, 1)}

    model = Net()
    model(X)
    calls = model.calls
    assert kf.benchmark(model, batch_size=2, verbose=0).difference < 1e-3
    assert model.calls == calls


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="its step is TensorFlow's")
def test_a_step_of_its_own_gets_what_fit_gives():
    import tensorflow as tf

    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = classifier(False)

        def train_step(self, images):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.body(images, training=True) ** 2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    model = Trainer()
    model.compile(keras.optimizers.SGD(1e-4))
    assert kf.benchmark(model, tf.data.Dataset.from_tensors(X), verbose=0).difference < 1e-3
    assert not model.optimizer.built


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"training": "yes"}, "training='yes'"),
        ({"verbose": 7}, "verbose=7"),
        ({"x": "images"}, "x='images'"),
        ({"x": X, "y": Y[:2]}, r"\[2, 6\]"),
        ({"x": X[..., :2], "y": Y}, r"`x` does not fit.*\(6, 6, 6, 2\)"),
        ({"x": X, "y": np.ones((6, 5))}, r"`y` does not fit.*\(6, 5\)"),
        ({"x": iter([(X, Y)]), "y": Y}, "`y` must be None"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        kf.benchmark(classifier(), **arguments)


def test_unknown_sizes_ask_for_a_batch():
    model = keras.Sequential([keras.Input((None, 3)), layers.BatchNormalization()])
    with pytest.raises(ValueError, match=r"\(None, None, 3\).*Pass a batch"):
        kf.benchmark(model)


def test_losses_by_name_and_a_list_of_labels():
    x = keras.Input((3,))
    y = layers.BatchNormalization()(x)
    model = keras.Model(x, [layers.Dense(4, "softmax", name="z")(y), layers.Dense(2, name="a")(y)])
    model.compile("sgd", {"z": "sparse_categorical_crossentropy", "a": "mse"})
    assert kf.benchmark(model, verbose=0).difference < 1e-3
    assert kf.benchmark(classifier(), X, Y.tolist(), verbose=0).difference < 1e-3


def test_a_model_that_is_not_built_and_takes_a_dictionary():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = layers.Dense(4), layers.BatchNormalization()

        def call(self, batch):
            y = self.norm(self.dense(batch["x"])) + random.random() + np.random.random()
            self.add_loss(keras.ops.mean(y * y))
            return y

    (model := Net()).compile("sgd")
    states = random.getstate(), np.random.get_state()[1].tolist()
    assert kf.benchmark(model, {"x": X}, verbose=0).difference < 1e-3
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    assert np.isfinite(model.fit({"x": X}, verbose=0).history["loss"]).all()


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="its step is TensorFlow's")
def test_a_step_that_draws_and_counts_by_itself(jit):
    import tensorflow as tf

    class Denoiser(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.steps = classifier(False), tf.Variable(0.0, trainable=False)

        def call(self, x, noise):
            return self.body(x + noise)

        def train_step(self, batch):
            self.steps.assign_add(1.0)
            with tf.GradientTape() as tape:
                y = self(batch["image"], tf.random.normal(tf.shape(batch["image"])), training=True)
                loss = tf.reduce_mean(y**2)
            weights = self.body.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    (model := Denoiser()).compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=jit)
    tf.random.set_seed(5)
    assert kf.benchmark(model, {"image": X}, verbose=0).difference < 1e-4
    assert float(model.steps) == 0
    drawn = float(tf.random.normal(()))
    tf.random.set_seed(5)
    assert drawn == float(tf.random.normal(()))
