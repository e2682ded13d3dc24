"""The ops on every backend, against known values and the reference."""

import keras
import numpy as np
import pytest
from keras import ops
from portable import assert_near, normal, to_numpy, with_gradients

import keras_fused as kf
from keras_fused.arguments import cast

X, Y = normal((4, 3, 5, 12)), normal((4, 3, 5, 12), 1)
VECTORS = [normal(12, seed) for seed in range(4)]


def conv_bn(x, weight, gamma, beta):
    moving = {"running_mean": np.zeros(12, "float32"), "running_var": np.ones(12, "float32")}
    found = kf.ops.fused_scale_bias_relu_conv_bn(
        x, weight, bn_scale=gamma, bn_bias=beta, **moving, scale=beta, bias=gamma, paddings=1
    )
    return found.out * found.eq_scale + found.eq_bias


def dconv(grad, weight, x, gamma):
    statistics = {"bn1_mean": X.mean((0, 1, 2)), "bn1_inv_std": 1 / X.std((0, 1, 2))}
    found = kf.ops.fused_dconv_drelu_dbn(
        grad, weight, bn1_input=x, **statistics, bn1_gamma=gamma, bn1_beta=VECTORS[1], paddings=1
    )
    return ops.concatenate([ops.ravel(each) for each in found[:4]])


CALLS = {
    "swiglu": (kf.ops.swiglu, X),
    "swiglu pair": (kf.ops.swiglu, X, Y),
    "swiglu along the batch": (lambda x: kf.ops.swiglu(x, axis=0), X),
    "swiglu_grad": (kf.ops.swiglu_grad, Y[..., :6], X),
    "geglu": (kf.ops.geglu, X),
    "geglu pair": (lambda x, y: kf.ops.geglu(x, y, approximate=False), X, Y),
    "layer_norm": (kf.ops.layer_norm, X, *VECTORS[:2]),
    "rms_norm": (lambda x, w, r: ops.stack(kf.ops.rms_norm(x, w, residual=r)), X, VECTORS[0], Y),
    "group_norm": (lambda *x: kf.ops.group_norm(*x, groups=3, activation="silu"), X, *VECTORS[:2]),
    "shuffle": (lambda x: kf.ops.shuffle_channel(x, 3, "NCHW"), X),
    "shuffle_grad": (lambda x: kf.ops.shuffle_channel_grad(x, 3), X),
    "clip": (lambda x, low: kf.ops.clip(x, low, 0.5), X, np.float32(-0.25)),
    "clip_grad": (lambda g: kf.ops.clip_grad(g, X, 0, 1, gradient_at_bounds=False), Y),
    "rrelu": (kf.ops.rrelu, X),
    "rrelu_grad": (lambda g, noise: kf.ops.rrelu_grad(g, X, noise), Y, X / 4),
    "add_relu": (kf.ops.fused_scale_bias_add_relu, X, *VECTORS[:2], Y, *VECTORS[2:]),
    "conv_bn": (conv_bn, X, normal((3, 3, 12, 12)), *VECTORS[:2]),
    "dconv": (dconv, Y, normal((3, 3, 12, 12)), X, VECTORS[0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_equals_the_reference(name):
    ours = with_gradients(*CALLS[name])
    with kf.kernels("reference"):
        assert_near(ours, with_gradients(*CALLS[name]))
    assert all(np.any(to_numpy(each)) for each in ours)


def test_known_values(mode):
    assert_near(kf.ops.swiglu([1.0, 2.0]), np.array([1.46212]))
    channels = np.arange(6, dtype="float32")[None]
    assert to_numpy(kf.ops.shuffle_channel(channels, 2)).tolist() == [[0, 3, 1, 4, 2, 5]]
    assert to_numpy(kf.ops.shuffle_channel_grad(channels, 2)).tolist() == [[0, 2, 4, 1, 3, 5]]
    np.testing.assert_array_equal(to_numpy(kf.ops.clip([-1, np.nan, 9], 0, 6)), [0, np.nan, 6])
    assert_near(kf.ops.rrelu([-4.0, 4.0], 0.25, 0.75), np.array([-2.0, 4.0]))


def test_a_variable_is_read():
    variable = keras.Variable(X)
    assert not isinstance(cast(variable), keras.Variable)
    assert_near(kf.ops.swiglu(variable), kf.ops.swiglu(X))


@pytest.mark.parametrize("seed", [7, -(2**40), None])
def test_rrelu_draws_its_slopes_again(seed, mode):
    if mode == "reference" and seed and seed < 0:
        pytest.skip("keras.random takes 32 bits on some backends")
    x = -1 - np.abs(normal((64, 64)))
    out, noise = kf.ops.rrelu(x, training=True, seed=seed, return_noise=True)
    assert_near(out, x * to_numpy(noise))
    assert abs(to_numpy(noise).mean() - (1 / 8 + 1 / 3) / 2) < 0.005
    if seed:
        _, grad = with_gradients(lambda x: kf.ops.rrelu(x, training=True, seed=seed), x)
        assert_near(grad, to_numpy(noise) * to_numpy(ops.cast(normal(x.shape, 99), "bfloat16")))


def test_a_generator_advances(mode):
    layer, x = kf.RReLU(seed=1), -np.ones((4, 64), "float32")
    assert not np.array_equal(*(to_numpy(layer(x, training=True)) for _ in range(2)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits(dtype, mode):
    out = kf.ops.swiglu(ops.cast(X, dtype))
    assert keras.backend.standardize_dtype(out.dtype) == dtype
    assert_near(out, kf.ops.swiglu(X), 0.01)


def test_bad_input_is_named(mode):
    with pytest.raises(ValueError, match="groups=5"):
        kf.ops.shuffle_channel(X, 5)
    with pytest.raises(ValueError, match="int32"):
        kf.ops.clip(np.ones(3, "int32"), 0)
