"""Runs one model before and after `fuse`, from the same state."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from helpers import UNIT, assert_accurate, f64, graph_ops, kernels_in, normal, with_gradients
from keras import layers
from samples import randomize

import keras_fused as kf
from keras_fused.frontend.kinds import runs_user_code
from keras_fused.runtime import regions


def model_of(network, shape=(6, 6, 8)):
    x = keras.Input(shape)
    model = keras.Model(x, network(x))
    randomize(model)
    return model


def batch_for(model, rows=4):
    def tensor(x):
        shape = [5 if size is None else size for size in x.shape[1:]]
        return normal((rows, *shape), x.dtype, seed=sum(x.name.encode()))

    return keras.tree.map_structure(
        tensor, model.input if hasattr(model, "input") else model.inputs[0]
    )


def results(model, x, training, jit=None):
    """Returns the outputs, all gradients and the new state, and puts the old state back."""
    start = [variable.numpy() for variable in model.variables]

    def joined(*flat):
        outputs = model(keras.tree.pack_sequence_as(x, flat), training=training)
        return tf.concat([tf.reshape(y, [-1]) for y in keras.tree.flatten(outputs)], 0)

    def run(*flat):
        return with_gradients(joined, flat, variables=[w.value for w in model.trainable_weights])

    found = (run if jit is None else tf.function(run, jit_compile=jit, autograph=False))(
        *keras.tree.flatten(x)
    )
    state = [variable.numpy() for variable in model.non_trainable_variables]
    for variable, value in zip(model.variables, start, strict=True):
        variable.assign(value)
    return [f64(each) for each in (*found, *state) if each is not None]


def assert_same(ours, stock, tolerance=1e-9):
    """A gradient that batch norm cancels is held to the size of the largest tensor."""
    size = max(np.abs(each).max() for each in stock)
    for index, (a, b) in enumerate(zip(ours, stock, strict=True)):
        bound = tolerance * np.abs(b).max() + 1e-3 * tolerance * size
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=f"result {index}")


def assert_as_accurate(build, policy, training):
    """Holds a fused model's output to the accuracy rule, and its gradients to the same by median.

    Each side's rounding flips other ReLUs and pools, and one flip can outweigh the rest of a norm.
    So each gradient by itself is only held to being near. In float32 stock is measured in float16,
    which rounds as TF32 does.
    """

    def built(policy):
        keras.utils.set_random_seed(1)
        keras.config.set_floatx("float64" if policy == "float64" else "float32")
        keras.config.set_dtype_policy(policy)
        model = build()
        for layer in model.layers:
            if isinstance(layer, layers.Dropout):  # whose mask depends on the dtype
                layer.rate = 0
            if isinstance(layer, kf.RReLU):  # whose slopes are rounded to it
                layer.lower = layer.upper = 0.25
        return model

    def run(model, weights):
        model.set_weights([a.astype(b.dtype) for a, b in zip(weights, model.weights, strict=True)])
        x = tf.cast(normal((32, *model.input_shape[1:]), "bfloat16"), model.input.dtype)
        return results(model, x, training)

    weights = (model := built(policy)).get_weights()
    found = run(kf.fuse(model), weights)
    stock = run(built("mixed_float16" if policy == "float32" else policy), weights)
    with tf.device("CPU"):
        exact = run(built("float64"), weights)
    precision = "bfloat16" if "bfloat16" in policy else "float16"
    assert_accurate(found[0], exact[0], precision, stock[0])
    ours, theirs = (
        [(a - b).ravel() for a, b in zip(side, exact, strict=True)][1:] for side in (found, stock)
    )
    medians = [np.median(np.abs(np.concatenate(errors))) for errors in (ours, theirs)]
    assert medians[0] <= 2 * medians[1]
    sizes = [np.linalg.norm(each) for each in exact[1:]]
    for index, (a, b, size) in enumerate(zip(ours, theirs, sizes, strict=True)):
        assert np.linalg.norm(a) <= max(
            2 * np.linalg.norm(b), 0.2 * size, UNIT[precision] * max(sizes)
        ), index


def kernels_of(model, x, training=True, backward=False):
    def run(x):
        if not backward:
            return model(x, training=training)
        return with_gradients(lambda x: model(x, training=training), [x])

    return kernels_in(graph_ops(tf.function(run), x))


def check_fused(model, x=None, inside=(), tolerance=1e-9):
    """Fuses a float64 model, checks that it computes the same, and returns the report."""
    x = batch_for(model) if x is None else x
    stock = [results(model, x, training) for training in (True, False)]
    assert kf.fuse(model, inside) is model
    # An eager call runs a subclass as it is written.
    jit = False if any(map(runs_user_code, model._flatten_layers())) else None
    for training, expected in zip((True, False), stock, strict=True):
        with mock.patch.object(regions, "run", wraps=regions.run) as run:
            assert_same(results(model, x, training, jit), expected, tolerance)
        assert run.called, f"no kernel ran with training={training}"
    if not model.compiled:
        model.compile(jit_compile=False)
    return kf.fusion_report(model)


def patterns(report):
    return [entry.note for entry in report.fused]


def reasons(report):
    return [entry.note for entry in report.left]


class Residual(layers.Layer):
    """A subclassed block, as tutorials write it."""

    def __init__(self, filters=8, strides=1, **kwargs):
        super().__init__(**kwargs)
        self.convs = [layers.Conv2D(filters, 3, s, "same", use_bias=False) for s in (strides, 1)]
        self.norms = [layers.BatchNormalization() for _ in self.convs]
        self.project = layers.Conv2D(filters, 1, strides) if strides > 1 else None
        self.adds = True

    def build(self, input_shape):
        self.call(keras.Input(batch_shape=input_shape))

    def call(self, x, training=None):
        y = keras.ops.relu(self.norms[0](self.convs[0](x), training=training))
        y = self.norms[1](self.convs[1](y), training=training)
        return keras.ops.relu(y + (self.project(x) if self.project else x) if self.adds else y)
