"""Follows the axes of a tensor through transposes, reshapes and broadcasts."""

import math
from collections.abc import Iterable, Sequence

from keras_fused.ir.nodes import Rearrange, Value
from keras_fused.ir.settings import Layout, Shape
from keras_fused.native.recording import Step, Var
from keras_fused.runtime import Computation


class Axes:
    """Numbers elementary axes. One that a reshape cuts in two stands for its parts from then on."""

    def __init__(self) -> None:
        self.sizes: list[int | None] = []
        self._parts: dict[int, tuple[int, ...]] = {}

    def new(self, size: int | None) -> tuple[int, ...]:
        """Returns a tensor's axis that is none of the earlier ones."""
        self.sizes.append(size)
        return () if size == 1 else (len(self.sizes) - 1,)

    def flat(self, *axes: Iterable[int]) -> tuple[int, ...]:
        """Returns the elementary axes of some, in order."""
        found: list[int] = []
        for each in (each for axis in axes for each in axis):
            found += self.flat(self._parts[each]) if each in self._parts else [each]
        return tuple(found)

    def size(self, axis: Iterable[int]) -> int | None:
        sizes = [self.sizes[each] for each in axis]
        return None if None in sizes else math.prod(size or 0 for size in sizes)

    def before(self, step: Step, layout: Layout) -> Layout | None:
        """Returns the layout of a step's input from that of its output, if it only moves data."""
        x = step.operands[0]
        match step.kind:
            case "transpose":
                return tuple(layout[step.settings["order"].index(i)] for i in range(len(layout)))
            case "reshape":
                return self._reshaped(layout, x.shape)
            case "broadcast":
                pairs = zip(x.shape, step.settings["axes"], strict=True)
                return tuple(() if size == 1 else layout[axis] for size, axis in pairs)
        return None

    def after(self, step: Step, layout: Layout) -> Layout | None:
        """Returns the layout of a transpose's or a reshape's output."""
        if step.kind == "transpose":
            return tuple(layout[i] for i in step.settings["order"])
        return self._reshaped(layout, step.outputs[0].shape) if step.kind == "reshape" else None

    def _reshaped(self, layout: Layout, shape: Shape) -> Layout | None:
        """It follows only a reshape that keeps the first axis, and whose other sizes are known."""
        rest = self.size(pending := list(self.flat(*layout[1:])))
        if not (layout and shape and rest) or rest != math.prod(size or 0 for size in shape[1:]):
            return None
        found = [layout[0]]
        for size in shape[1:]:
            axis: list[int] = []
            while (lacking := (size or 0) // (self.size(axis) or 1)) > 1:
                own = self.sizes[pending[0]] or 0
                if own > lacking and own % lacking == 0:
                    self._parts[pending[0]] = parts = self.new(lacking) + self.new(own // lacking)
                    pending[:1] = parts
                elif lacking % own:
                    return None
                axis.append(pending.pop(0))
            found.append(tuple(axis))
        return tuple(found)

    def rearrange(self, c: Computation, x: Value, source: Layout, target: Layout) -> Value:
        """Adds what takes a value from one layout to another of the same elementary axes."""
        source, target = (tuple(map(self.flat, layout)) for layout in (source, target))
        if source == target:
            return x
        own = dict(zip(source, c.sizes(x), strict=True))
        y = c.shaped([own.get(axis, self.size(axis)) for axis in target], x.dtype)
        keeps_order = source[:1] == target[:1] and self.flat(*source) == self.flat(*target)
        if keeps_order and None not in (*x.shape[1:], *y.shape[1:]):
            return c.reshape(x, 1, y.shape[1:])
        settings = {"source": source, "target": target, "sizes": tuple(self.sizes)}
        return c.node(Rearrange, [x], [y], **settings).output


def broadcast_into(x: Var, layout: Layout) -> Layout:
    """Returns the layout of an elementwise op's operand, from that of its result."""
    own: Sequence[tuple[int, ...]] = layout[len(layout) - len(x.shape) :]
    return tuple(() if size == 1 else axis for size, axis in zip(x.shape, own, strict=True))
