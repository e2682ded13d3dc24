"""The arguments that the convolution ops share, under PaddlePaddle's names."""

from typing import Any

from keras import ops

from keras_fused.native import Tensor
from keras_fused.ops import arguments
from keras_fused.ops.chain.units import NO_PADDING, Convolution, Padding, Weights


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
    exhaustive_search: bool,
) -> tuple[Convolution, Tensor]:
    """Checks a convolution of the channels-last `x`, and returns it and its wide kernel."""
    kernel = arguments.shaped("weight", weight, (None,) * 4, arguments.wide_dtype(x))
    groups = arguments.integer("groups", groups, 1)
    if x.shape[-1] not in (None, kernel.shape[2] * groups) or kernel.shape[3] % groups:
        raise ValueError(
            f"`weight` must be (height, width, {x.shape[-1]} / groups, a multiple of groups). "
            f"Received: shape {tuple(kernel.shape)}, groups={groups}"
        )
    convolution = Convolution(
        arguments.pair("strides", strides),
        _padding(paddings, padding_algorithm),
        arguments.pair("dilations", dilations),
        exhaustive_search=arguments.flag("exhaustive_search", exhaustive_search),
    )
    convolution.output_size(x.shape[1:3], kernel.shape)
    return convolution, kernel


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


def scale_and_bias(suffix: str, scale: Any, bias: Any, x: Tensor) -> Weights:
    """Returns `x * scale + bias` as a frozen batch norm, for a branch with no epsilon."""
    scale = arguments.per_channel(f"scale{suffix}", scale, x)
    bias = arguments.per_channel(f"bias{suffix}", bias, x)
    return Weights(gamma=scale, beta=bias, mean=ops.zeros_like(bias), variance=ops.ones_like(bias))
