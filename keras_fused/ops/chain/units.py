"""The description of a chain."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import Pair, Shape

# "same", or the zeros on each side as ((top, bottom), (left, right)).
Padding = str | tuple[Pair, Pair]
NO_PADDING = ((0, 0), (0, 0))


def window_count(
    length: int | None, size: int, stride: int, padding: Padding, axis: int
) -> int | None:
    """Returns how many windows fit along the height (axis 0) or the width (axis 1)."""
    if length is None:
        return None
    if isinstance(padding, str):
        return -(-length // stride)
    if length + sum(padding[axis]) < size:
        raise ValueError(
            f"A window of size {size} does not fit in {length} pixels with padding {padding[axis]}"
        )
    return (length + sum(padding[axis]) - size) // stride + 1


class Activation(NamedTuple):
    """One that the kernels know. A rectifier has `slope` below 0, and stops at `ceiling`."""

    kind: str = "rectifier"
    slope: float = 0.0
    ceiling: float = math.inf

    @property
    def is_rectifier(self) -> bool:
        return self.kind == "rectifier"

    def rectifier_attributes(self) -> dict[str, int]:
        return {"slope": native.real(self.slope), "ceiling": native.real(self.ceiling)}

    def attributes(self) -> dict[str, int]:
        kind = ("rectifier", "silu", "hard_silu").index(self.kind)
        return {"activation": kind, **self.rectifier_attributes()}


RELU = Activation()
LINEAR = Activation(slope=1.0)


class Convolution(NamedTuple):
    """A 2D convolution's settings. The size and the groups follow from its kernel's shape."""

    strides: Pair = (1, 1)
    padding: Padding = NO_PADDING
    dilation: Pair = (1, 1)
    depthwise: bool = False
    exhaustive_search: bool = False

    def is_pointwise(self, kernel_shape: Sequence[int]) -> bool:
        """Returns whether each output pixel comes from one input pixel."""
        unpadded = self.padding in ("same", NO_PADDING)
        return unpadded and not self.depthwise and tuple(kernel_shape[:2]) == (1, 1)

    def output_size(
        self, size: Sequence[int | None], kernel_size: Sequence[int]
    ) -> list[int | None]:
        """Returns the output's height and width."""
        spans = [(kernel_size[i] - 1) * self.dilation[i] + 1 for i in (0, 1)]
        return [window_count(size[i], spans[i], self.strides[i], self.padding, i) for i in (0, 1)]

    def output_shape(self, shape: Sequence[int | None], kernel_shape: Sequence[int]) -> Shape:
        """Returns the output's shape for a channels-last input."""
        filters = kernel_shape[3] * (kernel_shape[2] if self.depthwise else 1)
        return (shape[0], *self.output_size(shape[1:3], kernel_shape), filters)


def window_attributes(size: Pair, strides: Pair, padding: Padding) -> dict[str, int]:
    """Returns a pool's or a depthwise convolution's window, as the kernels take it."""
    sides = NO_PADDING if isinstance(padding, str) else padding
    names = ("size_h", "size_w", "stride_h", "stride_w", "top", "bottom", "left", "right")
    values = (*size, *strides, *sides[0], *sides[1])
    return {**dict(zip(names, values, strict=True)), "same": padding == "same"}


def pads_within(size: Sequence[int], padding: Padding) -> bool:
    """Returns whether every window holds some of the image, as the kernels require."""
    return isinstance(padding, str) or all(max(padding[i]) < size[i] for i in (0, 1))


class Pool(NamedTuple):
    """A max-pool. Explicit padding is zeros, as from `ZeroPadding2D`."""

    size: Pair
    strides: Pair
    padding: Padding

    def output_shape(self, shape: Sequence[int | None]) -> Shape:
        """Returns the output's shape for a channels-last input."""
        size = (
            window_count(shape[1 + i], self.size[i], self.strides[i], self.padding, i)
            for i in (0, 1)
        )
        return (shape[0], *size, shape[3])


class Weights(NamedTuple):
    """A branch's tensors. It has batch norm if it has `gamma`, frozen if it also has `mean`."""

    kernel: Tensor = None
    bias: Tensor = None  # of the convolution, and only before batch norm
    gamma: Tensor = None
    beta: Tensor = None
    mean: Tensor = None
    variance: Tensor = None

    @property
    def takes_moments(self) -> bool:
        return self.gamma is not None and self.mean is None


class Moments(NamedTuple):
    """The mean and the biased variance of each channel. Synchronized ones count their `rows`."""

    mean: Tensor
    variance: Tensor
    rows: Tensor = None


class Branch(NamedTuple):
    """An optional convolution, then an optional batch norm."""

    convolution: Convolution | None = None
    epsilon: float = 0.0
    synchronized: bool = False


class Unit(NamedTuple):
    """`pool(activation(main(previous value) + shortcut(value number source)))`.

    The main branch has batch norm, unless the unit is `raw`. A raw unit is a convolution alone: it
    reports the moments of its output if it has `gamma`, and does not normalise it. Only the last
    unit of a chain may have a pool.
    """

    main: Branch
    activation: Activation = LINEAR
    shortcut: Branch | None = None
    source: int = 0
    pool: Pool | None = None
    raw: bool = False

    @property
    def branches(self) -> list[Branch]:
        return [self.main] if self.shortcut is None else [self.main, self.shortcut]

    def synchronized(self) -> "Unit":
        """Returns the unit with all its statistics taken across replicas."""
        main, *shortcut = (branch._replace(synchronized=True) for branch in self.branches)
        return self._replace(main=main, shortcut=shortcut[0] if shortcut else None)

    @property
    def fuses_pool(self) -> bool:
        """Whether the kernel's pool is right. It picks before it activates."""
        pool, activation = self.pool, self.activation
        if not pool or self.shortcut or not activation.is_rectifier or activation.slope < 0:
            return False
        return max(*pool.size, *pool.strides) <= 16 and pads_within(pool.size, pool.padding)
