"""A small network for each family of kernels.

Rounding would flip a ReLU or a pool's choice here and there, and hide a fault of the same size. So
an activation is smooth, or its input lies far from the kink, and a max-pool reads exact values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

import keras_fused as kf
from keras_fused.native import Tensor


class Family(NamedTuple):
    """A network on inputs of `shape`. A device uses the family if that launches its `kernel`."""

    kernel: str
    network: Callable[[Tensor], Tensor]
    shape: tuple[int, ...] = (4, 14, 14, 32)


def _norm(x: Tensor) -> Tensor:
    return layers.BatchNormalization()(x)


def _conv(x: Tensor, filters: int, size: int = 1, **options: Any) -> Tensor:
    return _norm(layers.Conv2D(filters, size, padding="same", use_bias=False, **options)(x))


def _pointwise(x: Tensor) -> Tensor:
    x = kf.Clip(-1, 1)(kf.RReLU(0.25, 0.25)(x))
    return kf.ShuffleChannel(4)(kf.SwiGLU()(x))


def _joined(x: Tensor) -> Tensor:
    return kf.ShuffleChannel(2)(layers.Concatenate()([_pointwise(x), kf.GeGLU()(x)]))


def _batch_norm(x: Tensor) -> Tensor:
    pooled = layers.MaxPooling2D(3, 2)(ops.relu(_norm(x)))
    return kf.FusedBatchNormReLU(activation="silu")(pooled)


def _narrowing(x: Tensor) -> Tensor:
    return _conv(ops.silu(_conv(ops.silu(_conv(x, 48)), 40)), 16)


def _folded(x: Tensor) -> Tensor:
    x = kf.FusedConvBNReLUBlock([16, 32], 1, activation=["silu", None], shortcut=True, repeats=2)(x)
    y = (last := kf.FusedConvBNReLUBlock(64, 1))(x)
    last.norms[0].beta.assign(np.where(np.arange(64) % 3, 12.0, -12.0))  # always on, or always off
    return y


def _windows(x: Tensor) -> Tensor:
    x = ops.silu(_conv(ops.silu(_conv(x, 32, 3)), 64, 3, groups=4, strides=2))
    return kf.FusedConvBNReLUBlock(32, 3, activation="silu", trainable=False)(x)


def _depthwise(x: Tensor) -> Tensor:
    for size, strides in [(3, 1), (9, 1), (5, 2)]:
        x = layers.DepthwiseConv2D(size, strides, "same", use_bias=False)(ops.silu(_norm(x)))
    return _norm(x)


def _links(x: Tensor) -> Tensor:
    x = ops.tanh(_norm(x))
    for _ in range(3):
        x = layers.Concatenate()([x, layers.Conv2D(16, 1, use_bias=False)(ops.silu(_norm(x)))])
    x = ops.silu(_norm(layers.AveragePooling2D(2)(ops.silu(_norm(x)))))
    gate = layers.Conv2D(80, 1, activation="sigmoid")(
        layers.GlobalAveragePooling2D(keepdims=True)(x)
    )
    return _conv(x * gate, 16)


def _sample_norms(x: Tensor) -> Tensor:
    y = kf.FusedGroupNorm(4, activation="silu")(x)
    return kf.FusedRMSNorm()(kf.FusedLayerNorm()([x, y])[0])


def _attention(x: Tensor) -> Tensor:
    """Has grouped heads and a band in one call, and a mask and a bias in the other."""
    y = kf.ops.attention(x, x[:, :, :2] * 0.5, x[:, :, 2:], is_causal=True)
    mask, bias = x[:, None, None, :, 0, 0] > -1, x[:1, None, None, :, 1, 1]
    return kf.ops.attention(y, x * 0.5, x, mask=mask, bias=bias)


def _cross_entropy(x: Tensor) -> Tensor:
    labels = ops.argmax(x[..., :8], -1)
    return kf.ops.linear_cross_entropy(x, ops.reshape(x, (64, -1)) * 0.125, labels).loss


FAMILIES = {
    "pointwise ops": Family("SwiGLU", _joined),
    "batch norm and max-pool": Family("NormalizePool", _batch_norm),
    "1x1 convolutions": Family("GemmWgrad", _narrowing),
    "folded 1x1 convolutions": Family("FoldGrad", _folded, (8, 20, 20, 16)),
    "larger convolutions": Family("ConvFprop", _windows),
    "depthwise convolutions": Family("Depthwise", _depthwise),
    "concatenation, pool and gate": Family("Accumulate", _links),
    "layer, RMS and group norm": Family("GroupNorm", _sample_norms),
    "MLP": Family("FeedForwardGateGrad", lambda x: kf.SwiGLUFeedForward(96)(x), (4, 80, 64)),
    "attention": Family("AttentionGrad", _attention, (2, 150, 4, 64)),
    "cross-entropy": Family("CrossEntropyGrad", _cross_entropy, (5, 50, 64)),
}


def build(name: str, dtype: str) -> keras.Model:
    """Returns a family's stock model, which has the same weights in every dtype."""
    family = FAMILIES[name]
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("float32" if dtype == "float32" else f"mixed_{dtype}")
    x = keras.Input(batch_shape=family.shape, dtype=dtype)
    return keras.Model(x, family.network(x))
