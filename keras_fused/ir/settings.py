"""The settings of convolutions, pools, activations and attention."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = tuple[int | None, ...]

# For each axis of a tensor, the elementary axes that it merges, as in einops. A size of 1 has none.
Layout = tuple[tuple[int, ...], ...]

# "same", or the zeros before and after each spatial axis.
Padding = str | tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """What slides over an image, with an entry for each spatial axis. A `Dense` has no entries.

    A `transposed` one slides over the output, whose size must then be known.
    """

    size: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: Padding = ()
    dilation: tuple[int, ...] = ()
    transposed: bool = False

    @classmethod
    def of(cls, size: Any, strides: Any, padding: Padding, dilation: Any = None) -> "Window":
        """Takes `"valid"` too, one stride for all axes, and no dilation."""
        strides = [strides] * len(size) if isinstance(strides, int) else strides
        zeros = ((0, 0),) * len(size) if padding == "valid" else padding
        return cls(tuple(size), tuple(strides), zeros, tuple(dilation or [1] * len(size)))

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]

    @property
    def zeros(self) -> tuple[tuple[int, int], ...]:
        """The explicit padding, of which `"same"` has none."""
        return ((0, 0),) * len(self.size) if isinstance(self.padding, str) else self.padding

    @property
    def has_zeros(self) -> bool:
        return any(map(any, self.zeros))

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel comes from one input pixel."""
        return set(self.size) == {1} and not (self.has_zeros or self.transposed)

    @property
    def overlaps(self) -> bool:
        """Whether it takes several pixels, of which some may be in the next window too."""
        return any(size > stride for size, stride in zip(self.size, self.strides, strict=True))

    @property
    def always_touches_the_image(self) -> bool:
        """Whether no window is all padding, as the kernels require."""
        return all(max(zeros) < size for zeros, size in zip(self.zeros, self.size, strict=True))

    def tiles(self, lengths: Sequence[int | None]) -> bool:
        """Returns whether the windows lie side by side, with no padding in any."""
        fits = all(n and n % size == 0 for n, size in zip(lengths, self.size, strict=True))
        return self.size == self.strides and (
            fits if self.padding == "same" else not self.has_zeros
        )

    def positions(self, axis: int, length: Any) -> Any:
        """Returns how many windows fit along a spatial axis, whose length may be a tensor."""
        size, stride, zeros = self.spans[axis], self.strides[axis], self.zeros[axis]
        if self.transposed:
            return length * stride + (0 if self.padding == "same" else max(size - stride, 0))
        least = 1 if self.padding == "same" else size - sum(zeros)
        if isinstance(length, int) and length < least and self.padding != "same":
            raise ValueError(
                f"A window of size {size} does not fit in {length} pixels with padding {zeros}"
            )
        return None if length is None else (length + (stride - least)) // stride

    def output_shape(self, shape: Sequence[Any], channels: int | None) -> Shape:
        """Returns the output's shape for a channels-last input."""
        return (shape[0], *(self.positions(i, n) for i, n in enumerate(shape[1:-1])), channels)

    def output_width(self, kernel: Sequence[Any], depthwise: bool) -> int:
        """Returns the channels that a convolution gives, from the shape of its kernel."""
        return int(kernel[-2] if self.transposed else kernel[-1] * (kernel[-2] if depthwise else 1))

    def pads(self, axis: int, length: int) -> tuple[int, int]:
        """Returns the zeros before and after a spatial axis that some window reads."""
        covered = (self.positions(axis, length) - 1) * self.strides[axis] + self.spans[axis]
        total = max(covered - length, 0)
        before = total // 2 if self.padding == "same" else self.zeros[axis][0]
        return before, max(total - before, 0)

    def over_pairs(self, lengths: Sequence[Any]) -> tuple["Window", tuple[int, int]] | None:
        """Returns the equal window over pairs of pixels along the last axis, if there is one.

        With it come the zeros that this axis needs before it is paired.
        """
        if not all(lengths) or (self.strides[-1], self.dilation[-1]) != (2, 1):
            return None
        *pads, (before, _) = (self.pads(axis, length) for axis, length in enumerate(lengths))
        size = -(-self.size[-1] // 2)
        after = 2 * (self.positions(-1, lengths[-1]) + size - 1) - before - lengths[-1]
        window = Window(
            (*self.size[:-1], size), (*self.strides[:-1], 1), (*pads, (0, 0)), self.dilation
        )
        return (window, (before, after)) if after >= 0 else None

    def __str__(self) -> str:
        size, strides = ("x".join(map(str, each)) for each in (self.size, self.strides))
        return f"{size} by {strides}" + " transposed" * self.transposed


BASIC_KINDS = ("rectifier", "silu", "hard_silu")  # in the order of cc/kernels/norm/norm.h


class Function(NamedTuple):
    """An activation that the kernels know. Its `kind` is basic, or a key of their table.

    A rectifier has `slope` below 0, and a `ceiling`. An ELU has its alpha as `slope`, and a clip
    its lower bound. An open clip passes no gradient at its bounds. An RReLU in training draws from
    between the two.

    Backends differ on the gradient at a kink. A leaky rectifier that `passes_zero` has the right
    side's there, and so has a SELU whose `slope` is 1. A clipped ReLU has `slope` at its ceiling.
    """

    kind: str = "rectifier"
    slope: float = 0.0
    ceiling: float = math.inf
    passes_zero: bool = False

    @property
    def is_rectifier(self) -> bool:
        return self.kind == "rectifier"

    @property
    def rises(self) -> bool:
        """Whether it is a rectifier that never falls, so that its output tells its slope."""
        return self.is_rectifier and self.slope >= 0

    @property
    def is_basic(self) -> bool:
        """Whether the convolution kernels know it too."""
        return self.kind in BASIC_KINDS


RELU = Function()
LINEAR = Function(slope=1.0)
SILU = Function("silu")
PRELU = Function("prelu")
# Those of a gate or an MLP, in the order of cc/kernels/mlp/gates.h.
GATES = (SILU, Function("gelu"), Function("tanh_gelu"), RELU)
# Each of those and its slope are zero here, so a dropout after one can put this before it.
DROPPED = -8192.0


class EmptyRow(enum.IntEnum):
    """What a query gives that sees no key, in the order of cc/kernels/attention/tile_mask.h."""

    NAN = 0
    ZEROS = 1
    MEAN = 2


class Scoring(NamedTuple):
    """How attention turns the products of queries and keys into weights.

    `left` and `right` are how many keys a query sees to each side, its own place included. Zero is
    no limit, so causal attention has a `right` of 1. `rate` is the dropout's.
    """

    scale: float
    soft_cap: float = 0.0
    left: int = 0
    right: int = 0
    empty_row: EmptyRow = EmptyRow.NAN
    rate: float = 0.0
