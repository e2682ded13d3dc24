"""The FusedBNReLUConv layer."""

from typing import Any

import keras

from keras_fused.arguments import Shape, integer, move_size
from keras_fused.frontend import stock
from keras_fused.layers.base import ActivationSetting
from keras_fused.layers.chain_settings import ChainSettings
from keras_fused.layers.norm_layer import ConvLayer
from keras_fused.native import Tensor
from keras_fused.runtime import Computation, compute


@keras.saving.register_keras_serializable("keras_fused")
class FusedBNReLUConv(ConvLayer):
    """`BatchNormalization`, `ReLU`, `Conv2D(use_bias=False)`: the pre-activation unit.

    The arguments are those of `FusedConvBNReLUBlock` for one convolution. As there, an input of
    rank 3 or 5 gets a `Conv1D` or a `Conv3D`.

    Attributes:
        norm: Once built, the stock batch-norm layer.
        conv: Once built, the stock convolution layer.

    Example:
        >>> kf.FusedBNReLUConv(32, 3, strides=2)(keras.Input((8, 8, 16))).shape
        (None, 4, 4, 32)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Any = 3,
        strides: Any = 1,
        padding: Any = "same",
        data_format: str | None = None,
        dilation_rate: Any = 1,
        groups: int = 1,
        depthwise: bool = False,
        use_bias: bool = False,
        activation: Any = "relu",
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        synchronized: bool = False,
        exhaustive_search: bool = False,
        **kwargs: Any,
    ) -> None:
        window = (kernel_size, strides, padding, dilation_rate)
        filters = integer("filters", filters, 1)  # a list would make a chain
        chain = ChainSettings.checked(filters, *window, groups, depthwise, use_bias)
        norm = (momentum, epsilon, center, scale, synchronized)
        super().__init__(chain, data_format, exhaustive_search, *norm, **kwargs)
        self._activation = ActivationSetting(activation)

    def build(self, input_shape: Shape) -> None:
        shape = self._accept(input_shape)
        self.norm = self._build_norm(input_shape, "norm", self._axis)
        self.activation = self._build_activation(self._activation.value, input_shape)
        self.conv = self._build_conv(self._chain.convolutions[0], shape, "conv")

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        x, c = keras.ops.cast(inputs, self.compute_dtype), Computation()
        if mask is None:
            y = self._normalize(c, self.norm, c.tensor(x), self._axis, training)
            y = stock.apply(c, self.activation, y)
        else:  # the kernels' statistics take every row
            y = c.tensor(self.activation(self.norm(x, training=training, mask=mask)))
        y = self._convolve(c, self.conv, y, self._chain.convolutions[0].padding)
        return compute(c, y, search=self.exhaustive_search, training=bool(training))[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        (settings,) = self._chain.for_input(input_shape).convolutions
        shape = settings.output_shape(move_size(input_shape, self._axis, -1))
        return move_size(shape, -1, self._axis)

    def get_config(self) -> dict[str, Any]:
        (settings,) = self._saved_chain().convolutions
        return super().get_config() | settings._asdict() | {"activation": self._activation.config()}
