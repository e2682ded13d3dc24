"""What a node computes, however it was spelled."""

from typing import Any

import keras
from keras import layers

from keras_fused.layers.steps import known_activation, rectifier
from keras_fused.ops.chain.units import NO_PADDING, Activation, Padding, Pool
from keras_fused.rewrite.graph import Node

_CONVOLUTIONS_2D = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D)
CONVOLUTIONS = (
    *_CONVOLUTIONS_2D,
    *(layers.Conv1D, layers.Conv3D, layers.DepthwiseConv1D, layers.SeparableConv1D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
)
_ACTIVATION_OPS = {
    "Relu": keras.activations.relu,
    "Relu6": keras.activations.relu6,
    "Silu": keras.activations.silu,
    "HardSilu": keras.activations.hard_silu,
}


def from_keras(thing: Any) -> bool:
    """Returns whether Keras itself defines a class or a function."""
    return str(thing.__module__).startswith("keras.")


def obstacle(node: Node) -> str | None:
    """Says why a node must run as it is, whatever its neighbours are."""
    op = node.op
    if not from_keras(type(op)) or "call" in vars(op):
        return "it is not a stock layer"
    if not isinstance(op, keras.Layer):
        return None
    if op.quantization_mode or getattr(op, "lora_enabled", False):
        return "it is quantized" if op.quantization_mode else "it uses LoRA"
    if op.activity_regularizer is not None:
        return "it has an activity regularizer"
    if getattr(op, "renorm", False):
        return "it uses renorm"
    if node.kwargs.get("mask") is not None:
        return "it is called with a mask"
    if not keras.backend.is_float_dtype(op.compute_dtype):
        return f"it computes in {op.compute_dtype}"
    if isinstance(op, CONVOLUTIONS):
        if not isinstance(op, _CONVOLUTIONS_2D):
            return "only plain, depthwise and separable 2D convolutions are fused"
        if op.activation not in (None, keras.activations.linear):
            return "it has an activation of its own"
    return None


def is_a(node: Node | None, *classes: str) -> bool:
    """Returns whether a node can be fused, and calls a Keras class of one of these names.

    The classes behind `keras.ops` are public only by the names that saved models hold.
    """
    return node is not None and type(node.op).__name__ in classes and not obstacle(node)


def is_convolution(node: Node | None) -> bool:
    return is_a(node, *(each.__name__ for each in _CONVOLUTIONS_2D))


def is_pairwise(node: Node | None, name: str) -> bool:
    """Returns whether a node is the layer or op `name`, on two tensors of one shape and dtype."""
    if node is None or not is_a(node, name) or len(node.inputs) != 2:
        return False
    a, b = node.inputs
    return bool(a.shape == b.shape and (a.dtype == b.dtype or isinstance(node.op, keras.Layer)))


def activation(node: Node | None) -> Activation | None:
    """Returns the node's activation, if the kernels know it."""
    if node is None or obstacle(node):
        return None
    op, name = node.op, type(node.op).__name__
    if isinstance(op, keras.Layer):
        return known_activation(op)
    if name == "ReLU":
        return rectifier(op.negative_slope, op.max_value, op.threshold)
    if name == "LeakyRelu":
        return rectifier(op.negative_slope)
    return known_activation(_ACTIVATION_OPS.get(name))


def channel_axis(node: Node) -> int:
    """Returns the channel axis of a batch norm or of a layer with a `data_format`."""
    if isinstance(node.op, layers.BatchNormalization):
        return int(node.op.axis % len(node.input.shape))
    return 1 if node.op.data_format == "channels_first" else 3


def pads_for(node: Node | None, windowed: Node | None) -> bool:
    """Returns whether a node is zero padding that a convolution or a pool can take as its own."""
    if node is None or windowed is None or not is_a(node, "ZeroPadding2D"):
        return False
    if not (is_convolution(windowed) or is_a(windowed, "MaxPooling2D")):
        return False
    return windowed.op.padding == "valid" and channel_axis(node) == channel_axis(windowed)


def zeros(pad: Node | None) -> Padding:
    """Returns the padding of a `ZeroPadding2D` node."""
    if pad is None:
        return NO_PADDING
    (top, bottom), (left, right) = pad.op.padding
    return (top, bottom), (left, right)


def pool(node: Node, pad: Node | None) -> Pool:
    """Returns the window of a `MaxPooling2D` node."""
    padding = "same" if node.op.padding == "same" else zeros(pad)
    return Pool(tuple(node.op.pool_size), tuple(node.op.strides), padding)


def dtypes(*nodes: Node | None) -> set[str]:
    """Returns the dtypes that the layers among these nodes compute in."""
    return {n.op.compute_dtype for n in nodes if n and isinstance(n.op, keras.Layer)}
