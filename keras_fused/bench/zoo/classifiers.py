"""Convolutional classifiers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_fused.native import Tensor


def conv_norm(
    x: Tensor,
    *shape: int,
    activation: str | None = "relu",
    norm: Callable[[], keras.Layer] = layers.BatchNormalization,
    **options: Any,
) -> Tensor:
    """A convolution of the input's rank with its filters, size and any stride, and then a norm."""
    conv = getattr(layers, f"Conv{len(x.shape) - 2}D")
    x = norm()(conv(*shape, padding="same", **{"use_bias": False} | options)(x))
    return layers.Activation(activation)(x) if activation else x


def _stages(widths: Sequence[int], depths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields each block's width and stride."""
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        yield from ((width, 2 if stage and not block else 1) for block in range(depth))


def _joined(x: Tensor, y: Tensor, stride: int, **options: Any) -> Tensor:
    if x.shape != y.shape:
        x = conv_norm(x, y.shape[-1], 1, stride, activation=None, **options)
    return ops.relu(x + y)


def _stem(size: int, **options: Any) -> tuple[Tensor, Tensor]:
    images = keras.Input((size, size, 3))
    return images, layers.MaxPooling2D(3, 2, "same")(conv_norm(images, 64, 7, 2, **options))


def _basic_blocks(x: Tensor, widths: Sequence[int], window: int) -> Tensor:
    for width, stride in _stages(widths, [2] * 4):
        y = conv_norm(conv_norm(x, width, window, stride), width, window, activation=None)
        x = _joined(x, y, stride)
    return x


def _classified(inputs: Tensor, x: Tensor, classes: int = 1000) -> keras.Model:
    means = ops.mean(x, tuple(range(1, len(x.shape) - 1)))
    return keras.Model(inputs, layers.Dense(classes)(means))


def resnet18(size: int) -> keras.Model:
    images, x = _stem(size)
    return _classified(images, _basic_blocks(x, (64, 128, 256, 512), 3))


def resnet1d(size: int) -> keras.Model:
    """It reads twelve signals, with windows of 7."""
    signals = keras.Input((size, 12))
    x = _basic_blocks(conv_norm(signals, 64, 15, 2), (64, 128, 192, 256), 7)
    return _classified(signals, x, 8)


def se_resnext50(size: int) -> keras.Model:
    images, x = _stem(size)
    for width, stride in _stages((128, 256, 512, 1024), (3, 4, 6, 3)):
        y = conv_norm(conv_norm(x, width, 1), width, 3, stride, groups=32)
        y = conv_norm(y, 2 * width, 1, activation=None)
        squeezed = layers.Dense(width // 8, "relu")(ops.mean(y, (1, 2), keepdims=True))
        x = _joined(x, y * layers.Dense(2 * width, "sigmoid")(squeezed), stride)
    return _classified(images, x)


def resnet50_group_norm(size: int) -> keras.Model:
    grouped: Any = {"norm": layers.GroupNormalization}
    images, x = _stem(size, **grouped)
    for width, stride in _stages((64, 128, 256, 512), (3, 4, 6, 3)):
        y = conv_norm(conv_norm(x, width, 1, **grouped), width, 3, stride, **grouped)
        x = _joined(x, conv_norm(y, 4 * width, 1, activation=None, **grouped), stride, **grouped)
    return _classified(images, x)


def relu_before_norm(size: int) -> keras.Model:
    """Eight convolutions with their ReLU before the batch norm, as in many tutorials."""
    images = keras.Input((size, size, 3))
    x = layers.Rescaling(1 / 255)(images)
    for index in range(8):
        conv = layers.Conv2D(32 << index // 2, 3, padding="same", activation="relu")
        x = layers.BatchNormalization()(conv(x))
        x = layers.Dropout(0.25)(layers.MaxPooling2D()(x)) if index % 2 else x
    x = layers.BatchNormalization()(layers.Dense(256, "relu")(layers.Flatten()(x)))
    return keras.Model(images, layers.Dense(10)(x))


def convmixer(size: int) -> keras.Model:
    """Six blocks of 384 channels with depthwise windows of 9, on patches of 7."""

    def activated(x: Tensor) -> Tensor:
        return layers.BatchNormalization()(ops.gelu(x, approximate=False))

    images = keras.Input((size, size, 3))
    x = activated(layers.Conv2D(384, 7, 7)(images))
    for _ in range(6):
        x += activated(layers.DepthwiseConv2D(9, padding="same")(x))
        x = activated(layers.Conv2D(384, 1)(x))
    return _classified(images, x)


class _Bottleneck(layers.Layer):
    def __init__(self, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1), (4 * width, 1, stride)]
        self.convs = [layers.Conv2D(*x, "same", use_bias=False) for x in shapes[: 3 + projects]]
        self.norms = [layers.BatchNormalization() for _ in self.convs]

    def call(self, x: Tensor) -> Tensor:
        def step(index: int, y: Tensor) -> Tensor:
            return self.norms[index](self.convs[index](y))

        y = step(2, ops.relu(step(1, ops.relu(step(0, x)))))
        return ops.relu(y + (step(3, x) if len(self.convs) > 3 else x))


def resnet50_subclassed(size: int) -> keras.Model:
    images, x = _stem(size)
    for width, stride in _stages((64, 128, 256, 512), (3, 4, 6, 3)):
        x = _Bottleneck(width, stride, projects=x.shape[-1] != 4 * width)(x)
    return _classified(images, x)


MODELS = (
    resnet18,
    resnet1d,
    se_resnext50,
    resnet50_group_norm,
    resnet50_subclassed,
    relu_before_norm,
    convmixer,
)
