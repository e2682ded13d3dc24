"""The table of activations, against float64 over the whole range of inputs."""

import math

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from fusing import assert_as_accurate, batch_for, kernels_of, model_of
from helpers import UNIT, f64
from keras import layers, ops
from samples import conv_norm

import keras_fused as kf
from keras_fused import native
from keras_fused.ir.settings import Function
from keras_fused.native import activations

EXPIT = scipy.special.expit


def elu(z, alpha):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


def gelu_by_tanh(z):
    return z * EXPIT(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))


EXACT = {
    "rectifier": lambda z: np.where(z > 0, z, 0.5 * z),
    "silu": lambda z: z * EXPIT(z),
    "hard_silu": lambda z: z * np.clip(z / 6 + 0.5, 0, 1),
    "gelu": lambda z: z * scipy.special.ndtr(z),
    "tanh_gelu": gelu_by_tanh,
    "elu": lambda z: elu(z, 0.5),
    "selu": lambda z: 1.0507009873554805 * elu(z, 1.6732632423543772),
    "mish": lambda z: z * np.tanh(np.logaddexp(0, z)),
    "sigmoid": EXPIT,
    "tanh": np.tanh,
    "hard_sigmoid": lambda z: np.clip(z / 6 + 0.5, 0, 1),
    "clip": lambda z: np.maximum(z, 0.5),
    "open_clip": lambda z: np.maximum(z, 0.5),
    "mean_rrelu": lambda z: np.where(z > 0, z, 0.5 * z),
    "clipped_relu": lambda z: np.maximum(z, 0),
    "prelu": lambda z: np.where(z > 0, z, 0.25 * z),
}


def evaluated(kind, z):
    """Returns the values and the slopes that the kernels give."""
    native.load()
    settings = activations.attributes(Function(kind, 0.5)) | {"x_slope": 1.0, "x_ceiling": math.inf}
    settings = {k: native.real(v) if isinstance(v, float) else v for k, v in settings.items()}
    x = tf.reshape(z, (-1, 8))
    table = tf.constant([[0], [1], [0], [0], [1], [0.25]], x.dtype) * tf.ones(8, x.dtype)
    own = {name: value for name, value in settings.items() if name[0] != "x"}
    values = native.call("Activate", x=x, norm=table, **own).out
    slopes = native.call("Gather", x=x, norm=table, grad=tf.ones_like(x), **settings).grad_x
    return f64(values).ravel(), f64(slopes).ravel()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", activations.kinds())
def test_values_and_slopes(kind, dtype):
    sizes = np.geomspace(1e-12, 1e4, 2000)
    z = np.concatenate([sizes, -sizes]).astype(dtype)
    values, slopes = evaluated(kind, z)
    z, step = f64(z), 1e-5 * np.abs(f64(z))
    # Relative to each value, but in the far tails, where the input's own rounding is magnified.
    floor = UNIT[dtype] * np.minimum(np.abs(z), 1) / 4
    assert np.all(np.abs(values - EXACT[kind](z)) <= 2 * UNIT[dtype] * np.abs(values) + floor)
    differences = (EXACT[kind](z + step) - EXACT[kind](z - step)) / (2 * step)
    clear = np.abs(z) > 1e-4
    np.testing.assert_allclose(slopes[clear], differences[clear], rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("kind", activations.kinds())
def test_nan_and_infinity(kind):
    values, _ = evaluated(kind, np.array([np.nan, np.inf] * 4, "float32"))
    assert np.isnan(values[0])
    assert values[1] == (1 if kind in ("sigmoid", "tanh", "hard_sigmoid") else np.inf)


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: layers.Activation("gelu")(x),
        lambda x: ops.gelu(x, True),
        lambda x: ops.gelu(x, False),
        ops.selu,
        ops.sigmoid,
    ],
)
@pytest.mark.usefixtures("fused_inference")
def test_in_a_model(activation):
    def build():
        return model_of(lambda x: conv_norm(activation(conv_norm(x))))

    model = kf.fuse(build())
    assert "Activate" in kernels_of(model, batch_for(model))
    assert_as_accurate(build, "mixed_float16", True)
