"""The arguments that the convolution ops share, under PaddlePaddle's names."""

from typing import Any

from keras_fused import arguments
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import NO_PADDING, Padding, Window
from keras_fused.native import Tensor
from keras_fused.runtime import Computation


def image(name: str, value: Any, axis: int) -> Tensor:
    """Converts an argument to a channels-last tensor of rank 4."""
    x = arguments.floats(name, value)
    arguments.merged_shape(name, x.shape, (None,) * 4)
    return arguments.move_axis(x, axis, -1)


def convolution_of(
    x: Tensor,
    weight: Any,
    strides: Any,
    paddings: Any,
    dilations: Any,
    padding_algorithm: str,
    groups: int,
) -> tuple[Window, Tensor]:
    """Checks a convolution of the channels-last `x`, and returns its window and its wide kernel."""
    kernel = arguments.shaped("weight", weight, (None,) * 4, arguments.wide_dtype(x))
    groups = arguments.integer("groups", groups, 1)
    if x.shape[-1] not in (None, kernel.shape[2] * groups) or kernel.shape[3] % groups:
        raise ValueError(
            f"`weight` must be (height, width, {x.shape[-1]} / groups, a multiple of groups). "
            f"Received: shape {tuple(kernel.shape)}, groups={groups}"
        )
    window = Window.of(
        kernel.shape[:2],
        arguments.pair("strides", strides),
        _padding(paddings, padding_algorithm),
        arguments.pair("dilations", dilations),
    )
    window.output_shape(x.shape, None)
    return window, kernel


def _padding(paddings: Any, algorithm: str) -> Padding:
    if algorithm in ("SAME", "VALID"):
        return "same" if algorithm == "SAME" else NO_PADDING
    if algorithm != "EXPLICIT":
        raise ValueError(
            '`padding_algorithm` must be "EXPLICIT", "SAME" or "VALID". '
            f"Received: padding_algorithm={algorithm!r}"
        )
    if isinstance(paddings, list | tuple) and len(paddings) == 4:
        return arguments.pair("paddings", paddings[:2], 0), arguments.pair(
            "paddings", paddings[2:], 0
        )
    height, width = arguments.pair("paddings", paddings, 0)
    return (height, height), (width, width)


def scale_and_bias(c: Computation, x: Value, suffix: str, scale: Any, bias: Any) -> Value:
    """Adds `x * scale + bias` as a frozen batch norm that has no epsilon."""

    def vector(name: str, value: Any) -> Value:
        return c.weight(name, arguments.per_channel(name + suffix, value, c.constants[x]), x)

    gamma, beta = vector("scale", scale), vector("bias", bias)
    statistics = tuple(
        c.weight(n, fill, x, gamma.shape) for n, fill in [("mean", 0.0), ("var", 1.0)]
    )
    return c.norm(x, len(x.shape) - 1, "frozen", gamma, beta=beta, statistics=statistics).output
