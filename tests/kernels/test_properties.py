"""Random inputs and settings. The draws are seeded, so every run makes the same ones."""

import re

import numpy as np
import pytest
import tensorflow as tf
from fusing import results
from helpers import assert_accurate, assert_close, normal, ones_for, with_gradients
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernel_calls import DTYPES, SMALL_CALLS, lanes, matrix_calls, plain_calls, run_directly
from twin import compare_with_stock, make_block

import keras_fused as kf
from keras_fused import native


def examples(count):
    checks = list(HealthCheck)
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=checks
    )


def sizes(least=1):
    return st.tuples(st.integers(least, 3), st.integers(1, 6), st.integers(1, 6))


def one_of(*choices):
    return st.sampled_from(choices)


@examples(120)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=5), one_of(*DTYPES), st.data())
def test_pointwise_ops_equal_the_reference(shape, dtype, data):
    axis, groups = data.draw(one_of(1, -1)), data.draw(st.integers(1, 4))
    shape[axis] *= 2 * groups
    op = data.draw(
        one_of(
            lambda x: kf.ops.swiglu(x, axis=axis),
            lambda x: kf.ops.shuffle_channel(x, groups, "NCHW" if axis == 1 else "NHWC"),
            lambda x: kf.ops.clip(x, -0.5, 0.25 * groups, gradient_at_bounds=axis == 1),
            lambda x: kf.ops.rrelu(x, 0.125, 0.25 * groups),
        )
    )
    x = normal(shape, dtype)
    with kf.kernels("reference"), tf.device("CPU"):
        exact = with_gradients(op, [tf.cast(x, "float64")])
    for ours, expected in zip(with_gradients(op, [x]), exact, strict=True):
        assert_accurate(ours, expected, dtype)


@st.composite
def block_settings(draw):
    count = draw(st.integers(1, 3))

    def each(*choices):
        return draw(st.lists(one_of(*choices), min_size=count, max_size=count))

    shortcut = draw(st.booleans())
    return {
        "filters": each(1, 3, 8, 16, 24),
        "kernel_size": each(1, 1, 2, 3, (1, 3)),
        "strides": each(1, 1, 2),
        "padding": each("same") if shortcut else each("same", 1, ((0, 2), (2, 0))),
        "use_bias": each(False, True),
        "activation": each("relu", "relu6", "leaky_relu", "silu", "hard_silu", "tanh", None),
        "shortcut": shortcut,
        "repeats": draw(st.integers(1, 2)),
        "max_pool": draw(one_of(None, None, (2, 2), (3, 2), (3, 1, 1))),
        "center": draw(st.booleans()),
        "scale": draw(st.booleans()),
    }


@examples(60)
@given(block_settings(), sizes(0), one_of(1, 3, 8), one_of("NHWC", "NCHW"), st.booleans())
def test_blocks_equal_the_reference(options, size, width, data_format, training):
    shape = (*size, width) if data_format == "NHWC" else (size[0], width, *size[1:])
    block = make_block("float64", shape, **options, data_format=data_format, epsilon=0.1)
    x = normal(shape, "float64")
    ours = results(block, x, training)
    with kf.kernels("reference"):
        assert_close(ours, results(block, x, training), 1e-8)


@examples(60)
@given(
    st.tuples(st.integers(0, 2), st.integers(1, 19), st.integers(1, 19), st.integers(1, 35)),
    st.booleans(),
    st.data(),
)
def test_depthwise_regions_equal_the_reference(shape, training, data):
    def pair(*choices):
        return data.draw(st.lists(one_of(*choices), min_size=2, max_size=2))

    options = {
        "kernel_size": pair(3, 5),
        "strides": pair(1, 2),
        "padding": pair("same", 2, ((2, 2), (2, 3)), ((4, 0), (0, 4))),
        "activation": pair("relu", "relu6", "leaky_relu", "silu", "hard_silu", None),
    }
    block = make_block("float64", shape, [shape[3]] * 2, depthwise=True, **options, epsilon=0.1)
    x = normal(shape, "float64")
    ours = results(block, x, training)
    with kf.kernels("reference"):
        assert_close(ours, results(block, x, training), 1e-8)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@examples(3)
@given(st.lists(st.integers(1, 20), min_size=3, max_size=3), sizes(), st.booleans())
def test_matrix_kernels_meet_the_accuracy_rule(precision, lowering, widths, size, training):
    depth, *filters = (8 * each for each in widths)
    shape = (8 + size[0], 2 + size[1], 2 + size[2], depth)
    block = make_block(precision, shape, filters, 1, shortcut=True)
    compare_with_stock(block, normal(shape, precision.replace("tf", "float")), precision, training)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_length_and_misalignment(dtype):
    """The CPU kernels, between guard bytes."""
    module = native.load().module
    for width in range(1, 35):
        for kernel, arguments in plain_calls((1, 1 + width % 3, 1), width):
            aligned = run_directly(module, kernel, arguments, dtype, guard=64)
            # An element that the kernel skips keeps the guard's bytes, which are a NaN.
            assert not any(np.isnan(each).any() for each in aligned.values()), kernel
            for offset in range(1, lanes(dtype)):
                found = run_directly(module, kernel, arguments, dtype, offset, guard=64)
                assert all(np.array_equal(found[name], aligned[name]) for name in aligned), kernel


@examples(20)
@given(sizes(0), st.integers(1, 9), st.integers(1, 9), one_of(*DTYPES[:3]))
def test_matrix_kernels_keep_to_their_buffers(size, depth, width, dtype):
    for call in matrix_calls(size, depth * lanes(dtype), width * lanes(dtype), dtype):
        outputs = run_directly(native.load().module, *call, dtype, guard=64)
        assert not any(np.isnan(each).any() for each in outputs.values())


@st.composite
def broken_calls(draw):
    kernel, arguments = draw(one_of(*SMALL_CALLS))
    arguments, description = dict(arguments), native.load().module.kernels()[kernel]
    optional = [each.name for each in description.inputs if each.optional]
    for name in draw(st.lists(one_of(*sorted({*arguments, *optional})), min_size=1, max_size=2)):
        if name in description.attributes:
            arguments[name] = draw(one_of(-(2**63), -1, 0, 1, 3, 255, 2**31, 2**63 - 1))
        else:
            shapes = st.lists(one_of(0, 1, 2, 4, 6, 8), max_size=5).map(tuple)
            arguments[name] = draw(shapes | st.none() if name in optional else shapes)
    return kernel, arguments


@examples(100)
@given(broken_calls())
@pytest.mark.release
def test_operands_that_disagree_give_an_error(jit, call):
    """A draw that the kernel's planning accepts gives those shapes. Any other gives its error."""
    kernel, arguments = call
    tensors = ones_for(arguments)
    # Unknown ranks put the checks off until the kernel runs, or XLA compiles it.
    specs = {name: tf.TensorSpec(None, x.dtype) for name, x in tensors.items()}
    run = tf.function(
        lambda given: native.call(kernel, **arguments | given),
        [specs],
        jit_compile=jit,
        autograph=False,
    )
    shapes = {name: (tuple(x.shape), x.dtype.name) for name, x in tensors.items()}
    module = native.load().module
    attributes = {name: arguments.get(name, 0) for name in module.kernels()[kernel].attributes}
    try:
        expected = module.plan(kernel, shapes, attributes)
    except ValueError as error:
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(str(error))):
            run(tensors)
    else:
        found = tf.nest.flatten(run(tensors))
        for output, x in zip(module.kernels()[kernel].outputs, found, strict=True):
            assert output.name not in expected or list(x.shape) == list(expected[output.name][0])
