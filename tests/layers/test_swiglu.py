import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from helpers import UNIT, assert_close, f64, graph_ops, normal, paddle, with_gradients

import keras_fused as kf


def test_paddle_packed(mode):
    case = paddle("swiglu_packed")
    x, grad = case["x"], case["grad_output"]
    assert_close(with_gradients(kf.ops.swiglu, [x], grad), [case["out"], case["grad_x"]])
    assert_close(kf.ops.swiglu_grad(grad, x), case["grad_x"])


def test_paddle_pair(mode):
    case = paddle("swiglu_pair")
    inputs, grads = [case["x"], case["y"]], [case["grad_x"], case["grad_y"]]
    assert_close(with_gradients(kf.ops.swiglu, inputs, case["grad_output"]), [case["out"], *grads])
    assert_close(kf.ops.swiglu_grad(case["grad_output"], *inputs), grads)


@pytest.mark.parametrize("axis", [0, 1, -2, 2])
def test_axis(axis, mode):
    def stock(x):
        gate, value = tf.split(x, 2, axis)
        return gate * tf.sigmoid(gate) * value

    x = normal((4, 6, 10), "float64")
    assert_close(with_gradients(kf.SwiGLU(axis, dtype="float64"), [x]), with_gradients(stock, [x]))


def test_extremes_are_finite_and_accurate(dtype):
    limits = ml_dtypes.finfo(dtype)
    big, tiny = float(limits.max) / 4, float(limits.tiny)
    gates = [-big, -1000, -100, -88, -20, -1e-3, 0, 1e-3, 20, 100, 1000, big]
    grid = np.meshgrid(gates, [-big, 1e-3, 1, big], [1e-3, 1, big])
    x, y, g = (tf.cast(each.ravel(), dtype) for each in grid)
    ours = [kf.ops.swiglu(x, y), *kf.ops.swiglu_grad(g, x, y)]
    x, y, g = (f64(each).astype(np.longdouble) for each in (x, y, g))
    with np.errstate(over="ignore", under="ignore"):
        on, off = 1 / (1 + np.exp(-x)), 1 / (1 + np.exp(x))
        exact = [x * on * y, on * (1 + x * off) * g * y, x * on * g]
    for found, wanted in zip(ours, exact, strict=True):
        finite = np.abs(wanted) < float(limits.max)
        np.testing.assert_allclose(f64(found)[finite], wanted[finite], 2 * UNIT[dtype], 64 * tiny)


def test_an_unwanted_gradient_is_not_computed():
    @tf.function
    def gate_gradient(x, y):
        return with_gradients(lambda x: kf.ops.swiglu(x, y), [x])[1]

    x, y = normal((3, 4)), normal((3, 4), seed=1)
    (node,) = (n for n in graph_ops(gate_gradient, x, y) if n.op == "KerasFused>SwiGLUGrad")
    assert (node.attr["want_x"].i, node.attr["want_y"].i) == (1, 0)
    assert_close(gate_gradient(x, y), with_gradients(kf.ops.swiglu, [x, y])[1])


def test_bad_shapes(mode):
    with pytest.raises(ValueError, match=r"\(None, 5\)"):
        kf.SwiGLU()(keras.Input((5,)))
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 2\)"):
        kf.SwiGLU()([tf.zeros((2, 3)), tf.zeros((3, 2))])
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 2\)"):
        kf.ops.swiglu(tf.zeros((2, 3)), tf.zeros((3, 2)))
    with pytest.raises(ValueError, match=r"grad_output.*\(2, 2\).*\(2, 4\)"):
        kf.ops.swiglu_grad(tf.zeros((2, 4)), tf.zeros((2, 4)))
    with pytest.raises(ValueError, match="axis=2"):
        kf.ops.swiglu(tf.zeros((2, 4)), axis=2)
