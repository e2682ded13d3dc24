import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_accurate, assert_close, f64, graph_ops, normal, paddle, with_gradients
from scipy import stats

import keras_fused as kf


def test_paddle_inference(mode):
    case = paddle("rrelu_eval")
    x, bounds = case["x"], (case["lower"], case["upper"])
    found = with_gradients(lambda x: kf.ops.rrelu(x, *bounds), [x], case["grad_output"])
    assert_close(found, [case["out"], case["grad_x"]])
    assert_close(kf.ops.rrelu(x, *bounds, return_noise=True)[1], case["noise"])


def test_paddle_training_gradient(mode):
    case = paddle("rrelu_train")
    assert_close(kf.ops.rrelu_grad(case["grad_output"], case["x"], case["noise"]), case["grad_x"])


def test_training_uses_the_noise_it_returns(dtype, mode):
    x = tf.concat([normal((1003,), dtype), tf.zeros(1, dtype)], 0)
    grad = normal(x.shape, dtype, 1)
    _, noise = kf.ops.rrelu(x, 0.25, 0.5, True, 7, return_noise=True)
    out, grad_x = with_gradients(lambda x: kf.ops.rrelu(x, 0.25, 0.5, True, 7), [x], grad)
    slopes = f64(noise)[f64(x) < 0]
    assert 0.25 <= slopes.min() < 0.26 < 0.49 < slopes.max() <= 0.5
    np.testing.assert_array_equal(f64(noise)[f64(x) >= 0], 1)
    assert_accurate(out, f64(x) * f64(noise), dtype)
    assert_accurate(grad_x, f64(grad) * f64(noise), dtype)
    assert_close(kf.ops.rrelu_grad(grad, x, noise), grad_x, 0)


def test_slopes_are_philox_on_every_device(jit):
    # The first known-answer vector of Philox4x32-10: a zero key and counter.
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8], "<u4")
    expected = (words.view("<u2") + 0.5) / 65536
    draws = []
    for device in tf.config.list_logical_devices():
        with tf.device(device.name):
            draw = tf.function(lambda x: -kf.ops.rrelu(x, 0, 1, True, 0), jit_compile=jit)
            draws += [draw(-tf.ones(n, d))[:35] for n in (35, 999) for d in ("float32", "float64")]
    assert_close(draws[0][:8], expected, 0)
    assert_close(draws, draws[:1] * len(draws), 0)


def test_each_compiled_call_has_its_own_slopes(mode, jit):
    layer = kf.RReLU()
    x = -tf.ones(256)
    step = tf.function(
        lambda x: with_gradients(lambda x: layer(x, training=True), [x], tf.ones_like),
        jit_compile=jit,
    )
    layer(x)
    first, second = step(x), step(x)
    assert step.experimental_get_tracing_count() == 1
    assert np.mean(f64(first[0]) != f64(second[0])) > 0.95
    for out, grad in (first, second):
        assert_close(-out, grad, 0)


def test_no_noise_is_stored():
    step = tf.function(lambda x: with_gradients(lambda x: kf.ops.rrelu(x, training=True), [x]))
    nodes = {node.op: node for node in graph_ops(step, normal((8,)))}
    assert nodes["KerasFused>RReLU"].attr["return_noise"].i == 0
    assert nodes["KerasFused>RReLUGrad"].attr["has_noise"].i == 0


def test_slopes_are_uniform_and_unrelated(mode):
    x = -tf.ones(1_000_000)
    first, second = kf.RReLU(0, 1), kf.RReLU(0, 1)
    draws = [-f64(layer(x, training=True)) for layer in (first, first, second)]
    draws += [-f64(kf.ops.rrelu(x, 0, 1, True, seed)) for seed in (1, 2, None, None)]
    for draw in draws:
        assert stats.kstest(draw, "uniform").pvalue > 1e-4
    shifted = [np.roll(draws[0], lag) for lag in (1, 2, 8)]
    assert np.abs(np.triu(np.corrcoef(draws + shifted), 1)).max() < 0.005


def test_seeds(mode):
    x = -tf.ones(64)
    assert_close(*(kf.RReLU(seed=3)(x, training=True) for _ in range(2)), 0)
    assert_close(*(kf.ops.rrelu(x, training=True, seed=3) for _ in range(2)), 0)
    generator = keras.random.SeedGenerator(3)
    assert not np.allclose(*(kf.ops.rrelu(x, training=True, seed=generator) for _ in range(2)))


def test_the_gradient_op_is_differentiable():
    inputs = [normal((9,), "float64", seed) for seed in range(3)]

    def grad_op(grad, noise):
        return kf.ops.rrelu_grad(grad, inputs[2], noise)

    with kf.kernels("reference"):
        expected = with_gradients(grad_op, inputs[:2])
    assert_close(with_gradients(grad_op, inputs[:2]), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.5, 0.1), "lower=0.5, upper=0.1"),
        ((-0.1, 0.1), "lower=-0.1"),
        ((0.1, 1.5), "upper=1.5"),
        ((float("nan"), 0.1), "lower=nan"),
        ((0.1, 0.2, "x"), "seed='x'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        kf.RReLU(*arguments)
