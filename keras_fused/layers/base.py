"""What a layer may be called on: one tensor, or for some a pair."""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_fused.arguments import merged_shape
from keras_fused.ir.settings import Shape
from keras_fused.native import Tensor


class CheckedLayer(keras.layers.Layer):
    """Refuses a missing or a surplus input, built or not."""

    takes_pair: ClassVar[bool] = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs: Any = args[0] if args else kwargs.get("inputs")
        is_list = isinstance(inputs, list | tuple) and any(
            x is None or hasattr(x, "shape") for x in inputs
        )
        given = list(inputs) if is_list else [inputs]
        counts = (2,) if self.takes_pair and is_list else (1,)
        is_fine = len(given) in counts and is_list <= self.takes_pair
        if not is_fine or any(x is None or isinstance(x, dict) for x in given):
            shapes = keras.tree.map_structure(lambda x: getattr(x, "shape", x), inputs)
            raise ValueError(
                f"`{self.name}`, a `{type(self).__name__}`, takes one tensor"
                f"{' or a list of two' * self.takes_pair}. Received: inputs={shapes}"
            )
        return super().__call__(*args, **kwargs)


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
