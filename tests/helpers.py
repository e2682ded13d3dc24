"""Inputs, gradients and the accuracy rule."""

import numpy as np
import pytest
import tensorflow as tf
from kernel_calls import UNIT, dtype_of, shapes_in
from processes import ROOT
from tensorflow.python.eager import context

HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def normal(shape, dtype="float32", seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def ones_for(arguments, dtype="float32"):
    """Returns the tensors of a call from `kernel_calls`."""
    shapes = shapes_in(arguments)
    return {name: tf.ones(shape, dtype_of(name, dtype)) for name, shape in shapes.items()}


def f64(x):
    return np.asarray(x).astype("float64")


def to_tf32(x):
    return tf.bitcast((tf.bitcast(x, "int32") + 0x1000) & ~0x1FFF, "float32")


def in_tf32(product, x, kernel):
    """Returns `product(x, kernel)`, with the operands of both passes rounded to TF32."""
    forward = tf.custom_gradient(lambda x: (to_tf32(x), lambda g: g))
    backward = tf.custom_gradient(lambda x: (tf.identity(x), to_tf32))
    return backward(product(forward(x), forward(tf.identity(kernel))))


def assert_accurate(ours, exact, precision, stock=None, name="", zero=0.0):
    """The error is at most twice stock's, or twice the unit roundoff, by the 2-norm.

    `zero` is the absolute tolerance for a tensor whose true value is zero.
    """
    ours, exact = f64(ours), f64(exact)
    assert ours.shape == exact.shape, name
    stock_error = 0 if stock is None else np.linalg.norm(f64(stock) - exact)
    bound = max(2 * stock_error, 2 * UNIT[precision] * np.linalg.norm(exact), zero)
    error = np.linalg.norm(ours - exact)
    assert error <= bound, f"{name}: error {error:.3g}, bound {bound:.3g}, stock {stock_error:.3g}"


def assert_close(ours, expected, tolerance=1e-9):
    for a, b in zip(tf.nest.flatten(ours), tf.nest.flatten(expected), strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert tuple(np.shape(a)) == tuple(np.shape(b))
            np.testing.assert_allclose(f64(a), f64(b), rtol=tolerance, atol=tolerance)


def with_gradients(function, inputs, upstream=None, variables=()):
    """Returns the output, then the gradient of each input and variable."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        out = function(*inputs)
    if upstream is None:
        upstream = tf.cast(normal(out.shape, "bfloat16", seed=99), out.dtype)
    elif callable(upstream):
        upstream = upstream(out)
    return [out, *tape.gradient(out, [*inputs, *variables], upstream)]


def paddle(case):
    with np.load(ROOT / "tests/data/paddle.npz") as data:
        found = {key.split("/")[1]: data[key] for key in data if key.startswith(f"{case}/")}
    return {name: tf.constant(v) if v.ndim else v.item() for name, v in found.items()}


def graph_ops(function, *inputs):
    """Returns every node of a traced function, and of the functions that it calls."""
    graph = function.get_concrete_function(*inputs).graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def ops_that_run(function, *inputs):
    """Returns the type of each node that TensorFlow's optimisations leave in a traced function."""
    context.enable_run_metadata()
    try:
        function(*inputs)
        graph = context.export_run_metadata().function_graphs[-1]
    finally:
        context.disable_run_metadata()
    return [node.op for node in graph.post_optimization_graph.node]


def kernels_in(nodes):
    return {node.op.removeprefix("KerasFused>") for node in nodes if "KerasFused" in node.op}
