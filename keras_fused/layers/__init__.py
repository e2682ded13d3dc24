"""The layers."""

from keras_fused.layers.clip import Clip
from keras_fused.layers.fused_batch_norm_relu import FusedBatchNormReLU
from keras_fused.layers.fused_bn_relu_conv import FusedBNReLUConv
from keras_fused.layers.fused_conv_bn_relu_block import FusedConvBNReLUBlock
from keras_fused.layers.rrelu import RReLU
from keras_fused.layers.shuffle_channel import ShuffleChannel
from keras_fused.layers.swiglu import SwiGLU
from keras_fused.layers.swiglu_feed_forward import SwiGLUFeedForward

__all__ = [
    "Clip",
    "FusedBNReLUConv",
    "FusedBatchNormReLU",
    "FusedConvBNReLUBlock",
    "RReLU",
    "ShuffleChannel",
    "SwiGLU",
    "SwiGLUFeedForward",
]
