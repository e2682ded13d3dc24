"""Keras 3 layers backed by fused CUDA and CPU kernels that run inside XLA."""

from keras_fused import extras

extras.require_backend()

from keras_fused import activations, layers, ops
from keras_fused.bench.benchmark import BenchmarkResult, benchmark
from keras_fused.frontend.api import fuse, fusion_report, unfuse
from keras_fused.frontend.report import FusionReport
from keras_fused.layers import (
    Clip,
    FusedBatchNormReLU,
    FusedBNReLUConv,
    FusedConvBNReLUBlock,
    FusedGroupNorm,
    FusedLayerNorm,
    FusedRMSNorm,
    GeGLU,
    RReLU,
    ShuffleChannel,
    SwiGLU,
    SwiGLUFeedForward,
)
from keras_fused.native import KernelsUnavailableError, kernels

__all__ = [
    "BenchmarkResult",
    "Clip",
    "FusedBNReLUConv",
    "FusedBatchNormReLU",
    "FusedConvBNReLUBlock",
    "FusedGroupNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "FusionReport",
    "GeGLU",
    "KernelsUnavailableError",
    "RReLU",
    "ShuffleChannel",
    "SwiGLU",
    "SwiGLUFeedForward",
    "activations",
    "benchmark",
    "fuse",
    "fusion_report",
    "kernels",
    "layers",
    "ops",
    "unfuse",
]
