"""Saved models. Each folder of stored ones is from one release, and must never be written again."""

import importlib.util

import keras
import numpy as np
import pytest
from portable import assert_near, normal
from processes import ROOT, python
from samples import (
    activation_functions,
    every_layer,
    norms_and_gates,
    other_ranks,
    randomize,
    transformer_ops,
)

import keras_fused as kf

DATA = ROOT / "tests/data"
STORED = {
    "0.1.0": every_layer,
    "0.2.0": other_ranks,
    "0.3.0": norms_and_gates,
    "0.4.0": activation_functions,
    "0.4.0/transformers": transformer_ops,
}


def assert_gives_the_stored_outputs(model, release):
    with np.load(DATA / release / "outputs.npz") as stored:
        assert_near(model(stored["x"]), stored["y"], 1e-5)


@pytest.mark.parametrize("release", STORED)
def test_the_model_file(release, mode):
    model = keras.saving.load_model(DATA / release / f"{STORED[release].__name__}.keras")
    assert_gives_the_stored_outputs(model, release)
    assert int(model.optimizer.iterations) == 4
    assert np.isfinite(model.train_on_batch(np.ones((2, *model.input_shape[1:])), np.arange(2)))


@pytest.mark.parametrize("release", STORED)
def test_the_weights_file(release, mode):
    model = STORED[release]()
    model.load_weights(DATA / release / f"{STORED[release].__name__}.weights.h5")
    assert_gives_the_stored_outputs(model, release)


LOAD = """
import os, sys
if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # as if it were not installed
import keras, numpy as np, keras_fused
from keras_fused.__main__ import main
model = keras.saving.load_model(f"{sys.argv[1]}/model.keras")
np.save(f"{sys.argv[1]}/y.npy", model.predict(np.load(f"{sys.argv[1]}/x.npy"), verbose=0))
main(["info"])
"""


@pytest.mark.parametrize(
    "other", sorted({"tensorflow", "jax", "torch"} - {keras.backend.backend()})
)
@pytest.mark.release
def test_a_model_loads_on_another_backend(other, tmp_path):
    if not importlib.util.find_spec(other):
        pytest.skip(f"needs {other}")
    first = kf.FusedConvBNReLUBlock(3, depthwise=True, synchronized=True)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), first, kf.SwiGLUFeedForward(6), every_layer()]
    )
    randomize(model)
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x := normal((4, 8, 8, 3)))
    environment = {"KERAS_BACKEND": other, "NVIDIA_TF32_OVERRIDE": "0"}
    output = python("-c", LOAD, tmp_path, **environment, KERAS_FUSED_MATRIX="off").stdout
    assert_near(np.load(tmp_path / "y.npy"), model(x))
    assert "compiled, on" in output
