"""What the four pointwise ops have in common."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_accurate, assert_close, f64, normal, with_gradients

import keras_fused as kf

OPS = {
    "swiglu": kf.ops.swiglu,
    "swiglu_pair": lambda x: kf.ops.swiglu(x, tf.reverse(x, [0])),
    "swiglu_same": lambda x: kf.ops.swiglu(x, x),
    "rrelu": kf.ops.rrelu,
    "shuffle_channel": lambda x: kf.ops.shuffle_channel(x, 2),
    "clip": lambda x: kf.ops.clip(x, -0.5, 0.75),
}


@pytest.fixture(params=OPS)
def op(request):
    return OPS[request.param]


def reference(function, *inputs):
    with kf.kernels("reference"):
        return function(*inputs)


def test_matches_float64(op, dtype, mode):
    for shape in [(17, 2), (16, 14), (19, 3, 26), (16, 64), (301, 250)]:
        x = normal(shape, dtype)
        exact = reference(with_gradients, op, [tf.cast(x, "float64")])
        stock = reference(with_gradients, op, [x])
        for ours, a, b in zip(with_gradients(op, [x]), exact, stock, strict=True):
            assert ours.dtype == dtype
            assert_accurate(ours, a, dtype, b, str(shape))


def test_xla_gives_the_same(op, dtype):
    x = normal((33, 48), dtype)
    compiled = tf.function(lambda x: with_gradients(op, [x]), jit_compile=True, autograph=False)
    out, grad = compiled(x)
    expected = with_gradients(op, [x])
    assert_close(out, expected[0], 0)
    assert_accurate(grad, expected[1], dtype)


@pytest.mark.parametrize("shape", [(0, 6), (3, 0, 6), (3, 0)])
def test_empty(op, shape, mode, jit):
    x = tf.zeros(shape)
    out, grad = tf.function(lambda x: with_gradients(op, [x]), jit_compile=jit)(x)
    assert out.shape[:-1] == shape[:-1]
    assert grad.shape == shape


def test_unknown_dimensions(op, mode, jit):
    function = tf.function(op, [tf.TensorSpec((None, None, 8))], jit_compile=jit)
    width = op(tf.zeros((1, 1, 8))).shape[-1]
    assert function.get_concrete_function().structured_outputs.shape.as_list() == [
        None,
        None,
        width,
    ]
    for shape in [(4, 3, 8), (1, 5, 8)]:
        assert_close(function(normal(shape)), op(normal(shape)), 1e-6)


def test_nothing_is_overwritten(op, jit):
    def twice(x, upstream):
        hidden, grad = x * 2, upstream * 2
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            out = op(hidden)
        return out, tape.gradient(out, hidden, grad), hidden + 0, grad + 0

    x = normal((8, 16), "float64")
    upstream = normal(op(x).shape, "float64", 1)
    assert_close(tf.function(twice, jit_compile=jit)(x, upstream), reference(twice, x, upstream))


def test_second_derivative(op, jit):
    def penalty(x):
        def slope(x):
            return with_gradients(lambda x: op(x) ** 2, [x])[1]

        return with_gradients(slope, [x])

    x = normal((5, 6), "float64")
    assert_close(tf.function(penalty, jit_compile=jit)(x), reference(penalty, x))


def test_jacobian_forward_mode_and_vectorized_map(op):
    def derivatives(x):
        with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as forward:
            tape.watch(x)
            out = op(x)
        return tape.jacobian(out, x), forward.jvp(out), tf.vectorized_map(op, tf.stack([x, -x]))

    x = normal((3, 4), "float64")
    assert_close(derivatives(x), reference(derivatives, x))


def test_hessian_vector_product(op):
    def product(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as forward:
            _, grad = with_gradients(lambda x: op(x) ** 2, [x])
        return forward.jvp(grad)

    x = normal((3, 4), "float64")
    assert_close(product(x), reference(product, x))


def test_nan_and_infinity(op, dtype):
    special = [np.nan, np.inf, -np.inf, 0.25]
    x = tf.cast([special * 2, [0.5] * 8], dtype)
    out, expected = f64(op(x)), f64(reference(op, x))
    np.testing.assert_allclose(out, expected, rtol=0.01)
    assert np.isnan(out[0, 0])
    for bad in special[:2]:
        _, grad = with_gradients(op, [x[1:]], lambda out, bad=bad: tf.ones_like(out) * bad)
        np.testing.assert_array_equal(f64(grad), bad)


def test_size_that_depends_on_data(op):
    def masked(x):
        return op(tf.boolean_mask(x, x[:, 0] > 0))

    x = normal((9, 4))
    expected = reference(masked, x)
    assert_close(tf.function(masked)(x), expected, 1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"jit_compile=False.*reference"):
        tf.function(masked, jit_compile=True)(x)


def test_integers_are_refused(op):
    with pytest.raises(ValueError, match="int32"):
        op(tf.zeros((2, 4), "int32"))


def test_symbolic_tensors(tmp_path):
    x = keras.Input((8,))
    y = kf.ops.clip(kf.ops.rrelu(kf.ops.swiglu(kf.ops.shuffle_channel(x, 2))), max_value=0.5)
    assert y.shape == (None, 4)
    model = keras.Model(x, y)
    model.save(tmp_path / "model.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "model.keras")(normal((3, 8))), model(normal((3, 8)))
    )
