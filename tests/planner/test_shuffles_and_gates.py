"""Shuffles, SwiGLU and gated MLPs in stock spellings."""

import pytest
import tensorflow as tf
from fusing import (
    assert_same,
    batch_for,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    results,
)
from keras import layers, ops

import keras_fused as kf
from keras_fused.bench.kits import stock_shuffle

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")

SHUFFLES = {
    "layers": lambda x: layers.Reshape((6, 6, 8))(
        layers.Permute((1, 2, 4, 3))(layers.Reshape((6, 6, 2, 4))(x))
    ),
    "ops": lambda x: ops.reshape(
        ops.transpose(ops.reshape(x, (-1, 6, 6, 4, 2)), (0, 1, 2, 4, 3)), (-1, 6, 6, 8)
    ),
    "channels first": lambda x: ops.reshape(
        ops.swapaxes(ops.reshape(x, (-1, 2, 3, 6, 8)), 1, 2), (-1, 6, 6, 8)
    ),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_shuffle(name):
    model = model_of(SHUFFLES[name])
    assert patterns(check_fused(model)) == ["channel shuffle"]
    assert kernels_of(model, batch_for(model)) == {"ShuffleChannel"}


@pytest.mark.parametrize(
    "shuffle", [lambda x: stock_shuffle(x, 2), lambda x: kf.ShuffleChannel(2)(x)]
)
@pytest.mark.parametrize("join", [layers.concatenate, lambda parts: ops.concatenate(parts, -1)])
def test_concatenate_and_shuffle(join, shuffle):
    model = model_of(lambda x: shuffle(join([x, ops.sin(x)])), (3, 5, 29))
    assert patterns(check_fused(model)) == ["concatenation, channel shuffle"]
    assert kernels_of(model, batch_for(model)) == {"ConcatShuffle"}


@pytest.mark.parametrize(("cut", "groups"), [(4, 2), (8, 4)])
def test_other_concatenations_stay(cut, groups):
    model = model_of(lambda x: stock_shuffle(ops.concatenate([x, x[..., :cut]], -1), groups))
    assert patterns(check_fused(model)) == ["channel shuffle"]


def halves(x, first, axis=-1):
    parts = ops.split(x, 2, axis)
    return ops.silu(parts[first]) * parts[1 - first]


@pytest.mark.parametrize(
    ("network", "nodes"),
    [
        (lambda x: halves(x, 0), 3),
        (lambda x: halves(x, 0, axis=1), 3),
        (lambda x: halves(x, 1), 2),
        (lambda x: layers.Multiply()([x, layers.Activation("silu")(layers.Dense(8)(x))]), 2),
    ],
)
def test_swiglu(network, nodes):
    (entry,) = check_fused(model_of(network)).fused
    assert (len(entry.layers), entry.note) == (nodes, "SwiGLU")


def dense(x, units=12, **options):
    return layers.Dense(units, **options)(x)


@pytest.mark.parametrize(
    ("network", "pattern"),
    [
        (lambda x: dense(halves(dense(x), 0)), "gated MLP"),
        (lambda x: dense(dense(x) * ops.silu(dense(x, use_bias=False))), "gated MLP"),
        (lambda x: dense(layers.multiply([dense(x), dense(x, activation="silu")])), "gated MLP"),
        (lambda x: dense(halves(dense(x), 1)), "SwiGLU"),
        (lambda x: dense(halves(dense(x), 0, axis=1)), "SwiGLU"),
        (lambda x: dense(ops.silu(dense(x)) * dense(x + 1)), "SwiGLU"),
        (lambda x: dense(halves(dense(x, lora_rank=2), 0)), "SwiGLU"),
        (lambda x: dense(halves(dense(x), 0), activation="relu"), "gated MLP"),
        (lambda x: dense(halves(dense(x), 0), activation="softplus"), "gated MLP"),
        (lambda x: [y := halves(dense(x), 0), dense(y)], "SwiGLU"),
    ],
)
def test_gated_mlp(network, pattern):
    assert patterns(check_fused(model_of(network))) == [pattern]


@pytest.mark.parametrize(
    "network",
    [
        lambda x: layers.MaxPooling2D()(ops.relu(layers.Conv2D(8, 3)(x))),
        lambda x: ops.silu(x) * x[..., :1],
        lambda x: [(s := ops.silu(x)) * x, s],
        lambda x: ops.reshape(ops.swapaxes(ops.reshape(x, (-1, 6, 6, 2, 4)), 2, 3), (-1, 6, 6, 8)),
        lambda x: ops.reshape(ops.swapaxes(ops.reshape(x, (-1, 6, 3, 4, 4)), 3, 4), (-1, 6, 6, 8)),
    ],
)
def test_lookalikes_stay(network):
    def exact_results():
        with tf.device("CPU"):  # cuDNN's gradients do not repeat bit for bit
            return results(model, batch_for(model), True)

    model = model_of(network)
    stock = exact_results()
    with pytest.warns(UserWarning, match="nothing to fuse.*fusion_report") as caught:
        kf.fuse(model)
    assert len(caught) == 1
    assert_same(exact_results(), stock, 0)
