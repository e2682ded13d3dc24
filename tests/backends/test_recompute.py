"""`fuse(model, recompute=...)` keeps less, and changes no result, draw or state."""

import contextlib
import functools
import re
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, normal, results
from steps import IS_JAX, IS_TORCH, Block, recomputed_nodes, step, twin

import keras_fused as kf
from keras_fused.bench import zoo
from keras_fused.frontend.eager import EagerGraph
from keras_fused.ir.sizes import NOMINAL_BATCH

IMAGES = normal((4, 8, 8, 8))
TOKENS = np.random.default_rng(0).integers(0, 50, size=(4, 40)).astype("int32")


def conv_norm(x, filters):
    return layers.BatchNormalization(momentum=0.5)(layers.Conv2D(filters, 3, padding="same")(x))


def residual(depth=8, scope=lambda _: contextlib.nullcontext()):
    x = inputs = keras.Input(IMAGES.shape[1:])
    for index in range(depth):
        with scope(index):
            y = layers.Dropout(0.25)(layers.ReLU()(conv_norm(x, 16)))
            x = layers.ReLU()(layers.Add()([x, conv_norm(y, 8)]))
    return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))


def u_net():
    x = inputs = keras.Input(IMAGES.shape[1:])
    skips = []
    for _ in range(2):
        skips.append(x := ops.silu(conv_norm(ops.relu(conv_norm(x, 8)), 8)))
        x = layers.MaxPooling2D()(x)
    for skip in skips[::-1]:
        x = layers.Concatenate()([layers.UpSampling2D(interpolation="bilinear")(x), skip])
        x = ops.relu(conv_norm(ops.relu(conv_norm(x, 8)), 8))
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def without_patterns():
    hidden = [layers.Dense(8, activation="softplus") for _ in range(12)]
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), *hidden])


class Encoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 8, dropout=0.1)
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.up, self.down = layers.Dense(32, activation="gelu"), layers.Dense(16)
        self.dropout = layers.Dropout(0.2)

    def call(self, x):
        y = self.norms[0](x)
        x = x + self.dropout(self.attention(y, y))
        return x + self.down(self.up(self.norms[1](x)))


def transformer(length=40, masked=True):
    embedding = layers.Embedding(50, 16, mask_zero=masked)
    blocks = [Encoder() for _ in range(5)]
    return keras.Sequential(
        [keras.Input((length,), dtype="int32"), embedding, *blocks, layers.Dense(3)]
    )


MODELS = {residual: IMAGES, u_net: IMAGES, without_patterns: IMAGES, transformer: TOKENS}


def fused(build, x, recompute):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`fuse` found nothing")
        return twin(build, x, functools.partial(kf.fuse, recompute=recompute))


@pytest.fixture(autouse=True)
def _in_one_plan(as_on_a_cpu, monkeypatch):
    # PyTorch would plan a graph that recomputes nothing in parts, and count only what those keep.
    monkeypatch.setattr(EagerGraph, "needs_tracer", True)


@pytest.mark.parametrize("build", MODELS)
def test_a_step_gives_the_same_and_keeps_less(build):
    x = MODELS[build]
    plain, lean = fused(build, x, False), fused(build, x, True)
    with recomputed_nodes() as nodes:
        found = step(lean, x)
    assert nodes
    assert_near(found, step(plain, x), 1e-4)
    assert kf.fusion_report(lean).kept_bytes < 0.75 * kf.fusion_report(plain).kept_bytes


@pytest.mark.parametrize("mode", ["xla", "graph", "eager"])
@pytest.mark.parametrize("build", [residual, transformer])
def test_fit_ends_with_the_same_weights_and_state(build, mode):
    if IS_TORCH and mode == "xla":
        pytest.skip("`torch.compile` has tests of its own")
    if build is transformer and mode != "xla" and not IS_TORCH:
        pytest.skip("one model is enough without XLA")
    x, variables = np.concatenate([MODELS[build]] * 2)[:7], []
    for recompute in (False, True):
        model = fused(build, x, recompute)
        eager = {"run_eagerly": mode == "eager"}
        model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=mode == "xla", **eager)
        with recomputed_nodes() as nodes:
            model.fit(x, normal((7, *model.output_shape[1:])), 4, shuffle=False, verbose=0)
        assert bool(nodes) == recompute
        variables.append(model.variables)
    assert_near(*variables, 1e-3)


def test_a_share_is_reached_with_less_work_than_the_least():
    model = residual(16)
    whole, least = (kf.fusion_report(model, recompute=each) for each in (False, True))
    counts = []
    for share in (0.9, 0.7, 0.5):
        report = kf.fusion_report(model, recompute=share)
        assert least.kept_bytes < report.kept_bytes <= share * whole.kept_bytes
        counts.append(int(re.search(r"(\d+) of \d+ layers and ops run again", str(report))[1]))
    assert counts == sorted(set(counts))
    assert kf.fusion_report(model, recompute=1.0).plan == whole.plan


