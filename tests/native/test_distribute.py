"""`tf.distribute`, on two GPUs if there are two, and otherwise on two logical CPUs."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from functools import partial
from unittest import mock

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import model_of
from helpers import assert_accurate, assert_close, f64, normal, with_gradients
from keras import layers, ops
from processes import ROOT
from samples import every_family, every_layer, randomize
from small_networks import NETWORKS
from twin import make_block, watch_blocks

import keras_fused as kf
from keras_fused import native


@pytest.fixture(scope="session")
def strategy():
    """One for the process, since the collective ops of two would share their keys."""
    gpus = tf.config.list_logical_devices("GPU")
    return tf.distribute.MirroredStrategy(gpus[:2] if gpus[1:] else ["CPU:0", "CPU:1"])


def stock_network(x, synchronized=False):
    def norm(x):
        return layers.BatchNormalization(momentum=0.5, synchronized=synchronized)(x)

    x = layers.MaxPooling2D()(ops.relu(norm(layers.Conv2D(8, 3, padding="same")(x))))
    return ops.relu(norm(layers.Conv2D(16, 1)(ops.silu(norm(x)))) + norm(layers.Conv2D(16, 1)(x)))


@pytest.mark.release
def test_every_layer_trains_in_fit(strategy, mode):
    with strategy.scope():
        model = every_layer()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(normal((22, 8, 8, 3)), np.arange(22) % 3, 8, 8, verbose=0).history["loss"]
    assert history[-1] < history[0]
    for weight in model.trainable_weights:
        assert_close(*strategy.experimental_local_results(weight.value), 0)


@pytest.mark.parametrize("synchronized", [False, True])
@pytest.mark.release
def test_a_fused_model_trains_as_the_stock_one(synchronized, strategy):
    keras.config.set_dtype_policy("float64")
    x, y = normal((16, 6, 6, 8), "float64"), normal((16, 3, 3, 16), "float64")
    weights = []
    for change in (lambda model: model, kf.fuse):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = change(model_of(lambda x: stock_network(x, synchronized)))
            model.compile(keras.optimizers.SGD(0.1), "mse")
        with watch_blocks() as seen:
            model.fit(x, y, 8, 2, verbose=0, shuffle=False)
        weights.append(model.get_weights())
    assert seen
    assert_close(*weights, 1e-6)


@pytest.mark.release
def test_every_family_of_kernels_equals_one_replica(strategy, generation):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = normal((32, 16, 16, 8)), normal((32, 16))
    steps = []
    for scope, change in [
        (contextlib.nullcontext(), lambda model: model),
        (strategy.scope(), kf.fuse),
    ]:
        keras.utils.set_random_seed(0)
        with scope:
            model = change(every_family(synchronized=True))
            model.compile(
                keras.optimizers.SGD(0.1), "mse", jit_compile=False, auto_scale_loss=False
            )
        start = model.get_weights()
        model.fit(x, y, 32, verbose=0, shuffle=False)
        steps.append(
            np.concatenate(
                [(a - b).ravel() for a, b in zip(model.get_weights(), start, strict=True)]
            )
        )
    stock, ours = steps
    assert np.linalg.norm(ours - stock) < 0.02 * np.linalg.norm(stock)


@pytest.mark.parametrize("name", ["dense", "dropped", "excited"])
def test_memory_bound_ops_on_each_replica(name, strategy):
    keras.config.set_dtype_policy("float64")
    keras.config.set_floatx("float64")
    found = []
    for change in (lambda model: model, kf.fuse):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = change(model_of(NETWORKS[name][0], (6, 8, 8)))
            for layer in model.layers:
                layer.synchronized = name != "dropped"
        x = uneven((6, 6, 8, 8), "float64")
        found.append(
            on_replicas(strategy, model, x, normal((6, *model.output_shape[1:]), "float64"), 2)
        )
    assert_close(*found, 1e-7)


def train_once(layer, x, upstream):
    variables = [weight.value for weight in layer.trainable_weights]
    return with_gradients(lambda x: layer(x, training=True), [x], upstream, variables)


def on_replicas(strategy, layer, x, upstream, split):
    """Splits the batch after `split` rows, and returns what `on_one` does."""

    def shares(tensor):
        parts = [tensor[:split], tensor[split:]]
        return strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group]
        )

    step = tf.function(lambda x, upstream: strategy.run(partial(train_once, layer), (x, upstream)))
    first, second = strategy.experimental_local_results(step(shares(x), shares(upstream)))
    rows = [np.concatenate([a, b]) for a, b in zip(first[:2], second[:2], strict=True)]
    sums = [f64(a) + f64(b) for a, b in zip(first[2:], second[2:], strict=True)]
    return [*rows, *sums, *(weight.numpy() for weight in layer.non_trainable_weights)]


def on_one(layer, x, upstream):
    found = train_once(layer, x, upstream)
    return [*found, *(weight.numpy() for weight in layer.non_trainable_weights)]


def uneven(shape, dtype):
    """Rows whose mean depends on their place, so that each replica's statistics are its own."""
    return normal(shape, dtype) + tf.cast(tf.linspace(-2, 2, shape[0])[:, None, None, None], dtype)


SYNCHRONIZED = {"synchronized": True, "momentum": 0.5}
LAYERS = {
    "block": lambda: kf.FusedConvBNReLUBlock(
        [4, 16], [3, 1], 2, use_bias=True, shortcut=True, repeats=2, **SYNCHRONIZED
    ),
    "stem": lambda: kf.FusedConvBNReLUBlock(8, max_pool=(3, 2), **SYNCHRONIZED),
    "mobile": lambda: kf.FusedConvBNReLUBlock(
        [16, 16, 8], [1, 3, 1], depthwise=[False, True, False], shortcut=True, **SYNCHRONIZED
    ),
    "norm": lambda: kf.FusedBatchNormReLU(activation="silu", **SYNCHRONIZED),
    "pre-activation": lambda: kf.FusedBNReLUConv(4, **SYNCHRONIZED),
    "fused": lambda: kf.fuse(model_of(lambda x: stock_network(x, True))),
}


