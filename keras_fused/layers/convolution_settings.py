"""A convolution layer's settings, checked, and the stock layer that holds them."""

from typing import Any, NamedTuple

import keras

from keras_fused import arguments
from keras_fused.arguments import Pair
from keras_fused.ir.settings import Padding, Shape, Window


class ConvolutionSettings(NamedTuple):
    """The shape of one convolution, with every pair spelled out."""

    filters: int
    kernel_size: Pair
    strides: Pair
    padding: Padding = "same"
    dilation_rate: Any = 1
    groups: int = 1
    depthwise: bool = False
    use_bias: bool = False

    @classmethod
    def checked(cls, *given: Any) -> "ConvolutionSettings":
        """Makes the settings from a user's arguments, which come in the fields' order."""
        values = zip(cls._fields, cls(*given), strict=True)
        settings = cls(*(_CHECKS[name](name, value) for name, value in values))
        if settings.filters % settings.groups or (settings.depthwise and settings.groups > 1):
            raise ValueError(
                "`groups` must divide `filters`, and be 1 for a depthwise convolution. "
                f"Received: groups={settings.groups}, filters={settings.filters}"
            )
        if max(settings.strides) > 1 and max(settings.dilation_rate) > 1:
            raise ValueError(
                "A convolution cannot be both strided and dilated. "
                f"Received: strides={settings.strides}, dilation_rate={settings.dilation_rate}"
            )
        return settings

    def output_shape(self, shape: Shape) -> Shape:
        """Checks a channels-last input shape, and returns the output's."""
        channels = shape[-1]
        if len(shape) != 4 or not channels:
            raise ValueError(f"Expected rank 4 and a known number of channels. Received: {shape}")
        if channels % self.groups or (self.depthwise and self.filters % channels):
            raise ValueError(
                f"`groups` must divide the {channels} input channels, and they must divide a "
                f"depthwise `filters`. Received: groups={self.groups}, filters={self.filters}"
            )
        window = Window.of(self.kernel_size, self.strides, self.padding, self.dilation_rate)
        return window.output_shape(shape, self.filters)

    def build_layer(self, shape: Shape, options: dict[str, Any]) -> Any:
        """Returns the built stock layer for a channels-last input shape."""
        kwargs = {
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "padding": "same" if self.padding == "same" else "valid",
            "dilation_rate": self.dilation_rate,
            "use_bias": self.use_bias,
            "data_format": "channels_last",
        }
        if self.depthwise:
            options = {key.replace("kernel", "depthwise"): value for key, value in options.items()}
            multiplier = self.filters // (shape[-1] or 1)
            layer = keras.layers.DepthwiseConv2D(depth_multiplier=multiplier, **options, **kwargs)
        else:
            layer = keras.layers.Conv2D(self.filters, groups=self.groups, **options, **kwargs)
        layer.build((None, None, None, shape[-1]))
        return layer


def padding_of(name: str, value: Any) -> Padding:
    """Checks `"same"`, `"valid"`, or anything that `ZeroPadding2D` takes."""
    if isinstance(value, str):
        if value.lower() not in ("same", "valid"):
            raise arguments.refusal(name, value, '"same", "valid" or sizes')
        return value.lower()
    if isinstance(value, list | tuple) and len(value) == 2:
        return arguments.pair(name, value[0], 0), arguments.pair(name, value[1], 0)
    both = arguments.pair(name, value, 0)
    return both, both


_CHECKS: dict[str, Any] = {
    "filters": lambda name, value: arguments.integer(name, value, 1),
    "kernel_size": arguments.pair,
    "strides": arguments.pair,
    "padding": padding_of,
    "dilation_rate": arguments.pair,
    "groups": lambda name, value: arguments.integer(name, value, 1),
    "depthwise": arguments.flag,
    "use_bias": arguments.flag,
}


def per_convolution(filters: Any, *rest: Any) -> list[tuple[Any, ...]]:
    """Returns a block's settings and activation as one row for each of its convolutions."""
    if not isinstance(filters, list | tuple):
        return [(filters, *rest)]
    if not filters:
        raise ValueError(f"`filters` must not be empty. Received: filters={filters!r}")
    given = zip([*_CHECKS, "activation"], (filters, *rest), strict=True)
    return list(zip(*(_column(name, value, len(filters)) for name, value in given), strict=True))


def _column(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value, *[1 if name == "strides" else value] * (count - 1)]
    if len(value) != count:
        raise ValueError(
            f"`{name}` needs one entry for each of the {count} convolutions. "
            f"Received: {name}={value!r}"
        )
    bare_pair = isinstance(value, tuple) and count == 2 and all(map(arguments.is_integer, value))
    takes_pairs = name in ("kernel_size", "strides", "padding", "dilation_rate")
    if takes_pairs and bare_pair and len({*value, 1 if name == "strides" else value[0]}) > 1:
        raise ValueError(
            f"{name}={value!r} could be a (height, width) pair, or an entry for each convolution. "
            f"Write a list, such as {list(value)} or {[value, value]}."
        )
    return list(value)


def pool_of(max_pool: Any) -> Window:
    """Checks `(size, stride)` or `(size, stride, padding)`."""
    if not isinstance(max_pool, list | tuple) or len(max_pool) not in (2, 3):
        raise arguments.refusal("max_pool", max_pool, "(size, stride) or (size, stride, padding)")
    padding = padding_of("max_pool", max_pool[2]) if len(max_pool) == 3 else "same"
    size, strides = (arguments.pair("max_pool", value) for value in max_pool[:2])
    return Window.of(size, strides, padding)
