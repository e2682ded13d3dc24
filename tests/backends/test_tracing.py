"""A subclass's code runs as it is written, and the stock layers in it are fused."""

import collections
import gc
import itertools
import random
import re
import sys
import threading
import types
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, normal
from steps import (
    IS_JAX,
    IS_TORCH,
    Block,
    compare,
    raw,
    raw_nn,
    recomputed_nodes,
    scope,
    step,
    twin,
)

import keras_fused as kf

X = normal((4, 6, 8))
only_jax = pytest.mark.skipif(not IS_JAX, reason="it is JAX's")
pytestmark = pytest.mark.usefixtures("as_on_a_cpu")


def gain_for_one_call(self, y, x):
    self.router.gain = 0.5
    y = self.router(y)
    self.router.gain = 1.0
    return y


def settings_for_one_call(self, y, x):
    norm = self.norms[2]
    norm.epsilon, norm.trainable = 3.0, False
    y = norm(y)
    norm.epsilon, norm.trainable = 1e-3, True
    return y


def mutated_list(self, y, x):
    pads = [[0, 0], [1, 0], [0, 0]]
    a = ops.pad(y, pads)
    pads[1] = [0, 1]
    return (a + 2 * ops.pad(y, pads))[:, 1:]


def in_blocks(self, y, x):
    try:
        with scope("inner"), keras.name_scope("keras"):
            y = raw_nn.relu(self.norms[2](y))
            raise KeyError
    except KeyError:
        return y


def by_size(self, y, x):
    batch = ops.shape(y)[0]
    return x + y / 0.5 * ops.floor(0.5 + keras.random.uniform((batch, 1, 1), seed=self.seeds))


def weight_changes_after_its_use(self, y, x):
    y = self.norms[2](y, training=False)
    self.norms[2].moving_mean.assign(ops.mean(ops.stop_gradient(y), (0, 1)))
    return self.norms[2](y, training=False) + self.norms[1](x, training=True)


def counter(self, y, x):
    self.total.assign(self.total + ops.stop_gradient(ops.mean(y)))
    return y * self.total


ACTIONS = {
    "a child's attribute": lambda self, y, x: self.router(y) * (1 + self.router.load),
    "a child's setting": gain_for_one_call,
    "a stock layer's settings": settings_for_one_call,
    "a mutated argument": mutated_list,
    "a tensor's attribute": lambda self, y, x: 2 * y if hasattr(y, "get_shape") else y,
    "a type test": lambda self, y, x: 2 * y if isinstance(y, keras.KerasTensor) else y,
    "an identity test": lambda self, y, x: y if self.dropout(y, training=False) is y else -y,
    "a dropped argument": lambda self, y, x: y * ops.quantile(x, 0.3, method="lower"),
    "a raw op": lambda self, y, x: raw["cumsum"](y, 1),
    "with and try": in_blocks,
    "an unknown size": by_size,
    "a weight that changes": weight_changes_after_its_use,
    "new statistics": lambda self, y, x: ops.sin(y + self.norms[0].moving_mean),
    "a norm that is called twice": lambda self, y, x: self.norms[0](ops.relu(y)),
    "a dropped result": lambda self, y, x: (self.norms[2](x), y)[1],
    "a variable": counter,
    "a loss": lambda self, y, x: self.add_loss(ops.mean(y * y)) or y,
    "a loss that is a tensor of a region": lambda self, y, x: self.add_loss(y) or ops.relu(y),
    "a new layer": lambda self, y, x: layers.Add()([layers.ReLU()(y), x]),
    "a list": lambda self, y, x: self.seen.append(1) or y * len(self.seen),
    "an iterator": lambda self, y, x: y * next(self.numbers),
    "NumPy's noise": lambda self, y, x: y + self.draws.normal(),
    "Python's noise": lambda self, y, x: y + random.random(),
    "a dropout twice": lambda self, y, x: self.dropout(y) + self.dropout(x),
    "a branch": lambda self, y, x: ops.cond(ops.sum(x) > 0, lambda: y, lambda: x * y),
    "a loop": lambda self, y, x: ops.fori_loop(0, 2, lambda _, z: z * self.gamma + x, y),
    "a weight on the left": lambda self, y, x: self.gamma * y - ops.exp(self.gamma),
    "a stopped gradient": lambda self, y, x: y + ops.stop_gradient(ops.tanh(y)),
}

