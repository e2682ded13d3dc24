"""The arguments that the convolution ops share, under PaddlePaddle's names."""

from typing import Any

from keras_fused import arguments
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import Padding, Window
from keras_fused.native import Tensor
from keras_fused.runtime import Computation


def image(name: str, value: Any, axis: int) -> Tensor:
    """Converts an argument to a channels-last tensor of rank 4."""
    x = arguments.floats(name, value)
    arguments.merged_shape(name, x.shape, (None,) * 4)
    return arguments.move_axis(x, axis, -1)


def convolution_of(
    x: Tensor, weight: Any, strides: Any, paddings: Any, dilations: Any, algorithm: str, groups: int
) -> tuple[Window, Tensor]:
    """Checks a convolution of the channels-last `x`, and returns its window and its wide kernel."""
    kernel = arguments.shaped("weight", weight, (None,) * 4, arguments.wide_dtype(x))
    groups = arguments.integer("groups", groups, 1)
    if x.shape[-1] not in (None, kernel.shape[2] * groups) or kernel.shape[3] % groups:
        raise ValueError(
            f"`weight` must be (height, width, {x.shape[-1]} / groups, a multiple of groups). "
            f"Received: shape {tuple(kernel.shape)}, groups={groups}"
        )
    strides, dilations = arguments.pair("strides", strides), arguments.pair("dilations", dilations)
    window = Window.of(kernel.shape[:2], strides, _padding(paddings, algorithm), dilations)
    window.output_shape(x.shape, None)
    return window, kernel


def _padding(paddings: Any, algorithm: str) -> Padding:
    if algorithm in ("SAME", "VALID"):
        return algorithm.lower()
    if algorithm != "EXPLICIT":
        raise arguments.refusal("padding_algorithm", algorithm, '"EXPLICIT", "SAME" or "VALID"')
    if isinstance(paddings, list | tuple) and len(paddings) == 4:
        return tuple(arguments.pair("paddings", paddings[i : i + 2], 0) for i in (0, 2))
    return tuple((zeros, zeros) for zeros in arguments.pair("paddings", paddings, 0))


def scale_and_bias(c: Computation, x: Value, suffix: str, scale: Any, bias: Any) -> Value:
    """Adds `x * scale + bias` as a frozen batch norm that has no epsilon."""

    def vector(name: str, value: Any) -> Value:
        return c.weight(name, arguments.per_channel(name + suffix, value, c.constants[x]), x)

    gamma, beta = vector("scale", scale), vector("bias", bias)
    statistics = c.weight("mean", 0.0, x, gamma.shape), c.weight("variance", 1.0, x, gamma.shape)
    return c.norm(x, len(x.shape) - 1, "frozen", gamma, beta=beta, statistics=statistics).output
