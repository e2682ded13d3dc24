"""The SwiGLU and GeGLU layers."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.layers.base import FusedLayer, common_shape, is_pair
from keras_fused.native import Tensor
from keras_fused.ops.swiglu import geglu, halved_shape, swiglu


class _Gate(FusedLayer):
    takes_pair = True

    def __init__(self, axis: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = arguments.integer("axis", axis)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Any) -> arguments.Shape:
        shape = common_shape(input_shape)
        return shape if is_pair(input_shape) else halved_shape(shape, self.axis)


@keras.saving.register_keras_serializable("keras_fused")
class SwiGLU(_Gate):
    """Computes `silu(x) * y`.

    Call it on `[x, y]`, of equal shapes, or on one tensor whose first half along `axis` is `x` and
    whose second is `y`.

    Args:
        axis: The axis that is halved when there is one input.

    Example:
        >>> kf.SwiGLU()(keras.Input((256,))).shape
        (None, 128)
    """

    saved = ("axis",)

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(axis, **kwargs)

    def call(self, inputs: Any) -> Tensor:
        x, y = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        return swiglu(x, y, self.axis)


@keras.saving.register_keras_serializable("keras_fused")
class GeGLU(_Gate):
    """Computes `gelu(x) * y`. It is called as `SwiGLU` is.

    Args:
        axis: The axis that is halved when there is one input.
        approximate: Whether GELU is the one by `tanh`, as in Gemma.

    Example:
        >>> kf.GeGLU()(keras.Input((256,))).shape
        (None, 128)
    """

    saved = ("axis", "approximate")

    def __init__(self, axis: int = -1, approximate: bool = True, **kwargs: Any) -> None:
        super().__init__(axis, **kwargs)
        self.approximate = arguments.flag("approximate", approximate)

    def call(self, inputs: Any) -> Tensor:
        x, y = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        return geglu(x, y, self.axis, self.approximate)
