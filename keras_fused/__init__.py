"""Keras 3 layers backed by fused CUDA and CPU kernels that run inside XLA."""

from keras_fused import activations, layers, ops
from keras_fused.layers import (
    Clip,
    FusedBatchNormReLU,
    FusedBNReLUConv,
    FusedConvBNReLUBlock,
    RReLU,
    ShuffleChannel,
    SwiGLU,
)
from keras_fused.native import KernelsUnavailableError, kernels

__all__ = [
    "Clip",
    "FusedBNReLUConv",
    "FusedBatchNormReLU",
    "FusedConvBNReLUBlock",
    "KernelsUnavailableError",
    "RReLU",
    "ShuffleChannel",
    "SwiGLU",
    "activations",
    "kernels",
    "layers",
    "ops",
]
