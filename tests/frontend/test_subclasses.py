"""Subclasses on TensorFlow. tests/backends/test_tracing.py has what holds on every backend."""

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
    results,
)
from helpers import f64, normal
from keras import layers, ops
from samples import conv_norm, randomize

import keras_fused as kf
from keras_fused.runtime import regions

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")

X = (4, 6, 6, 8)


def test_a_region_runs_across_the_borders_of_subclasses():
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
    """Runs `action(self, y, x)` between two blocks. The second is in a model of its own."""

    def __init__(self, action):
        super().__init__()
        self.action, self.conv, self.norm = action, layers.Conv2D(8, 1), layers.BatchNormalization()
        self.tail, self.other = model_of(conv_norm), layers.BatchNormalization()
        self.seen, self.settings, self._scale = [], {"scale": 2.0}, 2.0
        self.raw = tf.Variable(1.0, False, dtype="float64")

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


def on_another_device(self, y, x):
    with tf.device("CPU"):
        return ops.relu(self.other(y))


def without_state(self, y, x):
    with keras.StatelessScope():
        return self.other(y)


def after_a_check(self, y, x):
    with tf.control_dependencies([y, tf.debugging.assert_rank(x, 4)]):
        return self.other(tf.nn.relu(y))


def through_a_variable(self, y, x):
    self.raw.assign(tf.reduce_mean(y))
    return self.other(y) * self.raw


def with_another_gradient(self, y, x):
    if tf.executing_eagerly():
        return y + tf.stop_gradient(tf.nn.relu(y) - y)
    with tf.compat.v1.get_default_graph().gradient_override_map({"Relu": "Identity"}):
        return tf.raw_ops.Identity(input=y) + tf.stop_gradient(tf.nn.relu(y) - y)


def symbolic_gradient(self, y, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        z = tf.sin(self.other(self.conv(x), training=False))
    return y + (tape.gradient(z, x) if tf.executing_eagerly() else tf.gradients(z, x)[0])


def with_an_inner_loss(self, y, x):
    probabilities = tf.sigmoid(30 * y)
    return y + keras.losses.binary_crossentropy(tf.ones_like(y), probabilities)[..., None]


ACTIONS = {
    "sizes": by_size,
    "a static size": lambda self, y, x: y + tf.zeros(tf.shape(y), y.dtype).shape[-1],
    "constants": lambda self, y, x: np.arange(8.0) * y + ops.ones(8) + 0.1,
    "a device": on_another_device,
    "a stateless scope": without_state,
    "control dependencies": after_a_check,
    "a print": lambda self, y, x: (tf.print(y, output_stream="file:///dev/null"), y)[1],
    "a Python function": lambda self, y, x: (
        y + tf.reshape(tf.py_function(tf.sin, [x], x.dtype), (-1, 6, 6, 8))
    ),
    "a map": lambda self, y, x: tf.map_fn(tf.nn.relu, y) + tf.vectorized_map(tf.nn.relu, y),
    "a string": lambda self, y, x: y + tf.cast(tf.strings.length(tf.as_string(x)), y.dtype),
    "a variable": through_a_variable,
    "an overridden gradient": with_another_gradient,
    "tf.gradients": symbolic_gradient,
    "a layer in a branch": lambda self, y, x: ops.cond(
        ops.sum(x) > 0, lambda: self.tail(y), lambda: y
    ),
    "a function": lambda self, y, x: tf.function(tf.sin)(y),
    "recompute_grad": lambda self, y, x: tf.recompute_grad(lambda z: tf.nn.relu(2 * z))(y),
    "a sparse tensor": lambda self, y, x: tf.sparse.to_dense(tf.sparse.from_dense(x)) + y,
}


@pytest.mark.parametrize("name", ACTIONS)
def test_what_only_tensorflow_can_write(name):
    model = model_of(Block(ACTIONS[name]))
    x = batch_for(model)
    stock = results(model, x, True, jit=False)
    assert_same(results(kf.fuse(model), x, True, jit=False), stock)
    assert kernels_of(model, x)


def test_a_loss_finds_the_logits_of_a_raw_sigmoid():
    model = model_of(Block(with_an_inner_loss))
    stock = results(model, x := batch_for(model), True, jit=False)
    assert_same(results(kf.fuse(model), x, True, jit=False), stock)


@pytest.mark.parametrize("action", [by_size, ACTIONS["a static size"]])
def test_the_size_of_a_tensor_that_is_fused_away(action, jit):
    model = model_of(Block(lambda self, y, x: action(self, ops.relu(y), x)))
    function = tf.function(model, [tf.TensorSpec(model.input_shape, "float64")], jit_compile=jit)
    stock = f64(model(x := batch_for(model)))
    kf.fuse(model)
    assert_same([f64(function(x))], [stock])


def test_a_gradient_of_a_tensor_that_a_layer_has_stored():
    block = Block(lambda self, y, x: setattr(self, "features", y) or ops.relu(y))
    model = model_of(block)

    def grad_cam(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x)))
        return tape.gradient(loss, block.features)

    stock = f64(grad_cam(x := batch_for(model)))
    kf.fuse(model)
    assert_same([f64(tf.function(grad_cam)(x))], [stock])


def test_autograph_converts_a_call_that_it_is_given():
    class Branching(keras.Model):
        def call(self, x):
            if tf.reduce_sum(x) > 0:
                x = -x
            return x

    model = kf.fuse(Branching())
    model(x := tf.ones((2, 2), "float64"))
    for function in (model.call, lambda x: model.call(x)):
        assert_same([f64(tf.function(function)(x))], [-f64(x)])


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
    model.compile(run_eagerly=True)
    assert "the step is eager" in str(kf.fusion_report(model))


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


class Compiled(Block):
    @tf.function
    def call(self, x):
        return self.tail(self.norm(self.conv(x)))


def test_a_call_that_is_compiled_by_itself():
    model = model_of(lambda x: Compiled(None)(conv_norm(x)))
    with pytest.raises(ValueError, match=r"cannot see into `Compiled`.*Leave it out of `inside`"):
        kf.fuse(model, [Compiled])
    assert not kf.fusion_report(model).active
    stock = results(model, x := batch_for(model), False)
    assert_same(results(kf.fuse(model), x, False, jit=False), stock)


def test_a_call_on_the_instance_is_wrapped_and_put_back():
    model = model_of(block := Block(lambda self, y, x: y))
    block.call = own = lambda x: block.norm(block.conv(2 * x))
    assert patterns(check_fused(model)) == ["convolution, batch norm"]
    assert kf.unfuse(model).layers[1].call is own
