"""`keras_fused.activations`, as the `activation` of a stock layer."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import normal, to_numpy

import keras_fused as kf

MINUS_ONE = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(-1)}
RRELUS = {
    "dense": lambda x: layers.Dense(256, kf.activations.rrelu, **MINUS_ONE)(x),
    "layer": lambda x: layers.Activation(kf.activations.rrelu)(layers.Dense(256, **MINUS_ONE)(x)),
    "call": lambda x: kf.activations.rrelu(layers.Dense(256, **MINUS_ONE)(x)),
}


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("name", RRELUS)
@pytest.mark.filterwarnings("ignore:.*nothing to fuse")
def test_rrelu_draws_new_slopes_in_each_step_of_fit(name, fuses, mode):
    model = keras.Model(x := keras.Input((4,)), RRELUS[name](x))
    jit = keras.backend.backend() != "torch"
    model.compile(keras.optimizers.SGD(0.0), lambda _, y: ops.std(y), jit_compile=jit)
    if fuses:
        kf.fuse(model)
    data = np.ones((16, 4), "float32")
    spreads = model.fit(data, data, epochs=3, verbose=0).history["loss"]
    np.testing.assert_allclose(spreads, (1 / 3 - 1 / 8) / 12**0.5, rtol=0.05)
    assert len(set(spreads)) == 3
    np.testing.assert_allclose(model.predict(data, verbose=0), -(1 / 3 + 1 / 8) / 2, rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda f: layers.Dense(8, f),
        lambda f: layers.Conv1D(8, 3, activation=f),
        lambda f: layers.SeparableConv1D(8, 3, activation=f),
        lambda f: layers.EinsumDense("abc,cd->abd", (None, 8), f),
        lambda f: layers.TimeDistributed(layers.Dense(8, f)),
        layers.Activation,
    ],
)
def test_the_layer_after_swiglu_is_built_for_half_the_width(make, tmp_path):
    model = keras.Sequential([keras.Input((5, 8)), make(kf.activations.swiglu), layers.Dense(3)])
    assert model.layers[-1].kernel.shape == (4, 3)
    model.save(tmp_path / "model.keras")
    loaded, x = keras.saving.load_model(tmp_path / "model.keras"), normal((2, 5, 8))
    np.testing.assert_array_equal(to_numpy(loaded(x)), to_numpy(model(x)))


def test_swiglu_on_an_odd_width_is_an_error_at_once():
    with pytest.raises(ValueError, match=r"even size.*\(None, 7\)"):
        layers.Dense(7, kf.activations.swiglu)(keras.Input((3,)))
