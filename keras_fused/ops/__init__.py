"""The ops behind the layers. Each runs its compiled kernel, or else its `keras.ops` reference."""

from keras_fused.ops.attention import attention
from keras_fused.ops.clip import clip, clip_grad
from keras_fused.ops.fused_dconv_drelu_dbn import fused_dconv_drelu_dbn
from keras_fused.ops.fused_scale_bias_add_relu import fused_scale_bias_add_relu
from keras_fused.ops.fused_scale_bias_relu_conv_bn import fused_scale_bias_relu_conv_bn
from keras_fused.ops.linear_cross_entropy import linear_cross_entropy
from keras_fused.ops.rrelu import rrelu, rrelu_grad
from keras_fused.ops.sample_norms import group_norm, layer_norm, rms_norm
from keras_fused.ops.shuffle_channel import shuffle_channel, shuffle_channel_grad
from keras_fused.ops.swiglu import geglu, swiglu, swiglu_grad

__all__ = [
    "attention",
    "clip",
    "clip_grad",
    "fused_dconv_drelu_dbn",
    "fused_scale_bias_add_relu",
    "fused_scale_bias_relu_conv_bn",
    "geglu",
    "group_norm",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rrelu",
    "rrelu_grad",
    "shuffle_channel",
    "shuffle_channel_grad",
    "swiglu",
    "swiglu_grad",
]
