"""Random inputs, settings and graphs. The draws are seeded, so every run makes the same ones."""

import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, kernels_of, model_of, results
from helpers import assert_accurate, assert_close, normal, ones_for, with_gradients
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers, ops
from kernel_calls import DTYPES, SMALL_CALLS, lanes, matrix_calls, plain_calls, run_directly
from twin import compare_with_stock, make_block

import keras_fused as kf
from keras_fused import native
from keras_fused.rewrite import replay
from keras_fused.rewrite.group import Conditions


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
def test_depthwise_chains_equal_the_reference(shape, training, data):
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
def test_matrix_kernels_meet_the_accuracy_rule(precision, route, widths, size, training):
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
def test_operands_that_disagree_give_an_error(jit, call):
    """Some draws are valid calls. The rest are refused by name, and none ends the process."""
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
    message = f"KerasFused>{kernel}"
    try:
        run(tensors)
    except tf.errors.InvalidArgumentError as error:
        message = error.message
    assert f"KerasFused>{kernel}" in message


def convolution(kind, *args, **kwargs):
    return lambda x, _: kind(*args, padding="same", **kwargs)(x)


NODES = {
    "1x1": convolution(layers.Conv2D, 4, 1),
    "1x1 without bias": convolution(layers.Conv2D, 4, 1, use_bias=False),
    "3x3": convolution(layers.Conv2D, 4, 3, use_bias=False),
    "depthwise": convolution(layers.DepthwiseConv2D, 3, use_bias=False),
    "separable": convolution(layers.SeparableConv2D, 4, 3, use_bias=False),
    "padded": lambda x, _: layers.Conv2D(4, 3)(layers.ZeroPadding2D()(x)),
    "norm": lambda x, _: layers.BatchNormalization(momentum=0.5)(x),
    "frozen norm": lambda x, _: layers.BatchNormalization(trainable=False)(x),
    "inference norm": lambda x, _: layers.BatchNormalization()(x, training=False),
    "relu": lambda x, _: layers.ReLU()(x),
    "silu": lambda x, _: ops.silu(x),
    "tanh": lambda x, _: ops.tanh(x),
    "dropout": lambda x, _: layers.Dropout(0.25)(x),
    "pool": lambda x, _: layers.MaxPooling2D(2, 1, "same")(x),
    "padded pool": lambda x, _: layers.MaxPooling2D(3, 1)(layers.ZeroPadding2D()(x)),
    "pool of one": lambda x, _: layers.MaxPooling2D(1)(x),
    "add": lambda x, y: layers.Add()([x, y]),
    "+": lambda x, y: y + x,
    "*": lambda x, y: x * y,
}
PHRASES = [[name] for name in NODES] + [
    [conv, "norm", *rest] for conv in list(NODES)[:6] for rest in ([], ["relu"], ["add", "relu"])
]


@pytest.mark.usefixtures("float64")
@examples(60)
@given(
    st.lists(
        st.tuples(one_of(*PHRASES), one_of(1, 1, 1, 2, 3), st.integers(1, 4)),
        min_size=2,
        max_size=8,
    ),
    st.lists(st.integers(0, 20), max_size=2),
    st.booleans(),
    st.booleans(),
)
def test_random_graphs_through_fuse_and_unfuse(phrases, taps, training, against_xla):
    def network(x):
        ends, values = [x], [x]
        for names, first, second in phrases:
            y, other = ends[-min(first, len(ends))], ends[-min(second, len(ends))]
            for name in names:
                values.append(y := NODES[name](y, other))
            ends.append(y)
        return [y, *(values[tap % len(values)] * 2 for tap in taps)]

    model = model_of(network, (4, 3, 4))
    x = batch_for(model)
    stock = results(model, x, training)
    with warnings.catch_warnings(action="ignore"):
        kf.fuse(model)
    with mock.patch.object(replay, "Conditions", lambda mode, *_: Conditions(mode, against_xla)):
        assert_same(results(model, x, training), stock, 1e-7)
    assert not kernels_of(kf.unfuse(model), x)
