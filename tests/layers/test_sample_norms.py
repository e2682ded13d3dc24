"""The layers for layer, RMS and group norm, against the stock ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_accurate, assert_close, f64, needs_gpu, normal, with_gradients
from keras import layers
from kernel_calls import GROUPS, dtype_of, group_calls, operand, shapes_in
from samples import randomize
from twin import POLICIES

import keras_fused as kf


def stock_group_norm(groups, axis=-1, activation=None, dtype=None, **options):
    norm = layers.GroupNormalization(groups, axis, **options, dtype=dtype)
    return keras.Sequential([norm, layers.Activation(activation, dtype=dtype)])


STOCK = {
    kf.FusedLayerNorm: layers.LayerNormalization,
    kf.FusedRMSNorm: layers.RMSNormalization,
    kf.FusedGroupNorm: stock_group_norm,
}
KINDS = [(kf.FusedLayerNorm, {}), (kf.FusedRMSNorm, {}), (kf.FusedGroupNorm, {"groups": 1})]


def results(layer, *inputs):
    def run(*inputs):
        if len(inputs) == 1:
            return layer(*inputs)
        if isinstance(layer, tuple(STOCK)):
            return tf.stack(layer(list(inputs)))
        return tf.stack([layer(total := inputs[0] + inputs[1]), total])

    return with_gradients(run, inputs, variables=[w.value for w in layer.trainable_weights])


def check_accuracy(kind, options, dtype, *inputs, jit=None):
    def made(kind, policy):
        layer = kind(**options, dtype=policy)
        layer(keras.Input(inputs[0].shape[1:], dtype=layer.compute_dtype))
        return layer

    randomize(ours := made(kind, POLICIES.get(dtype, dtype)))
    stock, exact = made(STOCK[kind], ours.dtype_policy.name), made(STOCK[kind], "float64")
    assert [w.name for w in ours.weights] == [w.name for w in stock.weights]
    for twin in (stock, exact):
        twin.set_weights(ours.get_weights())
    found = tf.function(lambda *x: results(ours, *x), jit_compile=jit)(*inputs)
    sides = found, results(exact, *(tf.cast(x, "float64") for x in inputs)), results(stock, *inputs)
    for index, (a, b, c) in enumerate(zip(*sides, strict=True)):
        assert a.dtype == c.dtype
        assert_accurate(a, b, dtype, c, f"result {index}")


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", [kf.FusedLayerNorm, kf.FusedRMSNorm])
def test_rows(kind, count, dtype, mode, jit):
    inputs = [normal((5, 7, 72), dtype, seed) for seed in range(count)]
    check_accuracy(kind, {}, dtype, *inputs, jit=jit)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 9, 7, 24), {"groups": 4, "activation": "silu"}),
        ((3, 50, 7), {"groups": -1, "activation": "tanh", "center": False}),
        ((1, 5, 6, 7, 16), {"groups": 1, "scale": False}),
        ((4, 12, 5, 3), {"groups": 3, "axis": 1, "activation": "softplus"}),
        ((9, 32), {"groups": 2}),
    ],
    ids=str,
)
def test_groups(shape, options, dtype, mode):
    check_accuracy(kf.FusedGroupNorm, options, dtype, normal(shape, dtype))


@needs_gpu
@pytest.mark.parametrize(("shape", "groups"), GROUPS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-8), ("float32", 1e-5)])
def test_every_cut_into_slabs_equals_the_cpu(shape, groups, dtype, tolerance):
    for kernel, arguments in group_calls(shape, groups):
        for name, own in shapes_in(arguments).items():
            arguments[name] = tf.constant(operand(name, own, dtype).view(dtype_of(name, dtype)))
        found = kf.native.call(kernel, **arguments)
        with tf.device("CPU"):
            expected = kf.native.call(kernel, **arguments)
        for ours, own in zip(map(f64, found), map(f64, expected), strict=True):
            assert np.linalg.norm(ours - own) <= tolerance * np.linalg.norm(own), kernel


@pytest.mark.parametrize("width", [3, 40, 200, 1100, 8200, 100_000])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_widths(kind, options, width):
    check_accuracy(kind, options, "float32", normal((2, 5, width)))


@pytest.mark.parametrize(("kind", "options"), KINDS)
@pytest.mark.parametrize(("dtype", "mean"), [("float32", 3000), ("bfloat16", 60)])
def test_a_mean_that_dwarfs_the_spread(kind, options, dtype, mean):
    check_accuracy(kind, options, dtype, tf.cast(normal((6, 20, 96)) + mean, dtype))


@pytest.mark.parametrize("width", [1, 100])
@pytest.mark.parametrize("layer", [kf.FusedLayerNorm, lambda: kf.FusedGroupNorm(1)])
def test_a_constant_row_gives_beta(layer, width):
    (layer := layer()).build((3, width))
    randomize(layer)
    y, grad, *_ = results(layer, tf.fill((3, width), 1234.567))
    np.testing.assert_array_equal(y, np.tile(layer.beta, (3, 1)))
    assert np.isfinite(grad).all()


@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8)])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_an_empty_input(kind, options, shape):
    (layer := kind(**options)).build(shape)
    y, grad, *of_weights = results(layer, normal(shape))
    assert y.shape == grad.shape == shape
    assert not np.any(of_weights)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_nan_stays_in_its_sample(kind, options):
    x = f64(normal((3, 40)))
    x[1, 7] = np.nan
    assert np.isnan(kind(**options)(x)).sum(1).tolist() == [0, 40, 0]


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_second_derivatives(kind, options):
    inputs = [normal((3, 4, 6), "float64", seed) for seed in range(1 + kind.takes_pair)]
    (layer := kind(**options, dtype="float64")).build((3, 4, 6))
    found = with_gradients(lambda *x: results(layer, *x)[1], inputs)
    with kf.kernels("reference"):
        assert_close(found, with_gradients(lambda *x: results(layer, *x)[1], inputs))


def test_one_output_of_a_pair_may_go_unused(jit):
    x, y = normal((3, 8)), normal((3, 8), seed=1)
    for index, alone in enumerate([lambda x, y: kf.ops.rms_norm(x + y), lambda x, y: x + y]):

        def one(x, y, index=index):
            return kf.ops.rms_norm(x, residual=y)[index]

        found = tf.function(lambda *x, one=one: with_gradients(one, x), jit_compile=jit)(x, y)
        assert_close(found, with_gradients(alone, [x, y]), 1e-5)


def test_a_mask_passes_through():
    x = layers.Embedding(9, 8, mask_zero=True)(np.array([[1, 2, 0]]))
    outputs = [*kf.FusedLayerNorm()([x, x]), kf.FusedRMSNorm()(x), kf.FusedGroupNorm(2)(x)]
    assert [y._keras_mask.numpy().tolist() for y in outputs] == [[[True, True, False]]] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kf.FusedGroupNorm(5).build((2, 4, 12)), "groups=5 for 12 channels"),
        (lambda: kf.ops.group_norm(normal((2, 12)), groups=24), "groups=24 for 12 channels"),
        (lambda: kf.FusedGroupNorm(0), "groups=0"),
        (lambda: kf.FusedGroupNorm(2, 0).build((2, 4)), "axis=0"),
        (lambda: kf.FusedGroupNorm(2, 3).build((2, 4)), "axis=3"),
        (lambda: kf.FusedGroupNorm(activation="nope"), "activation='nope'"),
        (lambda: kf.FusedLayerNorm(-1.0), "epsilon=-1.0"),
        (lambda: kf.FusedRMSNorm().build((2, None)), r"\(2, None\)"),
        (lambda: kf.FusedRMSNorm()([normal((2, 4)), normal((2, 5))]), r"\(2, 5\)"),
        (lambda: kf.ops.layer_norm(normal((2, 4)), np.ones(3)), r"`gamma`.*\(3,\)"),
        (lambda: kf.ops.rms_norm(np.ones((2, 4), "int32")), "int32"),
        (lambda: kf.GeGLU(approximate="yes"), "approximate='yes'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
