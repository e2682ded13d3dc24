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
    SwiGLUFeedForward,
)
from keras_fused.native import KernelsUnavailableError, kernels
from keras_fused.rewrite import FusionReport, fuse, fusion_report, unfuse

__all__ = [
    "Clip",
    "FusedBNReLUConv",
    "FusedBatchNormReLU",
    "FusedConvBNReLUBlock",
    "FusionReport",
    "KernelsUnavailableError",
    "RReLU",
    "ShuffleChannel",
    "SwiGLU",
    "SwiGLUFeedForward",
    "activations",
    "fuse",
    "fusion_report",
    "kernels",
    "layers",
    "ops",
    "unfuse",
]
