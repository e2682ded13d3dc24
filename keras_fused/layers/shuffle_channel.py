"""The ShuffleChannel layer."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.layers.base import FusedLayer
from keras_fused.native import Tensor
from keras_fused.ops.shuffle_channel import shuffle_channel, shuffled_axis


@keras.saving.register_keras_serializable("keras_fused")
class ShuffleChannel(FusedLayer):
    """Interleaves `groups` groups of channels, as in ShuffleNet, in a tensor of rank 2 to 5.

    Args:
        groups: A divisor of the number of channels.
        data_format: `"channels_last"`, `"channels_first"`, `"NHWC"` or `"NCHW"`. `None` follows
            Keras's setting.

    Example:
        >>> kf.ShuffleChannel(2)(np.array([[0.0, 1, 2, 3, 4, 5]])).numpy()
        array([[0., 3., 1., 4., 2., 5.]], dtype=float32)
    """

    saved = ("groups", "data_format")

    def __init__(self, groups: int, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = arguments.integer("groups", groups, 1)
        self.data_format = arguments.standard_data_format(data_format)

    def build(self, input_shape: arguments.Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        return shuffle_channel(inputs, self.groups, self.data_format)

    def compute_output_shape(self, input_shape: arguments.Shape) -> arguments.Shape:
        shuffled_axis(input_shape, self.groups, self.data_format)
        return input_shape