def test_a_share_that_cannot_be_reached_gives_the_least_and_one_warning():
    model = kf.fuse(residual(), recompute=0.01)
    least = kf.fusion_report(residual(), recompute=True).kept_bytes
    share = least / kf.fusion_report(residual()).kept_bytes
    with pytest.warns(UserWarning, match="recompute=0.01 cannot") as caught:
        step(model, IMAGES), step(model, IMAGES[:2])
    (message,) = (str(each.message) for each in caught if "recompute" in str(each.message))
    assert float(re.search(r"is (\S+) of", message)[1]) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("value", ["yes", None, -0.1, 1.5, float("nan"), [0.5]])
def test_a_bad_value_is_named(value):
    model = without_patterns()
    for function in (kf.fuse, kf.fusion_report, kf.benchmark):
        with pytest.raises(ValueError, match=re.escape(f"recompute={value!r}")):
            function(model, recompute=value)
    assert not kf.fusion_report(model).active


def test_inference_recomputes_nothing():
    model = kf.fuse(residual(), recompute=True)
    with recomputed_nodes() as nodes:
        model.predict(IMAGES, verbose=0)
    assert not nodes


def test_layers_in_a_remat_scope_are_fused_and_recomputed():
    def scope(index):
        return keras.RematScope("full") if index < 4 else contextlib.nullcontext()

    model = fused(functools.partial(residual, scope=scope), IMAGES, False)
    with recomputed_nodes() as nodes:
        found = step(model, IMAGES)
    assert_near(found, step(fused(residual, IMAGES, False), IMAGES), 1e-4)
    remat = {layer.name for layer in model.layers if layer._remat_mode}
    assert {node.name for node in nodes} <= remat
    assert sum(type(node).__name__ == "Norm" for node in nodes) == 8
    assert not kf.fusion_report(model).left


def test_a_whole_model_in_a_remat_scope():
    def build():
        with keras.RematScope("full"):
            return residual(4)

    with recomputed_nodes() as nodes:
        found = step(fused(build, IMAGES, False), IMAGES)
    assert_near(found, step(fused(functools.partial(residual, 4), IMAGES, False), IMAGES), 1e-4)
    assert nodes


def test_a_gradient_of_the_users_is_kept():
    @ops.custom_gradient
    def reversed_gradient(x):
        return x * 1, lambda *args, upstream=None: -(args[0] if upstream is None else upstream)

    def build():
        actions = [lambda _, y, x: ops.relu(y), lambda _, y, x: reversed_gradient(ops.tanh(y))] * 3
        return keras.Sequential([keras.Input((6, 8)), *map(Block, actions)])

    x = normal((4, 6, 8))
    with recomputed_nodes() as nodes:
        found = step(fused(build, x, True), x)
    assert nodes
    assert_near(found, step(twin(build, x, lambda model: model), x), 1e-3)


def test_second_derivatives():
    def penalty(model):
        def gradient(x):
            return results(model, x)[1]

        return kf.native.backend().vjp(gradient, [ops.array(IMAGES)], ops.array(IMAGES))

    build = functools.partial(residual, 3)
    assert_near(*(penalty(fused(build, IMAGES, each)) for each in (True, False)), 1e-3)


@pytest.mark.skipif(IS_JAX or IS_TORCH, reason="needs a tape")
def test_a_weight_that_the_loss_does_not_reach_gets_no_gradient():
    import tensorflow as tf

    inputs = keras.Input(IMAGES.shape[1:])
    x, side = conv_norm(inputs, 8), conv_norm(ops.relu(conv_norm(inputs, 8)), 8)
    for _ in range(6):
        x = ops.relu(conv_norm(x, 8))
    model = keras.Model(inputs, [x, ops.sum(side * ops.max(x), -1)])

    def missing():
        with tf.GradientTape() as tape:
            y = model(IMAGES, training=True)[0]
        return [grad is None for grad in tape.gradient(y, model.trainable_weights)]

    stock = missing()
    kf.fuse(model, recompute=True)
    with recomputed_nodes() as nodes:
        assert missing() == stock == [bool(each) for each in tf.function(missing)()]
    assert nodes


@pytest.mark.skipif(not IS_JAX, reason="only JAX says what a compiled step holds")
@pytest.mark.parametrize("recompute", [False, 0.7, True])
@pytest.mark.parametrize(
    "build", [lambda: zoo.MODELS["resnet18"](112), lambda: transformer(2000, masked=False)]
)
def test_the_predicted_peak_is_what_xla_allocates(build, recompute, exact_products):
    import jax

    model = kf.fuse(build(), recompute=recompute)
    weights = [x.value for x in model.trainable_variables]
    state = [x.value for x in model.non_trainable_variables]
    x = jax.ShapeDtypeStruct((NOMINAL_BATCH, *model.input_shape[1:]), model.inputs[0].dtype)

    def loss(weights, state, x):
        y, state = model.stateless_call(weights, state, x, training=True)
        return ops.mean(y**2), state

    lowered = jax.jit(jax.grad(loss, has_aux=True)).lower(weights, state, x)
    # On a CPU, XLA would drop the barriers and then merge what is computed twice.
    on_cpu = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    compiled = lowered.compile({} if kf.native.load().gpus else on_cpu)
    measured = compiled.memory_analysis().temp_size_in_bytes
    assert kf.fusion_report(model).peak_bytes == pytest.approx(measured, rel=0.15)
