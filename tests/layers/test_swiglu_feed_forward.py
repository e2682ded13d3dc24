"""SwiGLUFeedForward against three stock Dense layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    HAS_GPU,
    assert_accurate,
    assert_close,
    graph_ops,
    kernels_in,
    normal,
    with_gradients,
)
from keras import layers
from samples import randomize
from twin import POLICIES

import keras_fused as kf
from keras_fused.native import matrix


@pytest.fixture
def hopper(monkeypatch):
    """Turns on the GEMMs with an epilogue. Without a GPU, their CPU emulations stand in."""
    if not HAS_GPU:
        monkeypatch.setattr(matrix, "architectures", lambda: {90})
    if matrix.generations() != {90}:
        pytest.skip("needs a Hopper GPU")


def made(dtype, shape, *args, **kwargs):
    layer = kf.SwiGLUFeedForward(*args, **kwargs, dtype=POLICIES.get(dtype, dtype))
    layer.build(shape)
    randomize(layer)
    return layer


def results(model, x):
    return with_gradients(model, [x], variables=[w.value for w in model.trainable_weights])


def stock_twin(layer, shape, policy):
    x = keras.Input(shape[1:], dtype=keras.DTypePolicy(policy).compute_dtype)
    parts = [layer.gate, layer.up, layer.down]
    gate, up, down = (layers.Dense(p.units, use_bias=p.use_bias, dtype=policy) for p in parts)
    model = keras.Model(x, down(layers.Activation(layer.activation, dtype=policy)(gate(x)) * up(x)))
    for theirs, ours in zip((gate, up, down), parts, strict=True):
        theirs.set_weights(ours.get_weights())
    weights = [w.value for each in (gate, up, down) for w in each.weights]
    return lambda x: with_gradients(model, [tf.cast(x, model.input.dtype)], variables=weights)


def check_accuracy(dtype, shape, *args, jit=None, **kwargs):
    layer, x = made(dtype, shape, *args, **kwargs), normal(shape, dtype)
    step = tf.function(lambda x: results(layer, x), jit_compile=jit)
    exact, stock = (stock_twin(layer, shape, p)(x) for p in ("float64", layer.dtype_policy.name))
    for index, (a, b, c) in enumerate(zip(step(x), exact, stock, strict=True)):
        assert_accurate(a, b, dtype, c, f"result {index}")
    return [node.op for node in graph_ops(step, x)]


@pytest.mark.parametrize("use_bias", [False, True])
def test_accuracy(use_bias, dtype, mode, jit):
    check_accuracy(dtype, (5, 7, 19), 33, 11, use_bias, jit=jit)


@pytest.mark.parametrize(
    ("shape", "widths"), [((16, 8), (8,)), ((3, 100, 72), (136, 24)), ((700, 520), (200, 456))]
)
@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_swiglu_rides_in_the_products(dtype, use_bias, shape, widths, hopper):
    found = check_accuracy(dtype, shape, *widths, use_bias=use_bias)
    assert found.count("KerasFused>FeedForwardGate") == 1
    assert "KerasFused>SwiGLU" not in found


@pytest.mark.parametrize("activation", ["gelu", "relu", "tanh"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_activations(dtype, activation, hopper):
    found = check_accuracy(dtype, (3, 100, 72), 136, activation=activation)
    assert ("KerasFused>FeedForwardGateGrad" in found) == (activation != "tanh")


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_each_block_takes_many_tiles(hopper):
    check_accuracy("bfloat16", (3000, 2056), 2824, jit=True)


def test_the_activated_tensor_has_one_reader(hopper):
    layer, x = made("bfloat16", (16, 8), 24), normal((16, 8), "bfloat16")
    nodes = graph_ops(tf.function(lambda x: results(layer, x)), x)
    (gate,) = (node.name for node in nodes if node.op == "KerasFused>FeedForwardGate")
    assert [node.op for node in nodes if gate in node.input] == ["MatMul"]


def test_an_empty_batch(dtype, hopper):
    found = results(made(dtype, (0, 8), 16, use_bias=True), normal((0, 8), dtype))
    assert found[0].shape == (0, 8)
    assert not any(np.any(each) for each in found)


def test_second_derivatives():
    layer, x = made("float64", (4, 6), 5, use_bias=True), normal((4, 6), "float64")
    found = with_gradients(lambda x: results(layer, x)[1], [x])
    with kf.kernels("reference"):
        assert_close(found, with_gradients(lambda x: results(layer, x)[1], [x]))


def test_weights_are_those_of_a_llama_checkpoint():
    layer = made("float32", (2, 6), 10, kernel_regularizer="l2", trainable=False)
    assert [w.path.split("/")[-2] for w in layer.weights] == ["gate", "up", "down"]
    assert [w.shape for w in layer.get_weights()] == [(6, 10), (6, 10), (10, 6)]
    assert not np.array_equal(*layer.get_weights()[:2])
    assert not layer.trainable_weights


def test_a_quantized_dense_runs_unfused():
    layer, x = made("float32", (4, 16), 32), normal((4, 16))
    before = layer(x)
    layer.up.quantize("int8")
    assert_close(layer(x), before, 0.05)
    assert kernels_in(graph_ops(tf.function(layer), x)) == {"SwiGLU"}


def test_lora_stays_fused():
    layer, x = made("float32", (4, 16), 32), normal((4, 16))
    layer.up.enable_lora(2, b_initializer="random_normal")
    step = tf.function(lambda x: results(layer, x))
    assert "FeedForwardGateGrad" in kernels_in(graph_ops(step, x))
    with kf.kernels("reference"):
        expected = results(layer, x)
    assert_close(step(x), expected, 1e-4)


def test_it_trains_and_is_saved(tmp_path, jit):
    layer = kf.SwiGLUFeedForward(16, 2, True, kernel_regularizer=keras.regularizers.L2(1e-4))
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), layers.Embedding(9, 8, mask_zero=True), layer]
    )
    model.compile("adam", "mse", jit_compile=jit)
    x, y = np.arange(24).reshape(8, 3) % 9, normal((8, 3, 2))
    losses = model.fit(x, y, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert len(model.losses) == 3
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), 0)


@pytest.mark.parametrize(
    ("arguments", "shape", "message"),
    [
        ((0,), (2, 4), "hidden_dim=0"),
        ((4, 2.5), (2, 4), "output_dim=2.5"),
        ((4, None, "no"), (2, 4), "use_bias='no'"),
        ((4,), (2, None), r"\(2, None\)"),
        ((4,), (2,), r"\(2,\)"),
    ],
)
def test_bad_input(arguments, shape, message):
    with pytest.raises(ValueError, match=message):
        kf.SwiGLUFeedForward(*arguments).build(shape)
