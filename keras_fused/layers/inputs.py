"""For layers that are called on one tensor or on a pair."""

from typing import Any

from keras import ops

from keras_fused.native import Tensor
from keras_fused.ops.arguments import Shape, merged_shape


def is_pair(input_shape: Any) -> bool:
    """Returns whether this is a list of shapes."""
    return bool(input_shape) and isinstance(input_shape[0], list | tuple)


def common_shape(input_shape: Any) -> Shape:
    """Returns the shape of one input, or of two that must be equal."""
    if not is_pair(input_shape):
        return tuple(input_shape)
    if len(input_shape) != 2:
        raise ValueError(f"Expected one input or a list of two. Received: shapes {input_shape}")
    return merged_shape("inputs[1]", input_shape[1], input_shape[0])


def common_mask(mask: Any) -> Tensor:
    """Returns one input's mask, or for a pair the one that `keras.layers.Add` gives."""
    if not isinstance(mask, list | tuple):
        return mask
    return None if any(each is None for each in mask) else ops.logical_or(*mask)
