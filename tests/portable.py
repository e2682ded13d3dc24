"""Inputs, gradients and comparisons that work on every backend."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_fused import native


def seeds(quick, released):
    return [
        *range(quick),
        *(pytest.param(n, marks=pytest.mark.release) for n in range(quick, released)),
    ]


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def to_numpy(x):
    return np.asarray(ops.convert_to_numpy(ops.cast(x, "float32")), "float64")


def errors(ours, expected):
    """Returns the 2-norm of each difference, and of each expected tensor."""
    pairs = zip(keras.tree.flatten(ours), keras.tree.flatten(expected), strict=True)
    pairs = [(to_numpy(a), to_numpy(b)) for a, b in pairs]
    assert [a.shape for a, _ in pairs] == [b.shape for _, b in pairs]
    return np.array([[np.linalg.norm(a - b), np.linalg.norm(b)] for a, b in pairs]).T


def assert_near(ours, expected, tolerance=1e-4):
    """A gradient that batch norm cancels is held to the size of the largest float tensor."""
    error, size = errors(ours, expected)
    is_float = ["int" not in str(getattr(x, "dtype", "")) for x in keras.tree.flatten(expected)]
    bound = tolerance * (size + 0.01 * size.max(initial=0, where=is_float)) * is_float
    np.testing.assert_array_less(error, bound + 1e-30)


def with_gradients(function, *inputs):
    """Returns the output, and the gradient of each input."""
    inputs = [ops.convert_to_tensor(x) for x in inputs]
    out = function(*inputs)
    upstream = ops.cast(ops.cast(normal(tuple(out.shape), 99), "bfloat16"), out.dtype)
    return [out, *native.backend().vjp(function, inputs, upstream)]


def results(model, x, training=True):
    """Returns the output, all gradients and the new state, and leaves the model as it is."""
    state = [ops.convert_to_tensor(v) for v in model.non_trainable_variables]
    weights = [ops.stop_gradient(v.value + 0) for v in model.trainable_variables]

    def call(x, *weights):
        return model.stateless_call(weights, state, x, training=training)

    def run(x, *weights):
        return [*with_gradients(lambda *given: call(*given)[0], x, *weights), *call(x, *weights)[1]]

    if keras.backend.backend() == "jax":
        import jax

        run = jax.jit(run)
    return run(ops.convert_to_tensor(x), *weights)
