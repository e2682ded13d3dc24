"""Networks that give logits for each pixel of some level."""

from collections.abc import Sequence

import keras
from keras import layers, ops

from keras_fused.bench.zoo.classifiers import conv_norm
from keras_fused.native import Tensor


def _unet(
    shape: Sequence[int], widths: Sequence[int], has_norms: bool = True, interpolation: str = ""
) -> keras.Model:
    rank = f"{len(shape) - 1}D"

    def one(x: Tensor, width: int) -> Tensor:
        if has_norms:
            return conv_norm(x, width, 3, use_bias=True)
        return getattr(layers, f"Conv{rank}")(width, 3, padding="same", activation="relu")(x)

    def pair(x: Tensor, width: int) -> Tensor:
        return one(one(x, width), width)

    def level(x: Tensor, width: int, *deeper: int) -> Tensor:
        x = pair(x, width)
        if not deeper:
            return x
        below = level(getattr(layers, f"MaxPooling{rank}")(2)(x), *deeper)
        if interpolation:
            raised = layers.UpSampling2D(interpolation=interpolation)(below)
        else:
            raised = getattr(layers, f"Conv{rank}Transpose")(width, 2, 2)(below)
        return pair(ops.concatenate([raised, x], -1), width)

    images = keras.Input(shape)
    return keras.Model(images, getattr(layers, f"Conv{rank}")(4, 1)(level(images, *widths)))


def unet(size: int) -> keras.Model:
    return _unet((size, size, 3), (64, 128, 256, 512, 1024))


def upsampling_unet(size: int) -> keras.Model:
    return _unet((size, size, 3), (32, 64, 128, 256, 512), interpolation="nearest")


def bilinear_unet(size: int) -> keras.Model:
    return _unet((size, size, 3), (32, 64, 128, 256, 512), interpolation="bilinear")


def unet3d(size: int) -> keras.Model:
    return _unet((size, size, size, 1), (32, 64, 128, 256))


def plain_unet(size: int) -> keras.Model:
    """It has biases and ReLUs, and no norm."""
    return _unet((size, size, 3), (32, 64, 128, 256), has_norms=False)


def generator(size: int) -> keras.Model:
    """That of a DCGAN, which makes images of this size."""
    x = codes = keras.Input((size // 16, size // 16, 256))
    for width in (256, 128, 64, 32):
        doubled = layers.Conv2DTranspose(width, 4, 2, "same", use_bias=False)(x)
        x = ops.leaky_relu(layers.BatchNormalization()(doubled), 0.2)
    return keras.Model(codes, layers.Conv2D(3, 5, padding="same")(x))


def diffusion_unet(size: int) -> keras.Model:
    """Each convolution follows a group norm and a SiLU."""

    def half(x: Tensor, width: int) -> Tensor:
        return layers.Conv2D(width, 3, padding="same")(ops.silu(layers.GroupNormalization()(x)))

    def blocks(x: Tensor, width: int) -> Tensor:
        shortcut = x if x.shape[-1] == width else layers.Conv2D(width, 1)(x)
        x = shortcut + half(half(x, width), width)
        return x + half(half(x, width), width)

    def level(x: Tensor, width: int, *deeper: int) -> Tensor:
        x = blocks(x, width)
        below = layers.Conv2D(width, 3, 2, "same")(x)
        raised = layers.UpSampling2D()(level(below, *deeper) if deeper else below)
        return blocks(ops.concatenate([raised, x], -1), width)

    images = keras.Input((size, size, 3))
    x = level(layers.Conv2D(128, 3, padding="same")(images), 128, 256, 256)
    return keras.Model(images, layers.Conv2D(8, 3, padding="same")(x))


def _silu(x: Tensor, *shape: int) -> Tensor:
    return conv_norm(x, *shape, activation="silu")


def _c2f(x: Tensor, width: int, depth: int, adds: bool) -> Tensor:
    first, x = ops.split(_silu(x, width, 1), 2, -1)
    parts = [first, x]
    for _ in range(depth):
        y = _silu(_silu(x, width // 2, 3), width // 2, 3)
        parts.append(x := x + y if adds else y)
    return _silu(ops.concatenate(parts, -1), width, 1)


def yolo(size: int) -> keras.Model:
    """The backbone and the top-down neck of a small YOLOv8."""
    images = keras.Input((size, size, 3))
    x, features = _silu(images, 32, 3, 2), {}
    for width, depth in {64: 1, 128: 2, 256: 2, 512: 1}.items():
        x = features[width] = _c2f(_silu(x, width, 3, 2), width, depth, adds=True)
    pyramid = [x := _silu(x, 256, 1)]
    for _ in range(3):
        pyramid.append(x := layers.MaxPooling2D(5, 1, "same")(x))
    x = _silu(ops.concatenate(pyramid, -1), 512, 1)
    for width in (256, 128):
        x = ops.concatenate([layers.UpSampling2D()(x), features[width]], -1)
        x = _c2f(x, width, 1, adds=False)
    return keras.Model(images, layers.Conv2D(80, 1)(_silu(_silu(x, 128, 3), 128, 3)))


MODELS = (unet, upsampling_unet, bilinear_unet, unet3d, plain_unet, generator, diffusion_unet, yolo)
