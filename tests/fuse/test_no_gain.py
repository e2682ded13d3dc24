"""What `fuse` leaves because the framework runs it as fast."""

import dataclasses

import keras
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, kernels_of, model_of, patterns, reasons, results
from helpers import HAS_GPU, ops_that_run
from keras import layers, ops
from linked_networks import excited
from samples import conv_norm

import keras_fused as kf
from keras_fused.bench.kits import stock_shuffle, stock_swiglu
from keras_fused.native import library

pytestmark = pytest.mark.usefixtures("float64")


def norm(x):
    return layers.BatchNormalization()(x)


def test_what_xla_runs_as_fast_is_left_to_it(monkeypatch):
    loaded = dataclasses.replace(library.load(), gpus=[library.Gpu("A100", 80, 80, 164)])
    monkeypatch.setattr(library, "_outcome", lambda: loaded)

    def network(x):
        return stock_swiglu(stock_shuffle(ops.relu(conv_norm(x, 8, 3)), 4))

    model = kf.fuse(model_of(network))
    model.layers[2].trainable = False
    report = kf.fusion_report(model)
    assert not report.fused
    assert ["XLA runs it" in reason for reason in reasons(report)] == [True] * 3
    model.compile(jit_compile=False)
    assert len(kf.fusion_report(model).fused) == 3


@pytest.mark.parametrize(
    ("size", "pattern"),
    [
        (3, "2 convolutions, 2 batch norms, 2 activations"),
        (2, "2 convolutions, batch norm, activation"),
    ],
)
def test_a_gate_that_is_no_link_ends_a_chain(size, pattern, pretend):
    """XLA keeps the batch norm before it, unless that follows a depthwise kernel of ours."""

    def network(x):
        x = ops.silu(norm(layers.DepthwiseConv2D(size, use_bias=False)(ops.silu(conv_norm(x)))))
        return x * ops.max(x, (1, 2), keepdims=True)

    model = model_of(network)
    stock = results(model, batch_for(model), True)
    pretend(gpu=True, xla=True)
    assert patterns(kf.fusion_report(model)) == [pattern]
    assert_same(results(kf.fuse(model), batch_for(model), True, jit=True), stock)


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


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_inference_on_a_cpu_is_fused_only_around_depthwise_convolutions():
    dense = kf.fuse(model_of(conv_norm))
    mobile = kf.fuse(model_of(lambda x: norm(layers.DepthwiseConv2D(3)(conv_norm(x)))))
    assert kernels_of(dense, batch_for(dense), training=True)
    assert not kernels_of(dense, batch_for(dense), training=False)
    assert "Depthwise" in kernels_of(mobile, batch_for(mobile), training=False)
    assert "In inference on a CPU" in str(kf.fusion_report(dense))


def depthwise(x, size=3):
    return norm(layers.DepthwiseConv2D(size, padding="same")(x))


SLOWER_IN_INFERENCE = {
    "an exponential": (lambda x: ops.silu(depthwise(x)), "Depthwise"),
    "a wide window": (lambda x: ops.relu(depthwise(x, 5)), "Depthwise"),
    "a link": (lambda x: excited(ops.relu(depthwise(x))), "Squeeze"),
    "a plain MLP": (lambda x: layers.Dense(8)(layers.Dense(16, "gelu")(x)), "Activate"),
}


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("name", SLOWER_IN_INFERENCE)
def test_inference_on_a_cpu_leaves_what_onednn_runs_faster(name):
    body, kernel = SLOWER_IN_INFERENCE[name]
    keras.config.set_dtype_policy("float32")
    model = kf.fuse(model_of(body))
    assert kernel in kernels_of(model, batch_for(model), training=True)
    assert kernel not in kernels_of(model, batch_for(model), training=False)
