"""The settings of convolutions, pools and activations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = tuple[int | None, ...]

# "same", or the zeros before and after each spatial axis.
Padding = str | tuple[tuple[int, int], ...]
NO_PADDING = ((0, 0), (0, 0))


def pads_nothing(padding: Padding) -> bool:
    return not isinstance(padding, str) and not any(map(any, padding))


def window_count(length: Any, size: int, stride: int, padding: Padding, axis: int) -> Any:
    """Returns how many windows fit along a spatial axis. The length may be `None` or a tensor."""
    if length is None:
        return None
    if isinstance(padding, str):
        return -(-length // stride)
    if isinstance(length, int) and length + sum(padding[axis]) < size:
        raise ValueError(
            f"A window of size {size} does not fit in {length} pixels with padding {padding[axis]}"
        )
    return (length + sum(padding[axis]) - size) // stride + 1


class Window(NamedTuple):
    """What slides over an image, with an entry for each spatial axis. A `Dense` has no entries."""

    size: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: Padding = ()
    dilation: tuple[int, ...] = ()

    @classmethod
    def of(cls, size: Any, strides: Any, padding: Padding, dilation: Any = None) -> "Window":
        """Takes `"valid"` too, and no dilation."""
        zeros = ((0, 0),) * len(size) if padding == "valid" else padding
        return cls(tuple(size), tuple(strides), zeros, tuple(dilation or [1] * len(size)))

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel comes from one input pixel."""
        return self.size == (1, 1) and (self.padding == "same" or pads_nothing(self.padding))

    @property
    def always_touches_the_image(self) -> bool:
        """Whether no window is all padding, as the kernels require."""
        if isinstance(self.padding, str):
            return True
        return all(max(zeros) < size for zeros, size in zip(self.padding, self.size, strict=True))

    def output_shape(self, shape: Sequence[Any], channels: int | None) -> Shape:
        """Returns the output's shape for a channels-last input."""
        first = len(shape) - 1 - len(self.size)
        sizes = (
            window_count(shape[first + i], span, self.strides[i], self.padding, i)
            for i, span in enumerate(self.spans)
        )
        return (*shape[:first], *sizes, channels)

    def attributes(self) -> dict[str, int]:
        """Returns a 2D window as the kernels take it."""
        sides = NO_PADDING if isinstance(self.padding, str) else self.padding
        names = ("size_h", "size_w", "stride_h", "stride_w", "top", "bottom", "left", "right")
        values = (*self.size, *self.strides, *sides[0], *sides[1])
        return {**dict(zip(names, values, strict=True)), "same": self.padding == "same"}

    def __str__(self) -> str:
        size, strides = ("x".join(map(str, each)) for each in (self.size, self.strides))
        return f"{size} by {strides}"


class Function(NamedTuple):
    """An activation that the kernels know. A rectifier has `slope` below 0, and a `ceiling`."""

    kind: str = "rectifier"
    slope: float = 0.0
    ceiling: float = math.inf

    @property
    def is_rectifier(self) -> bool:
        return self.kind == "rectifier"

    def rectifier_attributes(self) -> dict[str, float]:
        return {"slope": self.slope, "ceiling": self.ceiling}

    def attributes(self) -> dict[str, float]:
        kind = ("rectifier", "silu", "hard_silu").index(self.kind)
        return {"activation": kind, **self.rectifier_attributes()}


RELU = Function()
LINEAR = Function(slope=1.0)
SILU = Function("silu")
