"""Exported files run where this package is not installed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import Residual, model_of
from helpers import assert_close, normal
from processes import python
from samples import conv_norm, every_layer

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


def around_fused():
    return keras.Sequential([keras.Input((8, 8, 3)), fused_model(), kf.FusedConvBNReLUBlock(3)])


@pytest.mark.parametrize("build", [fused_model, every_layer])
@pytest.mark.release
def test_export(build, tmp_path):
    model, x = build(), normal((2, 8, 8, 3)).numpy()
    expected = model(x)
    model.export(tmp_path / "saved", verbose=False)
    model.export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
    model.export(str(tmp_path / "model.tflite"), "litert", verbose=False)
    np.save(tmp_path / "x.npy", x)
    python("-c", RUN, tmp_path)
    assert_close(list(np.load(tmp_path / "y.npy")), [expected] * 3, 1e-5)


SPEC = tf.TensorSpec((None, 8, 8, 3))


def by_archive(model, folder):
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [SPEC])
    archive.write_out(folder, verbose=False)


def by_converter(model, folder):
    (folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())


@pytest.mark.parametrize(
    "write",
    [
        lambda model, folder: model.export(folder, verbose=False),
        by_archive,
        tf.saved_model.save,
        lambda model, folder: tf.saved_model.save(model, folder, tf.function(model, [SPEC])),
        by_converter,
    ],
    ids=["export", "ExportArchive", "save", "save with a signature", "TFLiteConverter"],
)
@pytest.mark.usefixtures("fused_inference")
def test_every_way_writes_standard_ops(write, tmp_path):
    model = around_fused()
    model.predict(normal((2, 8, 8, 3)), verbose=0)
    write(model, tmp_path)
    (written,) = (path.read_bytes() for path in tmp_path.iterdir() if path.stem.endswith("model"))
    assert b"convolution" in written
    assert b"KerasFused" not in written


@pytest.mark.parametrize("way", ["save", "convert", "convert a trackable"])
def test_a_function_that_was_traced_before_says_what_to_do(way, tmp_path):
    model = around_fused()
    traced = tf.function(model).get_concrete_function(SPEC)
    convert = tf.lite.TFLiteConverter.from_concrete_functions
    write = {
        "save": lambda: tf.saved_model.save(model, tmp_path, traced),
        "convert": lambda: convert([traced]).convert(),
        "convert a trackable": lambda: convert([traced], model).convert(),
    }[way]
    with pytest.raises(
        ValueError, match=r'inside `with keras_fused.kernels\("reference"\)'
    ) as error:
        write()
    assert len(str(error.value).splitlines()) <= 3
