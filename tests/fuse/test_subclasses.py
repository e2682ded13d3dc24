"""What `fuse` sees through, and what runs as written. Either way the results are stock's."""

import itertools
import random
import sys
from unittest import mock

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
    reasons,
    results,
)
from helpers import assert_close, normal
from keras import layers, ops
from samples import conv_norm, randomize

import keras_fused as kf
from keras_fused.runtime import regions

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")

X = (4, 6, 6, 8)


def test_a_chain_runs_across_the_borders_of_subclasses():
    model = model_of(lambda x: Residual()(Residual(8, 2)(ops.relu(conv_norm(x)))))
    report = check_fused(model)
    assert patterns(report) == ["6 convolutions, 5 batch norms, 2 sums, 5 activations"]
    assert not report.left
    assert not kernels_of(kf.unfuse(model), batch_for(model))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.stage = layers.BatchNormalization(), keras.Sequential([Residual()])

    def call(self, x, training=False):
        y = self.stage(self.norm(x["image"]))
        return {"y": y * 2 if training else y}


@pytest.mark.parametrize("inside", [(), (Net, Residual)])
def test_a_whole_subclassed_model(inside):
    model, x = Net(), {"image": normal(X, "float64")}
    model(x)
    randomize(model)
    model.compile(jit_compile=False)
    assert len(kf.fusion_report(model, inside).fused) == 1
    assert len(check_fused(model, x, inside).fused) == 1


class Block(layers.Layer):
    """Runs `action(self, y, x)` between two units, of which the second is in a model of its own."""

    calls = 0

    def __init__(self, action):
        super().__init__()
        self.action, self.conv, self.norm = action, layers.Conv2D(8, 1), layers.BatchNormalization()
        self.tail, self.other = model_of(conv_norm), layers.BatchNormalization()
        self.gamma, self.count = self.add_weight((8,)), self.add_weight((), trainable=False)
        self.seeds, self.mean = keras.random.SeedGenerator(1), keras.metrics.Mean()
        self.seen, self.settings, self._scale, self.steps = [], {"scale": 2.0}, 2.0, 0
        self.raw = tf.Variable(0.0, False, dtype="float64")
        self.draws = np.random.default_rng(0)

    def build(self, shape):
        for layer in (self.conv, self.norm, self.other):
            layer.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.tail(self.action(self, self.norm(self.conv(x)), x))


def by_size(self, y, x):
    batch, height, width, _ = ops.shape(y)
    return ops.reshape(ops.reshape(y, (batch, height * width, 8)), (batch, width, height, 8))


def gathered(self, y, x):
    parts = [y]
    parts.append(ops.concatenate(parts, -1)[..., ::-1] + 1)
    return sum(parts)