@pytest.mark.parametrize("split", [3, 5, 0], ids=["equal", "unequal", "empty"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.release
def test_synchronized_equals_one_replica(name, split, strategy, mode):
    if (name, split, mode) == ("fused", 0, "reference"):
        pytest.skip("these are the stock layers, which fail on an empty batch")
    keras.config.set_dtype_policy("float64")
    x = uneven((6, 6, 6, 8), "float64")
    with strategy.scope():
        shared = LAYERS[name]()
        upstream = normal(shared(x).shape, "float64", seed=1)
        randomize(shared)
    alone = LAYERS[name]()
    alone(x)
    alone.set_weights(shared.get_weights())
    assert_close(on_replicas(strategy, shared, x, upstream, split), on_one(alone, x, upstream))


@pytest.mark.parametrize("split", [8, 13, 16], ids=["equal", "unequal", "empty"])
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_synchronized_on_both_lowerings(precision, split, lowering, strategy):
    """Without ReLU, whose flips would drown the rounding, so that the accuracy rule applies."""
    shape = (16, 5, 5, 8)

    def block(precision):
        options = {"shortcut": True, "activation": None, "synchronized": True}
        return make_block(precision, shape, [8, 24], [3, 1], **options)

    x, upstream = uneven(shape, precision), normal((*shape[:3], 24), precision, seed=1)
    with strategy.scope():
        shared = block(precision)
    alone, exact = block(precision), block("float64")
    for other in (alone, exact):
        other.set_weights(shared.get_weights())
    with watch_blocks() as seen:
        ours = on_replicas(strategy, shared, x, upstream, split)
    assert {taken for taken, _ in seen} == {"direct", lowering}
    # Stock runs where the replicas do: a 16-bit filter gradient is coarser on some CPUs.
    with kf.kernels("reference"), tf.device(strategy.extended.worker_devices[0]):
        stock = on_one(alone, x, upstream)
        expected = on_one(exact, tf.cast(x, "float64"), tf.cast(upstream, "float64"))
    for index, (a, b, c) in enumerate(zip(ours, expected, stock, strict=True)):
        assert_accurate(a, b, precision, c, f"result {index}")


def test_one_all_reduce_each_way(lowering, strategy):
    shape = (4, 5, 5, 8)
    with strategy.scope():
        block = make_block("bfloat16", shape, [8, 24], 1, shortcut=True, synchronized=True)
    with mock.patch.object(
        native.backend(), "all_reduce", wraps=native.backend().all_reduce
    ) as spy:
        on_replicas(
            strategy, block, normal(shape, "bfloat16"), normal((4, 5, 5, 24), "bfloat16"), 2
        )
    norms, ways, replicas = 3, 2, 2
    assert spy.call_count == norms * ways * replicas


def test_synchronized_variance_survives_a_large_mean(strategy):
    x = 1000 + 0.01 * normal((4096, 2))
    with strategy.scope():
        layer = kf.FusedBatchNormReLU(momentum=0, synchronized=True)
        layer.build(x.shape)
    *_, variance = on_replicas(strategy, layer, x, tf.ones_like(x), 1000)
    np.testing.assert_allclose(variance, f64(x).var(0), rtol=0.01)


def test_each_replica_draws_its_own_slopes(strategy, mode):
    with strategy.scope():
        layer = kf.RReLU(0, 1, seed=1)
    x = -tf.ones((2, 10**6))
    slopes, gradients = on_replicas(strategy, layer, x, x, 1)
    assert_close(slopes, gradients, 0)
    neighbour = kf.RReLU(0, 1, seed=2)(x[0], training=True)
    correlations = np.corrcoef([*slopes, neighbour]) - np.eye(3)
    assert np.abs(correlations).max() < 0.005
    np.testing.assert_allclose(
        np.quantile(-slopes, [0.1, 0.5, 0.9], 1).T, [[0.1, 0.5, 0.9]] * 2, atol=0.005
    )


@contextlib.contextmanager
def workers(folder):
    """Starts the example twice on localhost."""
    with socket.create_server(("localhost", 0)) as a, socket.create_server(("localhost", 0)) as b:
        cluster = {"worker": [f"localhost:{each.getsockname()[1]}" for each in (a, b)]}
    command = [sys.executable, "-P", ROOT / "examples/multi_worker.py", folder, "--steps", "150"]
    with contextlib.ExitStack() as stack:
        started = []
        for index in (0, 1):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            settings = os.environ | {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": ""}
            process = subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


def finish(folder):
    with workers(folder) as started:
        logs = [each.communicate(timeout=300)[0] for each in started]
        assert [each.returncode for each in started] == [0, 0]
    weights = []
    with h5py.File(folder / "final.weights.h5") as file:
        file.visititems(
            lambda _, item: weights.append(item[()]) if hasattr(item, "shape") else None
        )
    return logs[0].splitlines(), weights


@pytest.mark.release
def test_a_killed_worker_resumes_to_the_weights_of_an_unbroken_run(tmp_path):
    log, unbroken = finish(tmp_path / "unbroken")
    assert float(log[-1].split()[-1]) < 0.5 * float(log[1].split()[-1])
    with workers(tmp_path / "broken") as (_, victim):
        assert any(line.startswith("step 30:") for line in victim.stdout)
        victim.kill()
    log, resumed = finish(tmp_path / "broken")
    assert 20 <= int(log[0].split()[-1]) < 150
    assert_close(resumed, unbroken, 0)
