"""A convolution's settings, checked, and the stock layer that holds them."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fused import arguments
from keras_fused.ir.settings import Shape, Window
from keras_fused.layers import axes


class ConvolutionSettings(NamedTuple):
    """The shape of one convolution. Until it is spelled out, an int may stand for every axis."""

    filters: int
    kernel_size: Any
    strides: Any
    padding: Any = "same"
    dilation_rate: Any = 1
    groups: int = 1
    depthwise: bool = False
    use_bias: bool = False

    @classmethod
    def checked(cls, *given: Any) -> "ConvolutionSettings":
        """Makes the settings from a user's arguments, which come in the fields' order."""
        values = zip(cls._fields, given, strict=True)
        settings = cls(*(_CHECKS[name](name, value) for name, value in values))
        if settings.filters % settings.groups or (settings.depthwise and settings.groups > 1):
            raise ValueError(
                "`groups` must divide `filters`, and be 1 for a depthwise convolution. "
                f"Received: groups={settings.groups}, filters={settings.filters}"
            )
        if np.max(settings.strides) > 1 and np.max(settings.dilation_rate) > 1:
            raise ValueError(
                "A convolution cannot be both strided and dilated. "
                f"Received: strides={settings.strides}, dilation_rate={settings.dilation_rate}"
            )
        return settings

    @property
    def per_axis(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PER_AXIS}

    @property
    def window(self) -> Window:
        return Window.of(self.kernel_size, self.strides, self.padding, self.dilation_rate)

    def spelled_out(self, rank: int) -> "ConvolutionSettings":
        """Returns the settings with an entry for each of so many spatial axes."""
        if self.depthwise and rank == 3:
            raise ValueError(
                "Keras has no depthwise convolution in 3D. Set `groups` to the number of channels. "
                "Received: depthwise=True"
            )
        own = {name: axes.spelled_out(name, value, rank) for name, value in self.per_axis.items()}
        if self.padding == "causal":
            own["padding"] = ((own["dilation_rate"][0] * (own["kernel_size"][0] - 1), 0),)
        return self._replace(**own)

    def output_shape(self, shape: Shape) -> Shape:
        """Checks a channels-last input shape, and returns the output's."""
        if not (channels := shape[-1]):
            raise ValueError(f"The number of channels must be known. Received: shape {shape}")
        if channels % self.groups or (self.depthwise and self.filters % channels):
            raise ValueError(
                f"`groups` must divide the {channels} input channels, and they must divide a "
                f"depthwise `filters`. Received: groups={self.groups}, filters={self.filters}"
            )
        return self.window.output_shape(shape, self.filters)

    def build_layer(self, shape: Shape, options: dict[str, Any]) -> Any:
        """Returns the built stock layer for a channels-last input shape."""
        kwargs = self.per_axis | {
            "padding": "same" if self.padding == "same" else "valid",
            "use_bias": self.use_bias,
            "data_format": "channels_last",
        }
        kind = getattr(keras.layers, f"{'Depthwise' * self.depthwise}Conv{len(shape) - 2}D")
        if self.depthwise:
            options = {key.replace("kernel", "depthwise"): value for key, value in options.items()}
            layer = kind(depth_multiplier=self.filters // (shape[-1] or 1), **options, **kwargs)
        else:
            layer = kind(self.filters, groups=self.groups, **options, **kwargs)
        layer.build((*[None] * (len(shape) - 1), shape[-1]))
        return layer


PER_AXIS = ("kernel_size", "strides", "padding", "dilation_rate")
_CHECKS: dict[str, Any] = {
    "filters": lambda name, value: arguments.integer(name, value, 1),
    "kernel_size": axes.sizes,
    "strides": axes.sizes,
    "padding": lambda name, value: axes.padding(name, value, ("same", "valid", "causal")),
    "dilation_rate": axes.sizes,
    "groups": lambda name, value: arguments.integer(name, value, 1),
    "depthwise": arguments.flag,
    "use_bias": arguments.flag,
}
