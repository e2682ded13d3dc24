"""The kernels of attention and of the cross-entropy, against NumPy's float64."""

import exact_transformers as exact
import numpy as np
import pytest
import tensorflow as tf
from helpers import HAS_GPU, f64, needs_gpu, normal, with_gradients
from kernel_calls import dtype_of, run_directly, widened
from portable import seeds

import keras_fused as kf
from keras_fused import native
from keras_fused.native import matrix


def runner(dtype):
    """On a GPU it goes through TensorFlow. On a CPU it has guard bytes."""

    def tensor(name, x):
        if isinstance(x, tuple):
            return tf.zeros(x, dtype_of(name, dtype))
        if not isinstance(x, np.ndarray):
            return x
        return tf.cast(widened(x), "bfloat16") if x.dtype == "uint16" else tf.constant(x)

    def run(kernel, arguments):
        if not HAS_GPU:
            return run_directly(native.load().module, kernel, arguments, dtype, guard=64)
        found = native.call(kernel, **{name: tensor(name, x) for name, x in arguments.items()})
        outputs = zip(
            native.load().module.kernels()[kernel].outputs, tf.nest.flatten(found), strict=True
        )
        return {each.name: f64(x) for each, x in outputs if x.shape != [0] or "Entropy" in kernel}

    native.load()
    return run


@pytest.mark.parametrize("seed", seeds(30, 200))
def test_random_shapes_and_masks(seed, dtype):
    run, forms = (
        runner(dtype),
        exact.precisions(dtype, min(matrix.architectures(), default=0), HAS_GPU),
    )
    if not forms:
        pytest.skip("this GPU has no such kernel")
    for tf32 in forms:
        exact.check_attention(run, exact.random_attention(seed), dtype, tf32)


@pytest.mark.parametrize("is_causal", [False, True])
def test_more_tiles_than_a_warp_looks_up_at_once(is_causal):
    problem = exact.random_attention(0) | {"shape": (1, 2, 2200, 2200), "depths": (8, 8)}
    problem["band"] |= {"left": 2100, "right": int(is_causal)}
    exact.check_attention(runner("float16"), problem, "float16")


def test_many_samples_add_to_the_gradient_of_one_bias():
    bias = normal((1, 2, 1500, 1500)).numpy()
    problem = exact.random_attention(0) | {"shape": (3, 2, 1500, 1500), "depths": (8, 8)}
    exact.check_attention(runner("float16"), problem | {"bias": bias}, "float16")


@needs_gpu
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_little_shared_memory(depth, limits):
    limits(64, 4)
    problem = exact.random_attention(0) | {"depths": (depth, depth)}
    exact.check_attention(runner("float16"), problem, "float16")


@pytest.mark.parametrize(("rows", "classes", "options"), exact.CROSS_ENTROPIES)
def test_cross_entropy(rows, classes, options, dtype):
    exact.check_cross_entropy(runner(dtype), rows, classes, dtype, **options)


def attend(query, key, bias=None):
    return kf.ops.attention(query, key, key, bias=bias, is_causal=True, dropout=0.1, seed=1)


def test_results_repeat_bit_for_bit():
    shapes = (3, 500, 8, 64), (3, 500, 2, 64), (1, 8, 500, 500)
    operands = [normal(shape, "float16") for shape in shapes]
    first, second = (with_gradients(attend, operands) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


@needs_gpu
@pytest.mark.xdist_group("huge")
def test_more_than_two_billion_elements():
    def gradients(x):
        return with_gradients(lambda x: kf.ops.attention(x, x, x), [x], tf.identity)

    sample = normal((1, 128, 8, 64), "float16")
    large = tf.concat([tf.tile(sample * 0.5, (1 << 14, 1, 1, 1))] * 2 + [sample], 0)
    for ours, own in zip(gradients(large), gradients(sample), strict=True):
        np.testing.assert_array_equal(ours[-1:], own)
