"""Whole networks give their stock results."""

import collections

import keras
import pytest
from fusing import (
    Residual,
    assert_same,
    batch_for,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    results,
)
from keras import layers, ops
from samples import conv_norm, randomize

import keras_fused as kf

pytestmark = pytest.mark.usefixtures("float64", "fused_inference")


def application(name):
    def build():
        side = 75 if "ception" in name else 32  # the least that each takes
        options = {"weights": None, "input_shape": (side, side, 3), "include_top": False}
        model = getattr(keras.applications, name)(**options)
        for layer in model.layers:
            if isinstance(layer, layers.BatchNormalization):
                randomize(layer)
        return model

    return build


def unet(x):
    def double(x, filters):
        return ops.relu(conv_norm(ops.relu(conv_norm(x, filters, 3)), filters, 3))

    skips = []
    for filters in (4, 8):
        skips.append(x := double(x, filters))
        x = layers.MaxPooling2D()(x)
    x = double(x, 16)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = double(layers.Concatenate()([x, skip]), skip.shape[-1])
    return layers.Conv2D(2, 1, activation="softmax")(x)


NAMES = ["ResNet50", "ResNet50V2", "MobileNetV2", "EfficientNetB0", "DenseNet121"]
NAMES += ["MobileNet", "MobileNetV3Small", "EfficientNetV2B0", "NASNetMobile"]
NAMES += ["InceptionV3", "InceptionResNetV2", "Xception"]
NETWORKS = {name: application(name) for name in NAMES}
NETWORKS["U-Net"] = lambda: model_of(unet, (16, 16, 3))
NETWORKS["subclassed"] = lambda: model_of(lambda x: Residual(16)(Residual(16, 2)(Residual()(x))))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.release] * (name in NAMES)) for name in NETWORKS]
)
def test_network(name):
    model = NETWORKS[name]()
    report = check_fused(model, inside=[Residual], tolerance=1e-6)
    fused = {name for entry in report.fused for name in entry.layers}
    assert fused >= {each.name for each in model.layers if type(each) is layers.BatchNormalization}
    assert not kernels_of(kf.unfuse(model), batch_for(model))


@pytest.mark.release
def test_convnext(pretend):
    pretend(gpu=True, onednn=False)
    notes = collections.Counter(
        patterns(check_fused(application("ConvNeXtTiny")(), tolerance=1e-6))
    )
    assert notes["convolution"] == 18
    assert notes["layer norm"] + notes["sum, layer norm"] == 23


@pytest.mark.release
def test_vgg_stays_as_it_is():
    model = application("VGG16")()
    stock = results(model, x := batch_for(model), False, jit=False)
    assert not kernels_of(kf.fuse(model), x)
    assert_same(results(model, x, False, jit=False), stock)
