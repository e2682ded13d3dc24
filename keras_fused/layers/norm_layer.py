"""The bases of the layers that hold stock batch-norm and convolution layers."""

from typing import Any, ClassVar

import keras

from keras_fused import arguments
from keras_fused.frontend import stock
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import Padding, Shape
from keras_fused.layers.base import KERNEL_OPTIONS, NORM_OPTIONS, FusedLayer
from keras_fused.layers.chain_settings import ChainSettings
from keras_fused.layers.convolution_settings import ConvolutionSettings
from keras_fused.native import Tensor
from keras_fused.runtime import Computation


class NormLayer(FusedLayer):
    """Keeps batch norm's settings, and builds the stock layers that hold the weights.

    It turns off Keras's casting of variables, because the kernels take float32 weights as they are.
    """

    option_names: ClassVar[tuple[str, ...]] = NORM_OPTIONS
    saved: ClassVar[tuple[str, ...]] = ("momentum", "epsilon", "center", "scale", "synchronized")

    def __init__(
        self,
        momentum: float,
        epsilon: float,
        center: bool,
        scale: bool,
        synchronized: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.momentum = arguments.number("momentum", momentum, 0, 1)
        self.epsilon = arguments.number("epsilon", epsilon, 0)
        self.center, self.scale = arguments.flag("center", center), arguments.flag("scale", scale)
        self.synchronized = arguments.flag("synchronized", synchronized)

    def _build_norm(self, shape: Shape, name: str, axis: int = -1) -> Any:
        if shape[axis] is None:
            raise ValueError(f"The number of channels must be known. Received: shape {shape}")
        settings = (axis, self.momentum, self.epsilon, self.center, self.scale)
        options = self._for_sublayer(name, NORM_OPTIONS)
        norm = keras.layers.BatchNormalization(*settings, **options)
        # Only on TensorFlow does its constructor take the flag. On JAX it would change nothing.
        norm.synchronized = self.synchronized and keras.backend.backend() != "jax"
        norm.build(tuple(size if i == axis % len(shape) else None for i, size in enumerate(shape)))
        return norm

    def _normalize(self, c: Computation, norm: Any, x: Value, axis: int, training: Any) -> Value:
        c.name = norm.name
        return stock.normalize(c, norm, x, axis % len(x.shape), training)


class ConvLayer(NormLayer):
    """Does the same for convolutions. It is built for channels last, wherever they are.

    A config has an entry for each spatial axis. Until the rank is known it has two, and `any_rank`
    says that they stand for any number.
    """

    option_names = NORM_OPTIONS + KERNEL_OPTIONS
    saved = (*NormLayer.saved, "data_format", "exhaustive_search")

    def __init__(
        self, chain: ChainSettings, data_format: str | None, search: bool, *norm: Any, **kwargs: Any
    ) -> None:
        any_rank = kwargs.pop("any_rank", False)
        super().__init__(*norm, **kwargs)
        self._chain = chain.for_any_rank() if any_rank else chain
        self.data_format = arguments.standard_data_format(data_format)
        self.exhaustive_search = arguments.flag("exhaustive_search", search)
        self._axis = arguments.channel_axis(self.data_format)

    def _accept(self, shape: Shape) -> Shape:
        """Fixes the input's rank and channels, and returns its shape with the channels last."""
        self.compute_output_shape(shape)
        self._chain = self._chain.for_input(shape)
        self.input_spec = keras.InputSpec(ndim=len(shape), axes={self._axis: shape[self._axis]})
        return arguments.move_size(shape, self._axis, -1)

    def _build_conv(self, settings: ConvolutionSettings, shape: Shape, name: str) -> Any:
        return settings.build_layer(shape, self._for_sublayer(name, KERNEL_OPTIONS))

    def _convolve(self, c: Computation, conv: Any, x: Value, padding: Padding) -> Value:
        c.name, axis = conv.name, self._axis % len(x.shape)
        x = x if isinstance(padding, str) else c.pad(x, axis, padding)
        return stock.convolve(c, conv, x, axis)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None

    def _saved_chain(self) -> ChainSettings:
        return self._chain.spelled_out(self._chain.rank or 2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self._chain.rank else {"any_rank": True})
