"""What a layer, RMS or group norm takes in before and after itself."""

import random
import re

import keras
import pytest
import tensorflow as tf
from fusing import (
    assert_as_accurate,
    assert_same,
    batch_for,
    check_fused,
    model_of,
    patterns,
    results,
)
from helpers import f64, ops_that_run, with_gradients
from keras import layers, ops
from normed_networks import NETWORKS, conv, embedding, mlp, normed
from portable import seeds
from small_networks import LayerScale, norm

import keras_fused as kf

SHAPE = (6, 5, 8)


@pytest.mark.usefixtures("fused_inference")
@pytest.mark.parametrize("shape", [SHAPE, (None, None, 8)], ids=str)
@pytest.mark.parametrize("network", NETWORKS)
def test_equals_stock(network, shape):
    """In float32, since a GELU stays stock in float64."""
    notes = patterns(check_fused(model_of(network, shape), tolerance=1e-3))
    assert [each for each in NETWORKS[network] if each not in "; ".join(notes)] == [], notes


@pytest.mark.parametrize("network", NETWORKS)
def test_on_the_matrix_kernels(network, generation, pretend):
    pretend(xla=True, onednn=False)
    assert_as_accurate(lambda: model_of(network, SHAPE), "mixed_bfloat16", True)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("network", NETWORKS)
def test_a_batch_of_one_under_xla(network, pretend):
    model = model_of(network, SHAPE)
    stock = results(model, x := batch_for(model, 1), True)
    pretend(xla=True, onednn=False)
    assert_same(results(kf.fuse(model), x, True, jit=True), stock, 1e-7)


@pytest.mark.usefixtures("float64")
def test_a_convolution_does_not_keep_its_normalised_input(pretend):
    pretend(xla=True, onednn=False)
    report = check_fused(model_of(lambda x: conv(normed(x)), SHAPE), tolerance=1e-7)
    assert patterns(report) == ["group norm, activation, convolution"]
    (kept,) = (line for line in report.plan.splitlines() if "keeps" in line)
    assert re.fullmatch(r".*MB: in0, t\d+", kept), "more than the input and the table is kept"


@pytest.mark.usefixtures("float64")
def test_a_shortcut_may_be_the_norms_own_input():
    model = model_of(lambda x: layers.GroupNormalization(2)(y := conv(x)) + y, SHAPE)
    assert patterns(check_fused(model, tolerance=1e-7)) == ["group norm, sum"]


@pytest.mark.usefixtures("float64")
def test_one_embedding_may_serve_the_whole_batch():
    x, time = keras.Input(SHAPE), keras.Input((1, 1, 8))
    y = layers.GroupNormalization(2)(conv(x) + time)
    model = keras.Model([x, time], conv(ops.silu(y * time + time)))
    x, time = batch_for(model)
    check_fused(model, [x, time[:1]], tolerance=1e-7)
    check_fused(kf.unfuse(model), [x[:1], time], tolerance=1e-7)


def test_a_second_backward_pass_reads_the_same_tensors():
    model = kf.fuse(model_of(lambda x: mlp(layers.LayerNormalization()(x)), SHAPE))

    def twice(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = model(x, training=True)
        return [tape.gradient(y, x, weight * tf.ones_like(y)) / weight for weight in (1, 2)]

    for run in (twice, tf.function(twice), tf.function(twice, jit_compile=True)):
        first, second = map(f64, run(batch_for(model)))
        assert_same([second], [first], 1e-5)


def random_network(seed):
    """Each step reads one of the newest tensors, and all have one shape."""
    rng = random.Random(seed)

    def network(x):
        tensors = [x]

        def pick():
            return tensors[-1 - min(int(rng.expovariate(1.3)), len(tensors) - 1)]

        def frozen():
            return {"trainable": rng.random() < 0.8}

        def adapted(x):
            y = (up := layers.Dense(16, "silu"))(x) * layers.Dense(16, **frozen())(x)
            y = (down := layers.Dense(8, use_bias=rng.random() < 0.5))(y)
            for layer in rng.sample([up, down], rng.randint(0, 2)):
                layer.enable_lora(2, b_initializer="random_normal")
            return rng.choice([y, LayerScale()(y)])

        norms = [
            lambda x: layers.GroupNormalization(rng.choice([1, 2, -1]), **frozen())(x),
            lambda x: layers.LayerNormalization(center=rng.random() < 0.7, **frozen())(x),
            lambda x: layers.RMSNormalization()(x),
        ]
        sums = [lambda x: x + pick(), lambda x: pick() + x, lambda x: x + embedding(pick())]
        readers = [
            lambda x: conv(x, 8, rng.choice([1, 3]), use_bias=rng.random() < 0.7, **frozen())
        ]
        readers += [adapted, lambda x: layers.Dense(8)(x)]
        readers += [lambda x: layers.Conv2D(8, 3)(layers.ZeroPadding2D()(x))]
        others = [ops.silu, ops.tanh, norm, lambda x: x * embedding(pick())]
        for _ in range(rng.randint(2, 4)):
            for kinds, share in [
                (sums, 0.6),
                (norms, 1),
                (sums, 0.3),
                (others, 0.6),
                (readers, 0.8),
            ]:
                if rng.random() < share:
                    tensors.append(rng.choice(kinds)(pick()))
        return [tensors[-1], *(y for y in tensors[1:-1] if rng.random() < 0.1)]

    return network


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("seed", seeds(24, 300))
def test_a_random_network_equals_stock(seed, pretend):
    rng, model = random.Random(seed), model_of(random_network(seed), SHAPE)
    x, training = batch_for(model), rng.random() < 0.8
    stock = results(model, x, training)
    pretend(xla=training and rng.random() < 0.5, onednn=False, lean=not training and seed % 2 == 0)
    assert_same(results(kf.fuse(model), x, training, rng.choice([None, False])), stock, 1e-6)


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_a_random_network_on_the_matrix_kernels(seed, generation, pretend):
    pretend(xla=True, onednn=False)

    def build():
        return model_of(lambda x: layers.Concatenate()(random_network(seed)(x)), SHAPE)

    assert_as_accurate(build, ["mixed_float16", "mixed_bfloat16", "float32"][seed % 3], True)


@pytest.mark.parametrize(("tuning", "products"), [("frozen", 4), ("whole", 6), ("LoRA", 14)])
def test_only_a_kernel_that_trains_gets_a_gradient(tuning, products):
    """Each layer has one product each way. LoRA adds one for its term, and four thin ones."""
    model = model_of(lambda x: mlp(layers.RMSNormalization()(x)), SHAPE)
    for layer in model.layers[2:]:
        if tuning == "LoRA":
            layer.enable_lora(2)
        layer.trainable = tuning != "frozen"
    variables = [w.value for w in kf.fuse(model).trainable_weights]

    @tf.function
    def step(x):
        return with_gradients(lambda x: model(x, training=True), [x], variables=variables)

    assert sum("MatMul" in op for op in ops_that_run(step, batch_for(model))) == products
