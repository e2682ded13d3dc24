"""The layers."""

from keras_fused.layers.clip import Clip
from keras_fused.layers.fused_batch_norm_relu import FusedBatchNormReLU
from keras_fused.layers.fused_bn_relu_conv import FusedBNReLUConv
from keras_fused.layers.fused_conv_bn_relu_block import FusedConvBNReLUBlock
from keras_fused.layers.rrelu import RReLU
from keras_fused.layers.sample_norms import FusedGroupNorm, FusedLayerNorm, FusedRMSNorm
from keras_fused.layers.shuffle_channel import ShuffleChannel
from keras_fused.layers.swiglu import GeGLU, SwiGLU
from keras_fused.layers.swiglu_feed_forward import SwiGLUFeedForward

__all__ = [
    "Clip",
    "FusedBNReLUConv",
    "FusedBatchNormReLU",
    "FusedConvBNReLUBlock",
    "FusedGroupNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "GeGLU",
    "RReLU",
    "ShuffleChannel",
    "SwiGLU",
    "SwiGLUFeedForward",
]