NEEDING_RESULTS = {"a dropped argument", "new statistics", "a norm that is called twice"}
NEEDING_RESULTS |= {"a variable", "a loss that is a tensor of a region", "a branch"}
NEEDING_RESULTS |= {"a stock layer's settings", "a weight that changes"}


@pytest.mark.parametrize("name", ACTIONS)
def test_code_runs_as_written_and_as_often(name):
    stock, fused, nodes = compare(lambda: Block(ACTIONS[name]), X)
    assert fused.runs == stock.runs
    assert nodes["Norm"] >= 2


@pytest.mark.parametrize("name", ACTIONS)
def test_code_runs_as_often_where_its_tensors_are_recomputed(name):
    def build():
        return keras.Sequential([Block(ACTIONS[name]) for _ in range(3)])

    with recomputed_nodes() as nodes:
        stock, fused, _ = compare(build, X, tolerance=2e-3, recompute=True)
    assert [block.runs for block in fused.layers] == [block.runs for block in stock.layers]
    # On PyTorch no segment reaches across code that needs a result, and a block alone is too small.
    assert nodes or (IS_TORCH and name in NEEDING_RESULTS)


KEPT = []
Pair = collections.namedtuple("Pair", "first second")
PLACES = {
    "an attribute": (lambda self, y: setattr(self, "kept", y), lambda self: self.kept),
    "a list": (lambda self, y: self.seen.append(y), lambda self: self.seen[-1]),
    "a tuple in an object": (
        lambda self, y: setattr(self, "kept", types.SimpleNamespace(pair=Pair(1, (y,)))),
        lambda self: self.kept.pair.second[0],
    ),
    "a stock layer": (lambda self, y: vars(self.dropout).update(y=y), lambda self: self.dropout.y),
    "a global": (lambda self, y: KEPT.append((y,)), lambda self: KEPT.pop()[0]),
    "a closure": (lambda self, y: KEPT.append(lambda: y), lambda self: KEPT.pop()()),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_tensor_that_leaves_by_a_side_door(name):
    keep, read = PLACES[name]

    def action(self, y, x):
        keep(self, y)
        return ops.relu(y)

    assert compare(lambda: Block(action), X, lambda model: read(model) ** 2)[2]["Norm"] == 2


@pytest.mark.skipif(IS_TORCH, reason="there a tensor takes its value in place")
def test_a_tensor_that_cannot_be_followed_is_an_error():
    def action(self, y, x):
        KEPT.append((lambda kept: (yield kept))(y))
        return ops.relu(y)

    def read(model):
        y = next(KEPT.pop())
        if not IS_JAX:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                tape.watch(y)
        return y * 2

    model = twin(lambda: Block(action), X, kf.fuse)
    with pytest.raises((ValueError, SystemError)) as caught:  # in which TensorFlow 2.20 wraps it
        step(model, X, read)
    error = caught.value.__cause__ if caught.type is SystemError else caught.value
    assert re.search(f"{model.norms[0].name}.*store it on a layer", str(error))


def test_a_step_leaves_no_tensor_for_the_collector_to_find():
    model = twin(lambda: Block(ACTIONS["with and try"]), X, kf.fuse)
    with (
        mock.patch.object(gc, "collect") as collect,
        mock.patch.object(gc, "get_referrers") as find,
    ):
        step(model, X)
    assert not collect.called
    assert not find.called


def test_one_tensor_in_two_places_is_one_object():
    class Pairing(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def call(self, inputs):
            q, m = inputs
            return self.norm(q if m is q else q * m)

    def run(model, x, after):
        return step(keras.Model(given := keras.Input((6, 8)), model([given, given])), x[0])

    assert compare(Pairing, [X, X], run=run)[2]["Norm"]


@pytest.mark.parametrize("traces", [True, False])
def test_a_patched_class_runs_as_patched(traces, monkeypatch):
    def build():
        stack = [layers.BatchNormalization(), layers.Dropout(0.5), layers.BatchNormalization()]
        return keras.Sequential([keras.Input((6, 8)), *stack])

    def run(model, x, after):
        model(x)
        with monkeypatch.context() as patch:
            patch.setattr(
                layers.Dropout, "call", lambda self, x, training=None: call(self, x, True)
            )
            return [ops.convert_to_tensor(model.predict(x, verbose=0)) if traces else model(x)]

    call = layers.Dropout.call
    assert "Dropout" not in compare(build, X, run=run)[2]


class Masked(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.inner, self.supports_masking = (
            layers.LayerNormalization(),
            layers.Dense(8),
            True,
        )

    def call(self, x, mask=None):
        y = self.norm(x + self.inner(x))
        return y * ops.cast(mask[..., None], y.dtype) + 1


def padded_text(explicit):
    tokens = keras.Input((6,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(9, 8, mask_zero=True)(tokens))
    x = layers.Dense(8)(layers.Dense(16, "gelu")(Masked()(x)))
    mask = {"mask": ops.greater(tokens, 2)} if explicit else {}
    x = layers.LayerNormalization()(layers.BatchNormalization()(x, **mask))
    return keras.Model(tokens, [x, layers.GlobalAveragePooling1D()(x)])


TOKENS = np.array([[1, 2, 3, 4, 0, 0], [5, 6, 0, 0, 0, 0], [7, 8, 1, 2, 3, 4]], "int32")


def eagerly(model, x, after):
    y, pooled = model(x, training=True)
    return [y, pooled, layers.GlobalAveragePooling1D()(y), *model.non_trainable_variables]


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("run", [step, eagerly])
def test_masks_pass_through(run, explicit):
    *_, nodes = compare(lambda: padded_text(explicit), TOKENS, run=run)
    is_traced = run is step or IS_TORCH
    assert (nodes["LayerNorm"], nodes["Conv"], nodes["Norm"]) == (2 + is_traced, 2, 0)


def test_an_outputs_mask_reaches_the_loss():
    def loss(prepare):
        model = twin(lambda: padded_text(False), TOKENS, prepare)
        model.compile("sgd", ["mse", None])
        return model.train_on_batch(TOKENS, [normal((3, 6, 8)), normal((3, 8))])

    np.testing.assert_allclose(loss(kf.fuse), loss(lambda model: model), 1e-5)


def test_a_loader_thread_keeps_its_draws():
    def action(self, y, x):
        (loader := threading.Thread(target=lambda: draws.append(np.random.random()))).start()
        loader.join()
        return y + keras.random.normal((8,), seed=self.seeds)

    draws = []
    model = twin(lambda: Block(action), X, kf.fuse)
    kf.fusion_report(model)
    step(model, X)
    assert len({*draws, np.random.random()}) == len(draws) + 1


@only_jax
def test_a_cast_after_a_weak_product():
    def action(self, y, x):
        self.cast = ops.cast(ops.where(y > 0, 1.0, 0.0) * y, "float32")
        return y

    keras.config.set_dtype_policy("mixed_bfloat16")
    dtypes = []
    compare(lambda: Block(action), X, lambda m: dtypes.append(m.cast.dtype) or 0.0, tolerance=0.1)
    assert dtypes[0] == dtypes[1] == "float32"


def test_an_eager_call_fuses_around_a_subclass():
    def build():
        def conv_block():
            return layers.Conv1D(8, 3), layers.BatchNormalization(), layers.ReLU()

        branch = Block(lambda self, y, x: y if ops.sum(x) > 0 else -y)
        branch.compute_output_shape = lambda shape: shape
        return keras.Sequential([keras.Input((6, 8)), *conv_block(), branch, *conv_block()])

    def run(model, x, after):
        return [*(model(x * sign, training=True) for sign in (1, -1)), *model.weights]

    stock, fused, nodes = compare(build, X, run=run)
    assert nodes["Norm"] == (8 if IS_TORCH else 4)  # where the subclass is fused too
    assert fused.layers[3].runs == stock.layers[3].runs


class Nested(layers.Layer):
    def __init__(self, depth):
        super().__init__()
        self.norm, self.inner = layers.BatchNormalization(), Nested(depth - 1) if depth else None

    def build(self, shape):
        for layer in filter(None, (self.norm, self.inner)):
            layer.build(shape)

    def call(self, x):
        x = raw["cumsum"](self.norm(x), 1)
        return self.inner(x) if self.inner else x


@pytest.mark.parametrize("shape", ["deep", "long"])
def test_the_work_grows_linearly(shape):
    """Counts Python's calls, which unlike time do not depend on the machine."""

    def work(count):
        blocks = [Nested(count - 1)] if shape == "deep" else [Nested(0) for _ in range(count)]
        model, calls = keras.Sequential([keras.Input((6, 8)), *blocks]), itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            assert len(kf.fusion_report(kf.fuse(model)).fused) == count
        finally:
            sys.setprofile(None)
        return next(calls)

    work(1)
    assert work(24) < 4.4 * work(6)


def test_an_error_in_a_call_can_be_caught_around_it():
    def action(self, y, x):
        if self.seen and self.seen.pop():
            raise KeyError("wanted")
        return y

    def run(model, x, after):
        def again(model):
            model.seen.append(True)
            with pytest.raises(KeyError, match="wanted"):
                model(x, training=True)
            return 0.0

        return step(model, x, again)

    compare(lambda: Block(action), X, run=run)


def test_a_derivative_within_a_call():
    def action(self, y, x):
        def inner(z):
            return ops.tanh(self.norms[2](self.convs[0](z), training=False))

        return y + kf.native.backend().vjp(inner, [y], ops.ones_like(y))[0]

    assert compare(lambda: Block(action), X)[2]["Norm"] >= 2


def test_fuse_and_the_report_leave_no_mark():
    model = twin(lambda: Block(ACTIONS["a child's attribute"]), X, lambda model: model)
    runs, load, weights = model.runs, model.router.load, model.get_weights()
    with mock.patch.object(model, "action", side_effect=AssertionError):
        kf.fuse(model)
    assert kf.fusion_report(model).fused
    assert (model.runs, id(model.router.load)) == (runs, id(load))
    assert_near(model.get_weights(), weights, 1e-9)


@only_jax
@pytest.mark.parametrize("name", ["checkpoint", "jit", "vmap", "scan", "precision", "effects"])
def test_jaxs_transformations_within_a_call(name):
    import jax

    def precisely(self, y):
        with jax.default_matmul_precision("float32"):
            return self.convs[0](y)

    def with_effects(self, y):
        for number, x in enumerate([y, 0.0, y]):
            jax.debug.callback(lambda _, n=number: order.append(n), x, ordered=True)
        return y

    def inner(self):
        return lambda z: ops.relu(self.norms[2](z, training=False)) * self.gamma

    order = []
    actions = {
        "checkpoint": lambda self, y: jax.checkpoint(lambda z: inner(self)(z) + y)(y),
        "jit": lambda self, y: jax.jit(lambda z: inner(self)(z) + y)(y),
        "vmap": lambda self, y: jax.vmap(lambda z: z * y[0])(y),
        "scan": lambda self, y: jax.lax.scan(lambda c, z: (c + z * y[0], c), y[0], y)[1],
        "precision": precisely,
        "effects": with_effects,
    }
    assert compare(lambda: Block(lambda self, y, x: actions[name](self, y)), X)[2]["Norm"] == 2
    jax.effects_barrier()
    assert order == [0, 1, 2] * 4 * (name == "effects")
