"""Concatenations and splits, as places in a tensor that the kernels write and read.

A concatenation that is part of a later one lies inside that one's tensor, so all of a dense block's
are one tensor.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from keras_fused.ir.nodes import Concat, Value
from keras_fused.planner.backflows import AnyGradient, Backflow, Unwound
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.links import Link, Step, Unwind
from keras_fused.planner.sources import Source, Sources, table_for


def _is_joint(step: Step) -> bool:
    return isinstance(step.nodes[0], Concat)


def nested(steps: Sequence[Step]) -> list[Step]:
    """Rewrites a concatenation of a list that has grown, as one of the earlier one and the rest."""
    outputs: dict[tuple[Value, ...], Value] = {}
    found = []
    for step in steps:
        if isinstance(step, Link) and _is_joint(step):
            parts = step.inputs
            if count := next((n for n in range(len(parts) - 1, 1, -1) if parts[:n] in outputs), 0):
                step = dataclasses.replace(step, inputs=(outputs[parts[:count]], *parts[count:]))
            outputs[parts] = step.outputs[0]
        found.append(step)
    return found


class Joints:
    """The concatenations of a chain.

    Attributes:
        moments: A table with those of each concatenation and each part.
    """

    def __init__(self, sources: Sources, steps: Sequence[Step]) -> None:
        self.program, self.sources, self.axis = sources.program, sources, steps[0].axis
        self._parts = {step.outputs[0]: step.inputs for step in steps if _is_joint(step)}
        # The outermost concatenation that each lies in, and its first channel there.
        self._places: dict[Value, tuple[Value, int]] = {}
        for joint in reversed(self._parts):
            outer, first = self._places.setdefault(joint, (joint, 0))
            for part, start, _ in self._spans(joint):
                if part in self._parts:
                    self._places.setdefault(part, (outer, first + start))
        self._tensors: dict[Value, Value] = {}
        self.moments: dict[Value, Value] = {}

    def _width(self, x: Value) -> int:
        return x.shape[self.axis] or 0

    def _spans(self, joint: Value) -> Iterator[tuple[Value, int, int]]:
        """Returns each part, its first channel and its width."""
        widths = list(map(self._width, parts := self._parts[joint]))
        return zip(parts, itertools.accumulate(widths, initial=0), widths, strict=False)

    def grows(self, x: Value) -> bool:
        """Returns whether this is a concatenation that lies in another, or holds one."""
        holds = any(part in self._parts for part in self._parts.get(x, ()))
        return holds or self._places.get(x, (x, 0))[0] is not x

    def join(self, link: Link) -> Unwind:
        """Writes each part that is not in its place yet."""
        (joint,) = link.outputs
        outer, first = self._places[joint]
        for part, start, _ in self._spans(joint):
            if self._places.get(part) != (outer, first + start):
                self._write(part, outer, first + start)
        columns = None if joint is outer else range(first, first + self._width(joint))
        self.sources[joint] = Source(self._tensors[outer], columns=columns)
        tables = {f"x{i}": self.moments[part] for i, part in enumerate(link.inputs)}
        table = self.program.call("side_by_side", table_for(self.sources[joint].like), **tables)
        self.moments[joint] = table
        if joint is outer:
            self.program.moments[self._tensors[outer]] = table

        def unwind(gradient: AnyGradient) -> Unwound:
            whole = Gathered.of(gradient).lone()
            return Unwound([Backflow.of(whole.cut(*span)) for _, *span in self._spans(joint)], {})

        return unwind

    def _write(self, part: Value, outer: Value, start: int) -> None:
        into = self._tensors.get(outer)
        written = self.sources[part].write_part(self.program, into, start, self._width(outer))
        self._tensors[outer] = written["out"]
        self.moments.setdefault(part, written["moments"])
        if into:
            self.program.supersede(into, written["out"])


def split(sources: Sources, link: Link) -> Unwind:
    """Each output is a slice. Their gradients are written side by side."""
    program, view = sources.program, sources.view(link.inputs[0])
    total = view.like.shape[-1] or 0
    width = total // len(link.outputs)
    for index, x in enumerate(link.outputs):
        sources[x] = view.cut(program, index * width, width)

    def unwind(*gradients: AnyGradient) -> Unwound:
        whole = None
        for index, gradient in enumerate(gradients):
            part = Gathered.of(gradient).as_slice()
            whole = part.write_part(program, whole, index * width, total)["out"]
        assert whole
        return Unwound([Backflow.through(program, whole)], {})

    return unwind
