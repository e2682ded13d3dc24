"""Files that release 0.1.0 wrote from `every_layer`. They must never be written again."""

import keras
import numpy as np
from helpers import ROOT, assert_close
from samples import every_layer

SAVED = ROOT / "tests/data/0.1.0"


def assert_gives_the_stored_outputs(model):
    with np.load(SAVED / "outputs.npz") as stored:
        assert_close(model(stored["x"]), stored["y"], 1e-5)


def test_the_model_file(mode):
    model = keras.saving.load_model(SAVED / "every_layer.keras")
    assert_gives_the_stored_outputs(model)
    assert int(model.optimizer.iterations) == 4
    assert np.isfinite(model.train_on_batch(np.ones((2, 8, 8, 3)), np.arange(2)))


def test_the_weights_file(mode):
    model = every_layer()
    model.load_weights(SAVED / "every_layer.weights.h5")
    assert_gives_the_stored_outputs(model)
