"""Each spelling that `fuse` takes, and each thing that it leaves."""

import keras
import pytest
import tensorflow as tf
from fusing import (
    assert_same,
    batch_for,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    reasons,
    results,
)
from keras import layers, ops
from samples import conv_norm

import keras_fused as kf

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")

CONV_BLOCK = "convolution, batch norm, activation"


def norm(x, **kwargs):
    return layers.BatchNormalization(**kwargs)(x)


def layer(kind, *args, **kwargs):
    return lambda x: kind(*args, **kwargs)(x)


ACTIVATIONS = {
    "ReLU": layer(layers.ReLU),
    "ReLU(6)": layer(layers.ReLU, 6),
    "ReLU(slope)": layer(layers.ReLU, negative_slope=0.25),
    "LeakyReLU": layer(layers.LeakyReLU, 0.125),
    "Activation(relu)": layer(layers.Activation, "relu"),
    "Activation(swish)": layer(layers.Activation, "swish"),
    "Activation(hard_swish)": layer(layers.Activation, "hard_swish"),
    "ops.relu": ops.relu,
    "ops.relu6": ops.relu6,
    "ops.silu": ops.silu,
    "ops.hard_silu": ops.hard_silu,
    "ops.leaky_relu": lambda x: ops.leaky_relu(x, 0.5),
    "activations.relu": lambda x: keras.activations.relu(x, max_value=1.5),
    "ELU": layer(layers.ELU, 0.5),
    "Activation(elu)": layer(layers.Activation, "elu"),
    "Activation(mish)": layer(layers.Activation, "mish"),
    "PReLU": layer(layers.PReLU, "random_normal", shared_axes=[1, 2]),
    "Clip": layer(kf.Clip, -0.5, 0.75),
    "open Clip": layer(kf.Clip, None, 0.75, gradient_at_bounds=False),
    "ops.tanh": ops.tanh,
    "ops.hard_sigmoid": ops.hard_sigmoid,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    assert patterns(check_fused(model_of(lambda x: ACTIVATIONS[name](conv_norm(x))))) == [
        CONV_BLOCK
    ]


@pytest.mark.parametrize(
    "activation", [layer(layers.ReLU, threshold=0.5), ops.gelu, ops.selu, layer(layers.PReLU)]
)
def test_another_activation_stays(activation):
    report = check_fused(model_of(lambda x: activation(conv_norm(x))))
    assert patterns(report) == ["convolution, batch norm"]


@pytest.mark.parametrize(
    "activation",
    [
        layer(layers.PReLU, "ones", shared_axes=[1, 2]),
        layer(kf.Clip, 0, 1),
        layer(kf.Clip, 0, 1, gradient_at_bounds=False),
        layer(kf.RReLU),
    ],
)
def test_the_gradient_at_a_kink(activation):
    model = model_of(lambda x: activation(conv_norm(x)))
    for weight in model.layers[2].trainable_weights:
        weight.assign(ops.zeros_like(weight))
    stock = results(model, x := batch_for(model), False)
    assert_same(results(kf.fuse(model), x, False), stock)
    assert not kernels_of(model, x, training=False) & {"Clip", "RReLU"}


def padded(kind, *args, **kwargs):
    return lambda x: kind(*args, **kwargs)(layers.ZeroPadding2D(((0, 1), (2, 1)))(x))


CONVOLUTIONS = {
    "bias": layer(layers.Conv2D, 5, 3, 2, "same"),
    "padded": padded(layers.Conv2D, 8, (3, 2), 2),
    "padded 1x1": padded(layers.Conv2D, 8, 1),
    "dilated": layer(layers.Conv2D, 8, 3, dilation_rate=2),
    "depthwise": padded(layers.DepthwiseConv2D, 3, 2, depth_multiplier=2),
    "separable": padded(layers.SeparableConv2D, 16, 3, 2, depth_multiplier=2),
    "separable without bias": layer(layers.SeparableConv2D, 4, 3, padding="same", use_bias=False),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    model = model_of(lambda x: layers.ReLU()(norm(CONVOLUTIONS[name](x))))
    (entry,) = check_fused(model).fused
    assert entry == (tuple(each.name for each in model.layers[1:]), CONV_BLOCK)


@pytest.mark.parametrize("options", [{"scale": False}, {"center": False}, {"axis": 3}])
def test_batch_norm_options(options):
    model = model_of(lambda x: ops.relu(norm(layers.Conv2D(8, 1)(x), **options)))
    assert patterns(check_fused(model)) == [CONV_BLOCK]


@pytest.mark.parametrize(("shape", "axis"), [((8,), -1), ((5, 8), 1), ((3, 4, 5, 2), -1)])
def test_batch_norm_of_any_rank(shape, axis):
    model = model_of(lambda x: ops.relu(norm(x, axis=axis)), shape)
    assert patterns(check_fused(model)) == ["batch norm, activation"]


def test_channels_first():
    def network(x):
        first = {"data_format": "channels_first"}
        y = ops.relu(norm(layers.Conv2D(6, 3, **first)(layers.ZeroPadding2D(**first)(x)), axis=1))
        return ops.relu(norm(layers.Conv2D(6, 1, **first)(y), axis=1) + x)

    assert len(check_fused(model_of(network)).fused) == 1


@pytest.mark.parametrize(
    ("activation", "pool", "fused"),
    [
        (ops.relu, padded(layers.MaxPooling2D, 3, 2), True),
        (ops.relu, layer(layers.MaxPooling2D, 3, 2, "same"), True),
        (lambda x: x, layer(layers.MaxPooling2D), True),
        (lambda x: x, padded(layers.MaxPooling2D, 3, 2), True),  # the zeros can win
        (lambda x: x, padded(layers.MaxPooling2D, 2), False),  # a window of zeros alone
        (ops.silu, layer(layers.MaxPooling2D), True),
        (ops.silu, layer(layers.MaxPooling2D, 3, 2), True),
        (ops.silu, padded(layers.MaxPooling2D, 3, 2), False),
    ],
)
def test_pools(activation, pool, fused):
    (pattern,) = patterns(check_fused(model_of(lambda x: pool(activation(conv_norm(x))))))
    assert ("max-pool" in pattern) == fused


SUMS = {"Add": lambda a, b: layers.Add()([a, b]), "+": lambda a, b: b + a}


@pytest.mark.parametrize("add", SUMS)
def test_residual_blocks_join_into_one_region(add):
    def network(x):
        for filters, strides in [(16, 1), (16, 1), (24, 2), (24, 1)]:
            y = conv_norm(ops.relu(conv_norm(x, 8, 3, strides)), filters, use_bias=True)
            x = ops.relu(
                SUMS[add](y, x if x.shape == y.shape else conv_norm(x, filters, 1, strides))
            )
        return x

    report = check_fused(model_of(network))
    assert patterns(report) == ["10 convolutions, 10 batch norms, 4 sums, 8 activations"]
    assert not report.left


@pytest.mark.parametrize("between", [layer(layers.Dropout, 0.5, (None, 1, 1, 1)), ops.relu])
def test_something_before_the_sum(between):
    def network(x):
        for _ in range(2):
            x = ops.relu(x + between(conv_norm(ops.relu(conv_norm(x, 4, 3)))))
        return x

    report = check_fused(model_of(network))
    assert len(report.fused) == 1
    assert not report.left


def test_an_idle_dropout_does_not_part_a_block():
    model = model_of(lambda x: ops.relu(x + layers.Dropout(0.5)(conv_norm(x))))
    check_fused(model)
    assert "AddV2" not in {op.type for op in ops_after_kernels(model)}


def ops_after_kernels(model):
    graph = tf.function(model).get_concrete_function(batch_for(model)).graph
    (kernel,) = (op for op in graph.get_operations() if "KerasFused" in op.type)
    return graph.get_operations()[graph.get_operations().index(kernel) :]


@pytest.mark.parametrize("use_bias", [False, True])
def test_pre_activation_blocks(use_bias):
    def network(x):
        for projects in (True, False):
            a = ops.relu(norm(x))
            y = layers.Conv2D(16, 1, use_bias=use_bias)(ops.relu(conv_norm(a, 8, 3)))
            x = y + (layers.Conv2D(16, 1, use_bias=use_bias)(a) if projects else x)
        return layers.Conv2D(4, 3, use_bias=False)(ops.relu(norm(x)))

    report = check_fused(model_of(network))
    assert patterns(report) == ["6 convolutions, 5 batch norms, 2 sums, 5 activations"]


@pytest.mark.parametrize("shape", [(9, 8, 3), (None, None, 3)])
def test_the_stem_and_the_shortcut_of_a_pre_activation_network(shape, jit):
    def network(x):
        x = padded(layers.MaxPooling2D, 3, 2)(padded(layers.Conv2D, 8, 3)(x))
        y = layers.Conv2D(8, 1, 2)(ops.relu(norm(x)))
        return y + layers.MaxPooling2D(1, 2)(x)

    model = model_of(network, shape)
    stock = results(model, batch_for(model), True)
    assert patterns(check_fused(model))[:2] == ["convolution, max-pool", "max-pool as a slice"]
    assert_same(results(model, batch_for(model), True, jit), stock)


class OwnConv(layers.Conv2D):
    def call(self, x):
        return 2 * super().call(x)


class OwnNorm(layers.BatchNormalization):
    def call(self, x, training=None):
        return super().call(x + 1, training=False)


def not_stock(kind):
    line = kind.call.__code__.co_firstlineno
    return f"its code is not Keras's own (`{kind.__name__}`, test_patterns.py:{line})"


def with_lora(x):
    conv = layers.Conv2D(8, 1, lora_rank=2)
    return norm(conv(x))


def read_twice(x):
    y = layers.Conv2D(8, 1)(x)
    return norm(y) + y * y


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (read_twice, ["something else reads its output"]),
        (lambda x: [y := layers.Conv2D(8, 1)(x), norm(y)], ["something else reads its output"]),
        (with_lora, ["it uses LoRA"]),
        (lambda x: norm(OwnConv(8, 1)(x)), [not_stock(OwnConv)]),
        (lambda x: conv_norm(OwnNorm()(x)), [not_stock(OwnNorm)]),
        (lambda x: conv_norm(x, activity_regularizer="l2"), ["something else reads its output"]),
        (lambda x: conv_norm(x, activation="softplus"), ["the kernels lack its activation"]),
        (
            lambda x: norm(layers.Conv2D(8, 1)(x), axis=1),
            ["its batch norm has another axis or dtype"],
        ),
        (lambda x: layers.Conv2D(8, 3)(conv_norm(x)), ["no batch norm follows it"]),
        (
            lambda x: conv_norm(norm(layers.Conv2D(8, 1)(x), renorm=True)),
            ["its batch norm is left", "it uses renorm"],
        ),
    ],
)
def test_what_is_left_and_why(network, expected):
    assert reasons(check_fused(model_of(network))) == expected


def test_a_region_is_cut_where_a_tensor_leaves_it():
    def network(x):
        inner = ops.relu(conv_norm(ops.relu(conv_norm(x))))
        return [inner, ops.relu(conv_norm(inner) + x)]

    assert len(check_fused(model_of(network)).fused) == 2
