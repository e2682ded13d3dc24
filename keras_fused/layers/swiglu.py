"""The SwiGLU layer."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.layers.base import FusedLayer, common_shape, is_pair
from keras_fused.native import Tensor
from keras_fused.ops.swiglu import halved_shape, swiglu


@keras.saving.register_keras_serializable("keras_fused")
class SwiGLU(FusedLayer):
    """Computes `silu(x) * y`.

    Call it on `[x, y]`, of equal shapes, or on one tensor whose first half along `axis` is `x` and
    whose second is `y`.

    Args:
        axis: The axis that is halved when there is one input.

    Example:
        >>> kf.SwiGLU()(keras.Input((256,))).shape
        (None, 128)
    """

    takes_pair, saved = True, ("axis",)

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = arguments.integer("axis", axis)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any) -> Tensor:
        x, y = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        return swiglu(x, y, self.axis)

    def compute_output_shape(self, input_shape: Any) -> arguments.Shape:
        shape = common_shape(input_shape)
        return shape if is_pair(input_shape) else halved_shape(shape, self.axis)
