"""The layers and `fuse` on every backend, against stock layers."""

import re

import keras
import normed_networks
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, errors, normal, results
from samples import every_layer, mobile_network, randomize
from small_networks import NETWORKS

import keras_fused as kf
from keras_fused.__main__ import main
from keras_fused.bench import kits

not_on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() == "tensorflow", reason="tests/frontend has them for TensorFlow"
)


def residual(kit, x):
    x = kit.shuffle(kit.block(x, [16], [3], [2], max_pool=(3, 2)), 4)
    x = kit.block(x, [8, 8, 32], [1, 3, 1], [1, 2, 1], shortcut=True, repeats=2)
    return kit.swiglu(kit.feed_forward(x, 24))


@pytest.mark.parametrize("training", [True, False])
def test_layers_equal_stock_layers(training, mode):
    found = []
    for kit in (kits.StockKit(), kits.FusedKit()):
        model = keras.Model(x := keras.Input((20, 18, 3)), residual(kit, x))
        weights = [weight for layer in kit.made for weight in layer.weights]
        for seed, weight in enumerate(weights):
            weight.assign(normal(weight.shape, seed) * 0.2 + (weight.name != "kernel"))
        out, grad, *rest = results(model, normal((8, 20, 18, 3)), training)
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        by_weight = dict(zip(map(id, variables), rest, strict=True))
        found.append([out, grad, *(by_weight[id(weight)] for weight in weights)])
    assert_near(*found)


@pytest.mark.usefixtures("fused_inference")
@pytest.mark.parametrize("training", [True, False])
def test_fuse_and_unfuse(training, mode):
    model, x = mobile_network(), normal((8, 12, 12, 3))
    stock = results(model, x, training)
    assert_near(results(kf.fuse(model), x, training), stock)
    assert len(kf.fusion_report(model).fused) >= 2
    assert_near(results(kf.unfuse(model), x, training), stock)


@not_on_tensorflow
@pytest.mark.parametrize("name", NETWORKS)
def test_memory_bound_ops(name):
    model = keras.Model(x := keras.Input((6, 8, 8)), NETWORKS[name][0](x))
    randomize(model)
    stock = results(model, x := normal((8, 6, 8, 8)))
    assert_near(results(kf.fuse(model), x), stock)
    model.compile(jit_compile=keras.backend.backend() == "jax")
    is_parted = (keras.backend.backend(), name) == ("torch", "scaled")  # by a subclass
    plan = kf.fusion_report(model).plan
    assert is_parted or all(f"{kernel}(" in plan for kernel in NETWORKS[name][1])


@not_on_tensorflow
@pytest.mark.parametrize("network", normed_networks.NETWORKS)
def test_normed_blocks(network):
    model = keras.Model(x := keras.Input((6, 8, 8)), network(x))
    randomize(model)
    stock = results(model, x := normal((8, 6, 8, 8)))
    assert_near(results(kf.fuse(model), x), stock)
    model.compile(jit_compile=keras.backend.backend() == "jax")
    assert "NormGrad(" in kf.fusion_report(model).plan


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_the_matrix_kernels_meet_the_accuracy_rule(policy, lowering):
    """Without a ReLU, whose flips would swamp the rounding."""

    def network(policy):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        y = x = keras.Input((9, 10, 24))
        for conv in (
            layers.Conv2D(72, 1),
            layers.DepthwiseConv2D(3, 1, "same"),
            layers.Conv2D(24, 1),
        ):
            conv.use_bias = False
            y = layers.BatchNormalization()(conv(y))
        model = keras.Model(x, layers.Add()([x, y]))
        randomize(model)
        return model

    x, unit = normal((7, 9, 10, 24)), 2**-8 if "bfloat" in policy else 2**-11
    exact = results(network("float32"), x)
    stock, size = errors(results(network(policy), x), exact)
    ours, _ = errors(results(kf.fuse(network(policy)), x), exact)
    cancelled = size < 1e-4 * size.max()
    bound = np.maximum(2 * stock, 2 * unit * np.where(cancelled, size.max(), size))
    np.testing.assert_array_less(ours, bound)


@pytest.mark.release
def test_every_layer_trains_in_fit(mode):
    model = keras.Sequential([kf.SwiGLUFeedForward(8), every_layer()])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(normal((24, 8, 8, 3)), np.arange(24) % 3, 8, 8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_mask_runs_the_stock_batch_norm(mode):
    tokens = np.arange(24).reshape(4, 6) % 5
    x = layers.Embedding(5, 8, mask_zero=True)(tokens)
    stock = ops.relu(layers.BatchNormalization()(x, training=True))
    assert_near(kf.FusedBatchNormReLU(synchronized=True)(x, training=True), stock)


@pytest.mark.release
def test_demo(capsys):
    main(["demo"])
    found = re.findall(r"(\w+): test accuracy ([\d.]+)%, [\d.]+ ms a step", capsys.readouterr().out)
    assert [(side, float(each) > 90) for side, each in found] == [("stock", True), ("fused", True)]


@pytest.mark.parametrize("options", [["swiglu", "rrelu", "tiny"], ["tiny", "--fuse", "--predict"]])
@pytest.mark.release
def test_bench(options, monkeypatch, tmp_path, capsys):
    from keras_fused.bench import measure, networks

    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setitem(
        networks.NETWORKS, "tiny", lambda kit, x: networks.classify(kit, residual(kit, x))
    )
    main(["bench", *options, "--mib", "1", "--size", "16", "--output", str(tmp_path / "results")])
    assert re.search(r"tiny \(.*\): [\d.]+x the speed", capsys.readouterr().out)
