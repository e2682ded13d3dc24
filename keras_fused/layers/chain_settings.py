"""The arguments of a layer's convolutions and its pool, which take their rank from the input."""

import dataclasses
import math
from typing import Any

from keras_fused import arguments
from keras_fused.ir.settings import Shape, Window
from keras_fused.layers import axes
from keras_fused.layers.convolution_settings import PER_AXIS, ConvolutionSettings

_POOL_NAMES = ("max_pool's size", "max_pool's stride", "max_pool's padding")


@dataclasses.dataclass(frozen=True)
class ChainSettings:
    """Checked arguments, in an object that Keras does not track.

    Attributes:
        pool: Its size, strides and padding, or nothing.
        doubts: Why the arguments would be ambiguous for a 3D input.
    """

    convolutions: tuple[ConvolutionSettings, ...]
    pool: tuple[Any, ...] = ()
    doubts: tuple[str, ...] = ()

    @classmethod
    def checked(cls, *given: Any, max_pool: Any = None) -> "ChainSettings":
        """Takes the fields of `ConvolutionSettings`, as lists if `filters` is one."""
        rows, doubts = [given], []
        if isinstance(filters := given[0], list | tuple):
            if not filters:
                raise arguments.refusal("filters", filters, "an integer, or a list of some")
            named = dict(zip(ConvolutionSettings._fields, given, strict=True))
            rows = list(zip(*(column(*each, len(filters)) for each in named.items()), strict=True))
            doubts = [text for name in PER_AXIS if (text := _doubt(name, named[name]))]
        if doubts and len(rows) == 2:
            raise ValueError(doubts[0])
        convolutions = tuple(ConvolutionSettings.checked(*row) for row in rows)
        settings = cls(convolutions, _checked_pool(max_pool), tuple(doubts))
        settings.spelled_out(settings.rank or 2)
        return settings

    @property
    def rank(self) -> int | None:
        """The number of spatial axes, if an argument gives it away."""
        values = [value for each in self.convolutions for value in each.per_axis.values()]
        return next(filter(None, map(axes.rank_of, [*values, *self.pool])), None)

    def spelled_out(self, rank: int) -> "ChainSettings":
        """Returns the settings with an entry for each of so many spatial axes."""
        if self.doubts and rank == len(self.convolutions):
            raise ValueError(self.doubts[0])
        pool = (axes.spelled_out(*each, rank) for each in zip(_POOL_NAMES, self.pool, strict=False))
        return ChainSettings(tuple(c.spelled_out(rank) for c in self.convolutions), tuple(pool))

    def for_input(self, shape: Shape) -> "ChainSettings":
        """Checks the rank of an input, and spells the settings out for it."""
        if len(shape) - 2 not in axes.RANKS:
            raise ValueError(f"The input must have rank 3, 4 or 5. Received: shape {tuple(shape)}")
        return self.spelled_out(len(shape) - 2)

    def for_any_rank(self) -> "ChainSettings":
        """Undoes `spelled_out` for settings that had no rank."""
        convolutions = tuple(
            each._replace(**{name: axes.for_any_rank(v) for name, v in each.per_axis.items()})
            for each in self.convolutions
        )
        return ChainSettings(convolutions, tuple(map(axes.for_any_rank, self.pool)))

    def block(self, repeat: int) -> list[ConvolutionSettings]:
        """Returns the convolutions of one of a block's repeats. Only the first has strides."""
        ones = (1,) * len(self.convolutions[0].strides)
        return [each._replace(strides=ones) if repeat else each for each in self.convolutions]

    def projection(self) -> ConvolutionSettings:
        """Returns the 1x1 convolution that gives a shortcut the shape of the first repeat."""
        strides = tuple(map(math.prod, zip(*(c.strides for c in self.convolutions), strict=True)))
        filters = self.convolutions[-1].filters
        return ConvolutionSettings(filters, 1, strides).spelled_out(len(strides))

    def pool_window(self) -> Window | None:
        return Window.of(*self.pool) if self.pool else None


def column(name: str, value: Any, count: int) -> list[Any]:
    """Returns an argument of a chain as one entry for each of its convolutions."""
    if not isinstance(value, list | tuple):
        return [value, *[1 if name == "strides" else value] * (count - 1)]
    if len(value) != count:
        raise ValueError(
            f"`{name}` needs one entry for each of the {count} convolutions. "
            f"Received: {name}={value!r}"
        )
    return list(value)


def _doubt(name: str, value: Any) -> str | None:
    """Complains of a tuple that means one thing by axis, and another by convolution."""
    if not isinstance(value, tuple) or not all(map(arguments.is_integer, value)):
        return None
    if len(value) == 1 or len({*value, 1 if name == "strides" else value[0]}) == 1:
        return None
    return (
        f"{name}={value!r} could have an entry for each axis, or one for each convolution. "
        f"Write a list, such as {list(value)} or {[value] * len(value)}."
    )


def _checked_pool(max_pool: Any) -> tuple[Any, ...]:
    if max_pool is None:
        return ()
    if not isinstance(max_pool, list | tuple) or len(max_pool) not in (2, 3):
        raise arguments.refusal("max_pool", max_pool, "(size, stride) or (size, stride, padding)")
    padding = axes.padding("max_pool", max_pool[2]) if len(max_pool) == 3 else "same"
    return (*(axes.sizes("max_pool", value) for value in max_pool[:2]), padding)
