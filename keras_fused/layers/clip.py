"""The Clip layer."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.layers.base import FusedLayer
from keras_fused.native import Tensor
from keras_fused.ops.clip import clip, constant_bounds


@keras.saving.register_keras_serializable("keras_fused")
class Clip(FusedLayer):
    """Clips its input to `[min_value, max_value]`. NaN stays NaN.

    Args:
        min_value: A number, a scalar tensor, or `None` for no bound. A tensor's value is read once,
            here. For a bound that changes or is learnt, use `keras_fused.ops.clip`.
        max_value: The same.
        gradient_at_bounds: Whether the gradient passes where the input equals a bound, as in
            `tf.clip_by_value`. In `relu6` it does not.

    Example:
        >>> kf.Clip(0, 6)(np.array([-2.0, 0.5, 9.0])).numpy()
        array([0. , 0.5, 6. ], dtype=float32)
    """

    saved = ("min_value", "max_value", "gradient_at_bounds")

    def __init__(
        self,
        min_value: Any = None,
        max_value: Any = None,
        gradient_at_bounds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.min_value, self.max_value = constant_bounds(min_value, max_value)
        self.gradient_at_bounds = arguments.flag("gradient_at_bounds", gradient_at_bounds)

    def call(self, inputs: Tensor) -> Tensor:
        return clip(inputs, self.min_value, self.max_value, self.gradient_at_bounds)
