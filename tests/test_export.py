"""Exported files run where this package is not installed."""

import contextlib

import keras
import numpy as np
import pytest
from fusing import Residual, conv_norm, model_of
from helpers import assert_close, normal
from processes import python
from samples import every_layer

import keras_fused as kf

RUN = """
import sys
sys.modules["keras_fused"] = None
import numpy as np, onnxruntime, tensorflow as tf
tf.config.experimental.enable_tensor_float_32_execution(False)
folder = sys.argv[1]
x = np.load(f"{folder}/x.npy")
saved = tf.saved_model.load(f"{folder}/saved")
session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
lite = tf.lite.Interpreter(f"{folder}/model.tflite").get_signature_runner("serving_default")
np.save(f"{folder}/y.npy", [
    saved.serve(x),
    *session.run(None, {session.get_inputs()[0].name: x}),
    *lite(**dict.fromkeys(lite.get_input_details(), x)).values(),
])
"""


def fused_model():
    backbone = model_of(lambda x: Residual()(keras.ops.relu(conv_norm(x, 8, 3))), (8, 8, 3))
    return kf.fuse(keras.Sequential([keras.Input((8, 8, 3)), backbone]), [Residual])


@pytest.mark.parametrize(
    ("build", "context"),
    [(fused_model, contextlib.nullcontext), (every_layer, lambda: kf.kernels("reference"))],
    ids=["fused", "own layers"],
)
def test_export(build, context, tmp_path):
    model, x = build(), normal((2, 8, 8, 3)).numpy()
    expected = model(x)
    with context():
        model.export(tmp_path / "saved", verbose=False)
        model.export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
        model.export(str(tmp_path / "model.tflite"), "litert", verbose=False)
    np.save(tmp_path / "x.npy", x)
    python("-c", RUN, tmp_path)
    assert_close(list(np.load(tmp_path / "y.npy")), [expected] * 3, 1e-5)