TRACEABLE = {
    "weight on the left": lambda self, y, x: self.gamma * y,
    "weight on the right": lambda self, y, x: y / (self.gamma + 9) - self.gamma,
    "op on a weight": lambda self, y, x: ops.exp(self.gamma) * y + tf.tanh(self.gamma),
    "constants": lambda self, y, x: np.arange(8.0) * y + ops.ones(8) + 0.1,
    "comparison": lambda self, y, x: ops.where(ops.relu(y) == 0, x, -y),
    "layer called twice": lambda self, y, x: self.norm(self.conv(y)),
    "dropped result": lambda self, y, x: (self.other(x), y)[1],
    "new layer": lambda self, y, x: layers.Add()([layers.ReLU()(y), x]),
    "sizes": by_size,
    "batch size": lambda self, y, x: y * 2 if x.shape[0] == 4 else y,
    "backend's dtype": lambda self, y, x: y * 2 if x.dtype is tf.float64 else y,
    "growing list": gathered,
    "training argument": lambda self, y, x: self.other(y, training=False),
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_ordinary_code_traces(name):
    report = check_fused(model_of(Block(TRACEABLE[name])))
    assert not [reason for reason in reasons(report) if "as written" in reason]


def store(self, y, x):
    self.last = y
    return y


def count(self, y, x):
    self.steps += 1
    return y * self.steps


def count_in_class(self, y, x):
    setattr(Block, "calls", Block.calls + 1)  # noqa: B010
    return y * Block.calls


def toggle(self, y, x):
    self.other.trainable = False
    y = self.other(y)
    self.other.trainable = True
    return y


def in_block(self, y, x):
    with keras.StatelessScope():
        return self.other(y)


CALLS = []
UNTRACEABLE = {
    "raw op": (lambda self, y, x: tf.tanh(y), "needs real tensors"),
    "stored tensor": (store, "changes `last`"),
    "counter": (count, "changes `steps`"),
    "counter in the class": (count_in_class, "changes `calls`"),
    "list": (lambda self, y, x: self.seen.append(1) or y * len(self.seen), "changes `seen`"),
    "global list": (lambda self, y, x: CALLS.append(1) or y * len(CALLS), "changes `"),
    "setting that is put back": (toggle, "changes `trainable`"),
    "variable": (lambda self, y, x: y * self.count.assign_add(1.0), "changes "),
    "loss": (lambda self, y, x: self.add_loss(ops.sum(y)) or y, "add_loss"),
    "loss on a weight": (lambda self, y, x: self.add_loss(ops.sum(self.gamma)) or y, "adds a loss"),
    "metric": (lambda self, y, x: self.mean.update_state(self.gamma) or y, "changes `total`"),
    "noise": (lambda self, y, x: y + keras.random.normal((8,), seed=self.seeds), "random numbers"),
    "NumPy's noise": (lambda self, y, x: y + self.draws.normal(), "changes `draws`"),
    "Python's noise": (lambda self, y, x: y + random.random(), "changes `random`"),
    "new statistics": (lambda self, y, x: y + self.norm.moving_mean, "reads `moving_mean`"),
    "condition": (lambda self, y, x: ops.cond(ops.sum(y) > 0, lambda: y, lambda: x), "function"),
    "tf.Variable": (lambda self, y, x: y * self.raw.assign_add(1.0), "changes a variable"),
    "with": (in_block, "`with`"),
    "type test": (lambda self, y, x: y * 2 if ops.is_tensor(y) else y, "is_tensor"),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_other_code_runs_as_written_and_as_often(name):
    action, reason = UNTRACEABLE[name]

    def history(prepare):
        keras.utils.set_random_seed(0)
        CALLS.clear()
        Block.calls = 0
        model = model_of(lambda x: Block(action)(conv_norm(x)))
        x, found = normal(X, "float64"), []
        random.seed(0)
        prepare(model)
        for run in (model, tf.function(model), model):
            found += [run(x, training=True)]
        return model, [*found, *model.losses, *model.variables, *model.metrics_variables]

    model, ours = history(lambda model: kf.fusion_report(kf.fuse(model)))
    assert_close(ours, history(lambda model: None)[1])
    report = kf.fusion_report(model)
    assert patterns(report) == ["convolution, batch norm"] * 2  # before it, and the model in it
    assert reason in report.left[0].note
    assert "`Block` runs as written" in report.left[0].note


def test_a_counter_that_cannot_be_put_back_is_not_touched():
    counter = itertools.count(1)
    model = model_of(Block(lambda self, y, x: y * next(counter)))
    start = next(counter)
    assert "advance" in str(kf.fusion_report(kf.fuse(model)))
    assert kernels_of(model, batch_for(model))
    assert next(counter) == start + 2


def test_fit_with_validation_data_still_traces_the_model():
    model, x = Net(), {"image": normal(X, "float64")}
    model(x)
    kf.fuse(model).compile("sgd", "mse", jit_compile=False)
    with mock.patch.object(regions, "run", wraps=regions.run) as run:
        model.fit(x, {"y": x["image"]}, validation_data=(x, {"y": x["image"]}), verbose=0)
    assert {len(call.args[0].nodes) for call in run.call_args_list} == {8}


def test_a_branch_on_a_value_runs_eagerly():
    model = model_of(Block(lambda self, y, x: y if ops.sum(x) > 0 else -y))
    x = batch_for(model)
    stock = [results(model, each, True) for each in (x, -x)]
    for each, expected in zip((x, -x), stock, strict=True):
        assert_same(results(kf.fuse(model), each, True), expected)
    assert "branches on a tensor's value" in str(kf.fusion_report(model))


@pytest.mark.parametrize("inside", [(), Block])
@pytest.mark.parametrize("jit", [None, False], ids=["eager", "traced"])
def test_settings_that_change_between_calls(inside, jit):
    block = Block(lambda self, y, x: y * self._scale * self.settings["scale"] + len(self.seen))
    model = kf.fuse(model_of(block), inside)
    x = batch_for(model)
    for change in (
        lambda: setattr(block, "_scale", 3.0),
        lambda: block.settings.update({"scale": 5.0}),
        lambda: block.seen.append(1),
    ):
        results(model, x, True, jit)
        change()
        with kf.kernels("reference"):
            stock = results(model, x, True)
        assert_same(results(model, x, True, jit), stock)


class Masked(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking, self.norm = True, layers.BatchNormalization()

    def call(self, x, mask=None):
        return self.norm(x) * (1 if mask is None else 2)


class Masking(layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.Masking()

    def call(self, x):
        return self.inner(x)


@pytest.mark.filterwarnings("ignore:`fuse` found nothing")
@pytest.mark.parametrize("masking", [layers.Masking, Masking, layers.Identity])
def test_masks(masking):
    model = model_of(lambda x: layers.BatchNormalization()(Masked()(masking()(x))), (5, 3))
    x = normal((4, 5, 3), "float64") * tf.constant([[1], [1], [0], [1], [0]], "float64")
    stock = results(model, x, True)
    assert_same(results(kf.fuse(model), x, True, jit=False), stock)


def test_a_layer_that_declares_the_wrong_shape():
    class Halves(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return tf.identity(x[:, :1])

    check_fused(model_of(lambda x: ops.relu(conv_norm(x) + Halves()(x))))


@pytest.mark.parametrize("name", ["raw op", "stored tensor", "variable", "loss"])
def test_a_class_in_inside_must_trace(name):
    action, reason = UNTRACEABLE[name]
    model = model_of(lambda x: Block(action)(conv_norm(x)))
    before = [dict(vars(each)) for each in model._flatten_layers()]
    with pytest.raises(ValueError, match=f"Leave it out of `inside`.*{reason}"):
        kf.fuse(model, [Block])
    for each, attributes in zip(model._flatten_layers(), before, strict=True):
        assert {name: id(x) for name, x in vars(each).items()} == {
            name: id(x) for name, x in attributes.items()
        }


def test_planning_grows_linearly():
    """Counts Python's calls, which unlike time do not depend on the machine."""

    class Deep(keras.Model):
        def __init__(self, depth):
            super().__init__()
            self.blocks = [Residual(4) for _ in range(depth)]

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    def work(depth):
        model, calls = Deep(depth), itertools.count()
        model(keras.Input((4, 4, 4)))
        sys.setprofile(lambda *_: next(calls))
        try:
            assert len(kf.fusion_report(model).fused) == 1
        finally:
            sys.setprofile(None)
        return next(calls)

    assert work(40) < 4.2 * work(10)
