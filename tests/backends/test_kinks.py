"""At each kink of each activation, the gradient is that of this backend's stock layer."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, normal, results

import keras_fused as kf


@pytest.fixture(autouse=True)
def _everything_fused(pretend):
    """With XLA on a GPU, `fuse` would leave some of these places to the stock layers."""
    pretend(xla=False)


KINKS = [0, 0, 2, 3, -3, 6, 1, -1]
ACTIVATIONS = {
    "relu": layers.ReLU,
    "relu6": lambda: layers.ReLU(6),
    "relu with a ceiling": lambda: layers.ReLU(2),
    "relu with a slope": lambda: layers.ReLU(negative_slope=0.3),
    "leaky": lambda: layers.LeakyReLU(0.2),
    "leaky by name": lambda: layers.Activation("leaky_relu"),
    "leaky without a leak": lambda: layers.LeakyReLU(0.0),
    "falling op": lambda: lambda x: ops.leaky_relu(x, -0.5),
    "elu": lambda: layers.ELU(0.5),
    "selu": lambda: layers.Activation("selu"),
    "hard_sigmoid": lambda: layers.Activation("hard_sigmoid"),
    "hard_silu": lambda: layers.Activation("hard_silu"),
    "prelu": lambda: layers.PReLU(keras.initializers.Constant(0.25), shared_axes=[1, 2]),
    "clip": lambda: kf.Clip(-1, 1),
    "open clip": lambda: kf.Clip(-1, 1, gradient_at_bounds=False),
}


def on_kinks(kind=layers.BatchNormalization, *args):
    """With gamma at zero, a norm's output is beta exactly."""
    return kind(
        *args, gamma_initializer="zeros", beta_initializer=lambda *_, **__: np.float32(KINKS)
    )


def conv(x, size=1, filters=8, **options):
    return layers.Conv2D(filters, size, padding="same", **options)(x)


def biased(x):
    return conv(x, kernel_initializer="zeros", bias_initializer=lambda *_, **__: np.float32(KINKS))


PLACES = {
    "after a convolution": lambda x, f: f(on_kinks()(conv(x))),
    "between convolutions": lambda x, f: conv(f(on_kinks()(conv(x, 3))), 3),
    "before a depthwise one": lambda x, f: layers.BatchNormalization(trainable=False)(
        layers.DepthwiseConv2D(3)(f(on_kinks()(conv(x))))
    ),
    "before a pool": lambda x, f: layers.MaxPooling2D(3, 2)(f(on_kinks()(conv(x)))),
    "before an average pool": lambda x, f: layers.AveragePooling2D(2)(f(on_kinks()(x))),
    "after a sum": lambda x, f: f(on_kinks()(conv(x)) + 0 * x),
    "after a bias": lambda x, f: layers.BatchNormalization(trainable=False)(f(biased(x))),
    "after a group norm": lambda x, f: f(on_kinks(layers.GroupNormalization, 2)(x)),
}


def check(place, name, tolerance):
    x = keras.Input((6, 6, 8))
    model = keras.Model(x, PLACES[place](x, ACTIVATIONS[name]()))
    batch = normal((8, 6, 6, 8))
    stock = results(model, batch)
    assert kf.fusion_report(model).fused
    assert_near(results(kf.fuse(model), batch), stock, tolerance)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(name):
    check("between convolutions", name, 1e-4)


@pytest.mark.parametrize("name", ["leaky", "leaky without a leak", "relu with a ceiling"])
@pytest.mark.parametrize("place", PLACES)
def test_every_place(place, name):
    check(place, name, 1e-4)


@pytest.mark.parametrize("place", ["after a convolution", "between convolutions"])
def test_the_matrix_kernels(place, lowering):
    keras.config.set_dtype_policy("mixed_float16")
    check(place, "leaky", 1e-2)
