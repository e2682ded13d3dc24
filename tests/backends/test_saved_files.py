"""Saved models. Release 0.1.0 wrote the stored ones, which must never be written again."""

import importlib.util

import keras
import numpy as np
import pytest
from portable import assert_near, normal
from processes import ROOT, python
from samples import every_layer, randomize

import keras_fused as kf

SAVED = ROOT / "tests/data/0.1.0"


def assert_gives_the_stored_outputs(model):
    with np.load(SAVED / "outputs.npz") as stored:
        assert_near(model(stored["x"]), stored["y"], 1e-5)


def test_the_model_file(mode):
    model = keras.saving.load_model(SAVED / "every_layer.keras")
    assert_gives_the_stored_outputs(model)
    assert int(model.optimizer.iterations) == 4
    assert np.isfinite(model.train_on_batch(np.ones((2, 8, 8, 3)), np.arange(2)))


def test_the_weights_file(mode):
    model = every_layer()
    model.load_weights(SAVED / "every_layer.weights.h5")
    assert_gives_the_stored_outputs(model)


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
    mode = "auto" if other == "torch" else "native"
    environment = {"KERAS_BACKEND": other, "KERAS_FUSED_KERNELS": mode, "NVIDIA_TF32_OVERRIDE": "0"}
    output = python("-c", LOAD, tmp_path, **environment, KERAS_FUSED_MATRIX="off").stdout
    assert_near(np.load(tmp_path / "y.npy"), model(x))
    assert ("gets no speed-up" if other == "torch" else "compiled, on") in output
