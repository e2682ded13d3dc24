"""Wherever `fuse` sees no gain, it leaves the stock layers whole, and says so.

Which patterns gain is a matter of speed, which the benchmarks judge. These tests hold for any
choice.
"""

import collections

import keras
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, model_of, results
from helpers import HAS_GPU, graph_ops, kernels_in, ops_that_run
from keras import layers, ops
from samples import conv_norm
from small_networks import excited

import keras_fused as kf
from keras_fused.bench.kits import stock_shuffle, stock_swiglu

pytestmark = pytest.mark.usefixtures("float64")


def norm(x, **options):
    return layers.BatchNormalization(**options)(x)


def depthwise(x, size=3):
    return norm(layers.DepthwiseConv2D(size, padding="same")(x))


def gated(x):
    return x * ops.max(x, (1, 2), keepdims=True)


NETWORKS = {
    "a lone gate": stock_swiglu,
    "a lone shuffle": lambda x: stock_shuffle(x, 4),
    "a frozen norm": lambda x: ops.relu(norm(layers.Conv2D(8, 3)(x), trainable=False)),
    "a convolution": conv_norm,
    "a depthwise one": lambda x: ops.relu(depthwise(conv_norm(x))),
    "a wide window": lambda x: ops.silu(depthwise(x, 5)),
    "a gate that joins no group": lambda x: gated(ops.silu(depthwise(ops.silu(conv_norm(x)), 2))),
    "a squeeze-and-excite": lambda x: excited(ops.relu(depthwise(x))),
    "a norm of one row": lambda x: layers.LayerNormalization()(layers.Flatten()(x)),
}
TARGETS = {  # where stock layers are at their best, and whether that is in training
    "XLA on a GPU": ({"gpu": True, "xla": True, "onednn": False}, True),
    "inference with oneDNN": ({"gpu": False, "xla": False, "onednn": True}, False),
}


def layers_in(entries):
    return {name for entry in entries for name in entry.layers}


def traced(model, training):
    return graph_ops(tf.function(lambda x: model(x, training=training)), batch_for(model))


def counted(model, training):
    """Counts the ops that compute something. An `Identity` or a constant costs nothing."""
    function = tf.function(lambda x: model(x, training=training))
    found = collections.Counter(
        op.type for op in function.get_concrete_function(batch_for(model)).graph.get_operations()
    )
    return {kind: count for kind, count in found.items() if kind not in ("Identity", "Const")}


@pytest.mark.filterwarnings("ignore:.*nothing to fuse")
@pytest.mark.parametrize("target", TARGETS)
def test_what_is_left_runs_as_in_stock(target, pretend):
    """A model in which nothing is fused has the very ops of the stock one, and not one more."""
    fields, training = TARGETS[target]
    pretend(**fields)
    has_kernels = []
    for name, network in NETWORKS.items():
        model = model_of(network)
        stock, nodes = results(model, batch_for(model), training), counted(model, training)
        assert_same(results(kf.fuse(model), batch_for(model), training, jit=False), stock)
        has_kernels.append(bool(kernels_in(traced(model, training))))
        assert has_kernels[-1] or counted(model, training) == nodes, name
    assert set(has_kernels) == {False, True}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_report_accounts_for_what_xla_keeps(name, pretend):
    model = kf.fuse(model_of(NETWORKS[name]))
    pretend(gpu=True, xla=False, onednn=False)
    everything = kf.fusion_report(model)
    assert everything.fused
    assert kernels_in(traced(model, True))
    pretend(gpu=True, xla=True, onednn=False)
    report = kf.fusion_report(model)
    assert bool(report.fused) == bool(kernels_in(traced(model, True)))
    kept = layers_in(everything.fused) - layers_in(report.fused)
    assert kept <= layers_in(entry for entry in report.left if "XLA" in entry.note)


@pytest.mark.parametrize(("batch", "gains"), [(256, False), (16384, True)])
def test_a_dense_layers_norm_is_fused_only_if_it_is_large(batch, gains, pretend):
    pretend(gpu=True, xla=True, onednn=False, generations=frozenset({90}))
    x = keras.Input((64,), batch)
    model = keras.Model(x, ops.relu(norm(layers.Dense(256)(x))))
    assert bool(kf.fusion_report(model).fused) == gains


@pytest.mark.filterwarnings("error:.*nothing to fuse")
def test_no_warning_is_given_for_what_only_a_gpu_fuses(pretend):
    pretend(gpu=True, xla=True, onednn=False, generations=frozenset({90}))
    x = keras.Input((16, 16, 3), dtype="bfloat16")
    y = layers.Conv2D(64, 3, activation="relu", dtype="mixed_bfloat16")(x)
    assert kf.fusion_report(kf.fuse(keras.Model(x, y))).fused


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_an_unknown_batch_runs_no_convolution_twice():
    model = kf.fuse(
        model_of(lambda x: conv_norm(ops.relu(conv_norm(ops.relu(norm(x)), 8, 3)), 8, 3))
    )

    @tf.function(input_signature=[tf.TensorSpec(model.input_shape, "float64")])
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, model.trainable_weights)

    assert ops_that_run(step, batch_for(model)).count("Conv2D") == 2
