"""Whole networks give their stock results."""

import collections

import keras
import matplotlib.cbook
import numpy as np
import pytest
import tensorflow as tf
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
from helpers import HAS_GPU, UNIT, normal
from keras import layers, ops
from samples import conv_norm, randomize
from sklearn.datasets import load_sample_images
from twin import POLICIES, watch_blocks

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


def bottlenecks(x):
    """As in `ResNet50`: biases, and the stride in the first convolution."""
    for filters, strides in [(32, 1), (32, 1), (64, 2), (64, 1)]:
        y = ops.relu(conv_norm(x, 8, 1, strides, use_bias=True))
        y = conv_norm(ops.relu(conv_norm(y, 8, 3, use_bias=True)), filters, use_bias=True)
        x = ops.relu(y + (x if x.shape == y.shape else conv_norm(x, filters, 1, strides)))
    return x


def pre_activated(x):
    for projects, strides in [(True, 1), (False, 2), (False, 1)]:
        a = ops.relu(layers.BatchNormalization()(x))
        y = layers.Conv2D(32, 1)(ops.relu(conv_norm(ops.relu(conv_norm(a)), 8, 3, strides)))
        if strides > 1:
            x = layers.MaxPooling2D(1, strides)(x)
        x = y + (layers.Conv2D(32, 1)(a) if projects else x)
    return ops.relu(layers.BatchNormalization()(x))


def densely_connected(x):
    for _ in range(3):
        y = ops.relu(conv_norm(ops.relu(layers.BatchNormalization()(x)), 16))
        x = layers.Concatenate()([x, layers.Conv2D(8, 3, padding="same", use_bias=False)(y)])
    return x


def inverted_residuals(x):
    x = conv_norm(x)
    for _ in range(2):
        y = layers.DepthwiseConv2D(3, padding="same")(ops.silu(conv_norm(x, 32)))
        x = x + layers.Dropout(0.0)(conv_norm(ops.relu6(layers.BatchNormalization()(y))))
    return layers.BatchNormalization()(layers.SeparableConv2D(16, 3)(x))


@pytest.mark.parametrize("training", [True, False], ids=["training", "frozen"])
@pytest.mark.parametrize(
    "network", [bottlenecks, pre_activated, densely_connected, inverted_residuals]
)
@pytest.mark.release
def test_the_matrix_kernels_are_as_accurate_as_stock(network, training, lowering):
    """Each side's rounding flips other ReLUs, so the rule is applied to all gradients together."""
    keras.config.set_floatx("float32")
    exact = model_of(network, (8, 8, 8))
    keras.config.set_dtype_policy(POLICIES["bfloat16"])
    model, x = model_of(network, (8, 8, 8)), tf.cast(normal((32, 8, 8, 8), "bfloat16"), "float32")
    model.set_weights(exact.get_weights())

    def joined(model, jit=None):
        output, *rest = results(model, x, training, jit)
        return output, np.concatenate([each.ravel() for each in rest])

    stock = joined(model)
    with watch_blocks() as seen:
        ours = joined(kf.fuse(model), jit=HAS_GPU and lowering == "folded")
    assert seen
    for a, b, c in zip(ours, joined(exact), stock, strict=True):
        bound = 2 * max(np.linalg.norm(c - b), UNIT["bfloat16"] * np.linalg.norm(b))
        assert np.linalg.norm(a - b) <= bound


def imagenet_resnet50(weights):
    def conv_norm(x, conv, norm, strides=1):
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, _, _, filters = kernel.shape
        pair = (
            layers.Conv2D(filters, size, strides, use_bias=False),
            layers.BatchNormalization(epsilon=1e-5),
        )
        x = pair[1](pair[0](layers.ZeroPadding2D(size // 2)(x) if size > 1 else x))
        pair[0].set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        pair[1].set_weights([weights[f"{norm}.{part}"] for part in parts])
        return x

    image = keras.Input((224, 224, 3))
    x = layers.ReLU()(conv_norm(image, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, repeats in enumerate((3, 4, 6, 3), 1):
        for repeat in range(repeats):
            at, strides, y = f"layer{stage}.{repeat}.", 2 if stage > 1 and not repeat else 1, x
            for i in (1, 2, 3):
                y = layers.ReLU()(y) if i > 1 else y
                y = conv_norm(y, f"{at}conv{i}", f"{at}bn{i}", strides if i == 2 else 1)
            if not repeat:
                x = conv_norm(x, f"{at}downsample.0", f"{at}downsample.1", strides)
            x = layers.ReLU()(layers.Add()([x, y]))
    model = keras.Model(image, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))
    model.layers[-1].set_weights([weights["fc.weight"].T, weights["fc.bias"]])
    return model


@pytest.mark.xdist_group("imagenet")
@pytest.mark.parametrize(
    ("policy", "precision"),
    [
        ("float32", "tf32" if HAS_GPU else "float32"),
        *((p, d) for d, p in POLICIES.items() if p != "float32"),
    ],
)
@pytest.mark.release
def test_imagenet_weights_on_photographs(policy, precision):
    import huggingface_hub
    import safetensors.numpy

    try:
        path = huggingface_hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs the published weights: {error}")
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy(policy)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    model = imagenet_resnet50(safetensors.numpy.load_file(path))
    portrait = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    photos = [*load_sample_images().images, np.array(keras.utils.load_img(portrait))]
    x = np.stack(
        [ops.image.resize(p, (224, 224), antialias=True, crop_to_aspect_ratio=True) for p in photos]
    )
    x = ((x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype("float32")
    stock = np.asarray(model(x), "float32")
    with watch_blocks() as seen:
        ours = np.asarray(kf.fuse(model)(x), "float32")
    assert len(seen) == 49
    assert list(ours.argmax(1)) == list(stock.argmax(1))
    assert ours[2].argmax() == 652  # a military uniform
    # The roundings of 50 layers add up to about the square root of that many, on each side.
    assert np.linalg.norm(ours - stock) <= 2 * 50**0.5 * UNIT[precision] * np.linalg.norm(stock)
