import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, paddle, with_gradients

import keras_fused as kf


def test_paddle(mode):
    case = paddle("clip")
    x, grad, bounds = case["x"], case["grad_output"], (case["min_value"], case["max_value"])
    found = with_gradients(lambda x: kf.ops.clip(x, *bounds), [x], grad)
    assert_close(found, [case["out"], case["grad_x"]], 0)
    assert_close(kf.ops.clip_grad(grad, x, *bounds), case["grad_x"], 0)


@pytest.mark.parametrize(
    ("arguments", "out", "grad"),
    [
        ((0, 6), [0, 0, 3, 6, 6], [0, 1, 1, 1, 0]),
        ((0, 6, False), [0, 0, 3, 6, 6], [0, 0, 1, 0, 0]),
        ((0, None), [0, 0, 3, 6, 7], [0, 1, 1, 1, 1]),
        ((None, 6, False), [-1, 0, 3, 6, 6], [1, 1, 1, 0, 0]),
        ((None, None, False), [-1, 0, 3, 6, 7], [1, 1, 1, 1, 1]),
        ((3, 3), [3, 3, 3, 3, 3], [0, 0, 1, 0, 0]),
        ((np.float32(0), np.array(6.0)), [0, 0, 3, 6, 6], [0, 1, 1, 1, 0]),
    ],
)
def test_bounds(arguments, out, grad, dtype, mode):
    x = tf.cast([-1, 0, 3, 6, 7], dtype)
    assert_close(
        with_gradients(kf.Clip(*arguments, dtype=dtype), [x], tf.ones_like),
        [np.array(out), np.array(grad)],
        0,
    )
    assert_close(kf.ops.clip_grad(tf.ones_like(x), x, *arguments), np.array(grad), 0)


def test_tensor_bounds_get_gradients(mode, jit):
    inputs = [tf.constant([-3.0, -2, 1, 7]), tf.constant(0.0), tf.constant(6.0)]
    step = tf.function(lambda *x: with_gradients(kf.ops.clip, x, tf.ones_like), jit_compile=jit)
    assert_close(step(*inputs), [np.array([0, 0, 1, 6]), np.array([0, 0, 1, 0]), 2, 1], 0)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((2, 1), "min_value=2, max_value=1"),
        ((np.nan, 1), "min_value=nan"),
        ((0, "6"), "max_value='6'"),
    ],
)
def test_bad_bounds(bounds, message):
    for make in (kf.Clip, kf.activations.clip, lambda *bounds: kf.ops.clip([1.0], *bounds)):
        with pytest.raises(ValueError, match=message):
            make(*bounds)


def test_a_bound_is_a_scalar():
    with pytest.raises(ValueError, match=r"min_value.*\(2,\)"):
        kf.ops.clip([1.0, 2.0], tf.zeros(2))
