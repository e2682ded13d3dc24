"""The accumulated route: one of a dense block's batch norms, which all read one growing tensor.

Each part of that tensor is measured once. Going backward, each batch norm adds its gradient to a
total in place, as `cc/kernels/graph/accumulate.cc` explains.
"""

import dataclasses

from keras_fused.ir.nodes import Value
from keras_fused.planner.backflows import AnyGradient, Backflow, Unwound
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.gradient import Gradient
from keras_fused.planner.joints import Joints
from keras_fused.planner.norms import Normalizer
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, columns_of, table_for, vector_for
from keras_fused.planner.units import Unit


def serves(program: Program, unit: Unit, joints: Joints) -> bool:
    """Statistics that span replicas need an exchange between the sums and the correction."""
    norm = unit.main.norm
    if not norm or unit.main.conv or unit.shortcut or unit.pool or not joints.grows(norm.input):
        return False
    spans_replicas = unit.main.measures and (norm.synchronized or program.split)
    return not (unit.alpha or unit.seed or spans_replicas)


class Accumulated:
    """The route. If `dropped` is set, the backward pass writes its output again."""

    def __init__(
        self, program: Program, unit: Unit, joints: Joints, normalizer: Normalizer, defers: bool
    ) -> None:
        self.program, self.normalizer, self.dropped = program, normalizer, False
        self.input = joints.sources[unit.main.source]
        like = self.input.like
        if normalizer.takes_moments:
            moments = joints.moments[unit.main.source]
            table = program.call("rescaled", table_for(like), table=moments, **normalizer.arguments)
            normalizer.measured(table, like)
        else:
            normalizer.prepare(like)
        self.view = dataclasses.replace(
            self.input, table=normalizer.table, function=unit.function, pending=True
        )
        self.result = self.view if defers else Source(self.view.written(program))

    @property
    def like(self) -> Value:
        """A tensor with the shape of the unit's output, that keeps no memory of its own."""
        if not self.dropped:
            return self.result.like
        width = self.result.x.shape[-1] or 0
        return columns_of(self.program, self.input.x, self.input.start, width)

    def unwind(self, gradient: AnyGradient, earlier: AnyGradient | None = None) -> Unwound:
        """`earlier` is what the later readers of the unit's input have added up."""
        program, like, measures = self.program, self.input.like, self.normalizer.takes_moments
        so_far = earlier and Gathered.of(earlier).lone()
        into, correction = (so_far.first, so_far.correction) if so_far else (None, None)
        results = {"total": (into.x if into else like).like()}
        results |= {"grad_gamma": vector_for(like), "grad_beta": vector_for(like)}
        results |= {"activated": like.like()} if self.dropped else {}
        results |= {"correction": table_for(like)} if measures else {}
        operands = self.view.operands(program) | (into.named("into") if into else {})
        operands |= {"want_activated": self.dropped, "want_correction": measures}
        operands |= {"earlier": correction.table} if correction and measures else {}
        self._fusable(gradient).call("Accumulate", results, **operands)
        if measures:
            correction = dataclasses.replace(self.input, table=results["correction"], pending=True)
        total = Source(results["total"], columns=into.columns if into else None)
        backflow = Backflow.of(Gathered.reading(program, total, correction))
        gradients = self.normalizer.gradients(results["grad_gamma"], results["grad_beta"])
        return Unwound([backflow], gradients, results.get("activated"))

    def _fusable(self, gradient: AnyGradient) -> Gradient:
        """The kernel starts from a tensor, or behind a rectifier from a 1x1 convolution."""
        if isinstance(gradient, Gradient) and self.view.function.is_rectifier:
            return gradient.written() if gradient.addend or gradient.window else gradient
        return Gradient.of(self.program, gradient.gated())
