"""The base of the layers that hold stock batch-norm and convolution layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras

from keras_fused import arguments
from keras_fused.frontend import stock
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import Shape
from keras_fused.layers.convolution_settings import ConvolutionSettings
from keras_fused.layers.inputs import CheckedLayer
from keras_fused.layers.options import KERNEL_OPTIONS, NORM_OPTIONS, inherited, take_options
from keras_fused.native import Tensor
from keras_fused.runtime import Computation


class NormLayer(CheckedLayer):
    """Keeps batch norm's settings, and builds the stock layers that hold the weights.

    It turns off Keras's casting of variables, because the kernels take float32 weights as they are.
    """

    option_names: ClassVar[tuple[str, ...]] = NORM_OPTIONS + KERNEL_OPTIONS

    def __init__(
        self,
        momentum: float,
        epsilon: float,
        center: bool,
        scale: bool,
        synchronized: bool,
        **kwargs: Any,
    ) -> None:
        options = take_options(kwargs, self.option_names)
        super().__init__(**kwargs | {"autocast": False})
        self.momentum = arguments.number("momentum", momentum, 0, 1)
        self.epsilon = arguments.number("epsilon", epsilon, 0)
        self.center, self.scale = arguments.flag("center", center), arguments.flag("scale", scale)
        self.synchronized = arguments.flag("synchronized", synchronized)
        self._options = options

    def _options_for(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: config for name, config in self._options if name in names}

    def _build_norm(self, shape: Shape, name: str, axis: int = -1) -> Any:
        if shape[axis] is None:
            raise ValueError(f"The number of channels must be known. Received: shape {shape}")
        settings = (axis, self.momentum, self.epsilon, self.center, self.scale)
        options = self._options_for(NORM_OPTIONS) | inherited(self, name)
        # Keras takes the flag on TensorFlow alone. On JAX, statistics span the shards without it.
        synchronized = self.synchronized and keras.backend.backend() == "tensorflow"
        norm = keras.layers.BatchNormalization(*settings, synchronized=synchronized, **options)
        norm.build(tuple(size if i == axis % len(shape) else None for i, size in enumerate(shape)))
        return norm

    def _build_conv(self, settings: ConvolutionSettings, shape: Shape, name: str) -> Any:
        settings.output_shape(shape)
        return settings.build_layer(
            shape, self._options_for(KERNEL_OPTIONS), **inherited(self, name)
        )

    def _build_activation(self, activation: Any, shape: Shape) -> Any:
        """Returns a copy of a layer that the kernels lack, so that each use has its own weights."""
        if not isinstance(activation, keras.layers.Layer) or stock.known_activation(activation):
            return activation
        name = f"{activation.name}_{len(self.weights)}"
        copy = type(activation).from_config(activation.get_config() | inherited(self, name))
        copy(keras.KerasTensor(shape, self.compute_dtype))
        return copy

    def _cast(self, x: Tensor) -> Tensor:
        return keras.ops.cast(x, self.compute_dtype)

    def _convolve(
        self, c: Computation, conv: Any, x: Value, axis: int, settings: ConvolutionSettings
    ) -> Value:
        """Adds the nodes of a convolution that `_build_conv` made, and of its padding."""
        c.name = conv.name
        x = x if isinstance(settings.padding, str) else c.pad(x, axis, settings.padding)
        return stock.convolve(c, conv, x, axis, self.exhaustive_search)

    def _normalize(self, c: Computation, norm: Any, x: Value, axis: int, training: Any) -> Value:
        c.name = norm.name
        return stock.normalize(c, norm, x, axis, training)

    def _activate(self, c: Computation, activation: Any, x: Value) -> Value:
        known = stock.known_activation(activation)
        return stock.activate(c, known, x) if known else c.apply(activation, x)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
            "synchronized": self.synchronized,
            **dict(self._options),
        }


class ActivationSetting:
    """An activation argument, out of Keras's sight: a layer given as one is only a template."""

    def __init__(self, activation: Any) -> None:
        try:
            self.value = keras.activations.get(activation)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Unknown activation. Received: activation={activation!r}") from error

    def config(self) -> Any:
        return keras.activations.serialize(self.value)
