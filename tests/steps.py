"""Runs a training step of a model and of its fused twin, on any backend."""

import collections
import contextlib
import functools
import itertools
import random
from unittest import mock

import keras
import numpy as np
from keras import layers, ops, tree
from portable import assert_near

import keras_fused as kf
from keras_fused.runtime import SegmentedExecution, regions

IS_JAX, IS_TORCH = (keras.backend.backend() == name for name in ("jax", "torch"))
if IS_JAX:
    import jax
    from jax import numpy as jnp

    raw = {"add": jnp.add, "mul": jnp.multiply, "reshape": jnp.reshape, "cumsum": jnp.cumsum}
    raw_nn, scope = jax.nn, jax.named_scope
elif keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    raw = {"add": tf.add, "mul": tf.multiply, "reshape": tf.reshape, "cumsum": tf.cumsum}
    raw_nn, scope = tf.nn, tf.name_scope
else:
    import torch

    raw = {"add": torch.add, "mul": torch.mul, "reshape": torch.reshape, "cumsum": torch.cumsum}
    raw_nn, scope = torch.nn.functional, torch.profiler.record_function


def step(model, x, after=None):
    """Returns the outputs, gradients and new state. `after(model)` is added to the loss."""

    def forward(x):
        y = model(x, training=True)
        terms = [*(ops.sin(ops.cast(each, "float32")) for each in tree.flatten(y)), *model.losses]
        return sum(map(ops.sum, [*terms, *([after(model)] if after else [])])), y

    weights, others = model.trainable_variables, model.non_trainable_variables
    x = tree.map_structure(ops.convert_to_tensor, x)
    if IS_JAX:

        def loss(values, x):
            mapping = [*zip(weights, values, strict=True), *((v, v.value) for v in others)]
            with keras.StatelessScope(mapping, collect_losses=True) as state:
                total, y = forward(x)
            return total, (y, total, [state.get_current_value(v) for v in others])

        grads, found = jax.jit(jax.grad(loss, has_aux=True))([v.value for v in weights], x)
        return tree.flatten([found, grads])

    if IS_TORCH:
        torch.manual_seed(0)  # for a dropout without a seed
        total, y = forward(x)
        grads = torch.autograd.grad(total, [v.value for v in weights], materialize_grads=True)
        return tree.flatten([y, total, grads, [v.value.clone() for v in others]])

    def run(x):
        with tf.GradientTape() as tape:
            total, y = forward(x)
        return y, total, tape.gradient(total, [v.value for v in weights], None, "zero")

    # As in `fit`, the batch is unknown.
    specs = tree.map_structure(lambda each: tf.TensorSpec((None, *each.shape[1:]), each.dtype), x)
    found = tf.function(run, [specs], autograph=False)(x)
    return tree.flatten([found, [v.numpy() for v in others]])


@contextlib.contextmanager
def fused_nodes():
    """Yields a count of the kinds of node that the kernels compute meanwhile."""
    counts, run = collections.Counter(), regions.run

    def counted(region, *args):
        counts.update(type(node).__name__ for node in region.nodes)
        return run(region, *args)

    with mock.patch.object(regions, "run", counted):
        yield counts


@contextlib.contextmanager
def recomputed_nodes():
    """Yields a list of the nodes that the plans which run meanwhile compute twice."""
    nodes, run = [], SegmentedExecution.run

    def noted(execution):
        nodes.extend(node for segment in execution.plan.segments for node in segment.nodes)
        return run(execution)

    with mock.patch.object(SegmentedExecution, "run", noted):
        yield nodes


def twin(build, x, prepare):
    keras.utils.set_random_seed(0)
    model = build()
    model(x)
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(weight + 0.2 * rng.normal(size=weight.shape).astype("float32"))
    return prepare(model)


def compare(build, x, after=None, run=step, tolerance=2e-4, recompute=False):
    """Holds a fused model's step to stock's. Returns both models, and the nodes that were fused."""
    models, found = [], []
    with fused_nodes() as counts:
        for prepare in (lambda model: model, functools.partial(kf.fuse, recompute=recompute)):
            models.append(twin(build, x, prepare))
            random.seed(0)
            found.append(run(models[-1], x, after))
    assert_near(found[1], found[0], tolerance)
    assert [str(x.dtype) for x in found[1]] == [str(x.dtype) for x in found[0]]
    return *models, counts


class Router(layers.Layer):
    def call(self, x):
        self.load = ops.mean(x)
        return x * getattr(self, "gain", 1.0)


class Block(keras.Model):
    """Runs `action(self, y, x)` between two convolutions with their batch norms."""

    def __init__(self, action):
        super().__init__()
        self.action, self.router, self.runs, self.seen = action, Router(), 0, []
        self.convs = [layers.Conv1D(8, 3, padding="same") for _ in range(2)]
        self.norms = [layers.BatchNormalization(momentum=0.5) for _ in range(3)]
        self.gamma = self.add_weight((8,), "ones")
        self.total = self.add_weight((), "zeros", trainable=False)
        self.seeds, self.dropout = keras.random.SeedGenerator(1), layers.Dropout(0.5, seed=2)
        self.draws, self.numbers = np.random.default_rng(0), itertools.count(1)

    def build(self, shape):
        for layer in (*self.convs, *self.norms, self.router, self.dropout):
            layer.build(shape)

    def call(self, x):
        self.runs += 1
        y = self.action(self, self.norms[0](self.convs[0](x)), x)
        return self.norms[1](self.convs[1](y))
