"""A gradient that `Gather` computes from slices, pools and gates as it reads them."""

import dataclasses
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import LINEAR, PRELU, Function
from keras_fused.planner.gradient import Gradient
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, bias_table, vector_for


@dataclasses.dataclass(frozen=True)
class Gathered:
    """The kernel adds two terms, weights them, and takes the result back through a view.

    Each method asks for one of those steps. If the turn of that step is past, it first writes what
    there is, and starts again from that.

    Attributes:
        like: Has the gradient's shape.
        first: The slice that is the first term.
        second: The operands of the second term.
        weighting: Those of a dropout, a gate or a mean.
        outline: Has the gradient's rows, if there is no first term to tell them.
        view: The batch norm and activation to go back through.
        sums: Those of gamma and beta, for `view` or for the view that comes next.
        correction: Is yet to be added to a lone first term. `Accumulate` leaves one.
    """

    program: Program
    like: Value
    first: Source | None = None
    second: dict[str, Any] = dataclasses.field(default_factory=dict)
    weighting: dict[str, Any] = dataclasses.field(default_factory=dict)
    outline: Value | None = None
    view: Source | None = None
    sums: tuple[Value, Value] | None = None
    correction: Source | None = None

    @classmethod
    def reading(
        cls, program: Program, grad: Source, correction: Source | None = None
    ) -> "Gathered":
        return cls(program, grad.like, grad, correction=correction)

    @classmethod
    def of(cls, gradient: "Gradient | Gathered") -> "Gathered":
        if isinstance(gradient, Gathered):
            return gradient
        return cls.reading(gradient.program, Source(gradient.gated()))

    @property
    def _is_lone(self) -> bool:
        return not (self.second or self.weighting or self.view)

    def _anew(self) -> "Gathered":
        return Gathered.reading(self.program, Source(self.gated()))

    def simplified(self) -> "Gradient | Gathered":
        """Returns a plain tensor as a `Gradient`, which more kernels can take."""
        is_plain = self._is_lone and not self.correction and self.first and self.first.is_tensor
        return Gradient.of(self.program, self.gated()) if is_plain else self

    def lone(self) -> "Gathered":
        """Returns it as one term, with any correction."""
        return self if self._is_lone else self._anew()

    def as_slice(self) -> Source:
        grad = (self._anew() if self.correction else self.lone()).first
        assert grad
        return grad

    def cut(self, start: int, width: int) -> "Gathered":
        """Returns some channels of a lone term."""
        assert self.first
        correction = self.correction and self.correction.cut(self.program, start, width)
        return Gathered.reading(
            self.program, self.first.cut(self.program, start, width), correction
        )

    def plus(self, other: "Gathered") -> "Gathered":
        """Adds two gradients. The one that it would cost more to write stays unwritten."""
        for own, pooled in [(self, other), (other, self)]:
            is_only_pooled = not (pooled.first or pooled.weighting or pooled.view)
            if is_only_pooled and own.view and not own.second:
                return dataclasses.replace(own, second=pooled.second | {"adds_last": True})
        other, own = sorted((other, self), key=lambda g: (not g.first, not g._is_lone))
        own, term = dataclasses.replace(own, sums=own.sums if own.view else None), other.as_slice()
        is_late = bool(own.weighting or own.view)
        if not (own.first or is_late):
            return dataclasses.replace(own, first=term)
        if own.second or own.correction:
            own, is_late = own._anew(), False
        return dataclasses.replace(own, second=term.named("grad2") | {"adds_last": is_late or None})

    def weighted(self, **weighting: Any) -> "Gathered":
        own = self._anew() if self.weighting or self.view or self.correction else self
        return dataclasses.replace(own, weighting=weighting)

    def before_a_view(self) -> "Gathered":
        """Returns it in a form that `summed` and `through` can take."""
        is_past = self.view or self.correction or self.second.get("adds_last")
        return self._anew() if is_past else self

    def summed(self, view: Source) -> dict[str, Value]:
        """Returns the gradients of a view's gamma and beta, and of a PReLU's alpha."""
        has_alpha = view.function == PRELU
        if self.sums and not has_alpha:
            return self._sums()
        names = ["grad_gamma", "grad_beta"] + ["grad_alpha"] * has_alpha
        operands = self._terms() | view.operands(self.program)
        sums = {name: vector_for(self.like) for name in names}
        return self.program.call("GatherSums", sums, **operands, want_alpha=has_alpha)

    def through(self, view: Source, sums: tuple[Value, Value] | None) -> "Gathered":
        """Returns the gradient of a view's `x`. Frozen statistics have no sums."""
        return dataclasses.replace(self, view=view, sums=sums)

    def behind_a_gate(self) -> dict[str, Any] | None:
        """Returns the operands with which `DepthwiseGrad` computes it, if that can."""
        first, view = self.first, self.view
        if not (first and first.is_tensor and view and view.function.is_basic) or self.second:
            return None
        if self.weighting.keys() != {"factor", "shift"}:
            return None
        operands = {"grad": first.x, "y": view.x, "norm": view.table, **self._sums()}
        return operands | self.weighting | view.function.attributes("y_")

    def gated(self, mask: Value | None = None, function: Function = LINEAR) -> Value:
        """Computes the gradient, as `Gradient.gated` does."""
        return Gradient.of(self.program, self._written()).gated(mask, function)

    def rectified(self, output: Value, function: Function, totals: bool) -> dict[str, Value]:
        """Goes on through the rectifier that gave `output`, and returns the results of `Gather`."""
        reads_another = self.view and (self.view.x is not output or self.view.columns)
        own = self._anew() if self.correction or (reads_another and function != LINEAR) else self
        results = {"grad_x": self.like.like()} | (
            {"grad_bias": vector_for(self.like)} if totals else {}
        )
        return own._gather(results, None if function == LINEAR else output, function)

    def _written(self) -> Value:
        first, view = self.first, self.view
        if first and self.correction:
            return self.correction.write_sum(self.program, first)
        if first and first.is_tensor and not (self.second or self.weighting):
            if not view:
                return first.x
            if view.function.is_basic and not view.columns:
                operands = {
                    "x": view.x,
                    "norm": view.table,
                    **self._sums(),
                    **view.function.attributes(),
                }
                return self.program.call(
                    "NormalizeGrad", self.like.like(), grad=first.x, **operands
                )
        return self._gather({"grad_x": self.like.like()})["grad_x"]

    def _terms(self) -> dict[str, Any]:
        return (self.first.named("grad") if self.first else {}) | self.second | self.weighting

    def _sums(self) -> dict[str, Any]:
        return dict(zip(("grad_gamma", "grad_beta"), self.sums or (), strict=False))

    def _gather(
        self, results: dict[str, Value], output: Value | None = None, earlier: Function = LINEAR
    ) -> dict[str, Value]:
        if self.view:
            operands = self.view.operands(self.program) | self._sums()
        else:
            rows = output or (self.first.x if self.first else self.outline)
            assert rows
            operands = Source(rows, bias_table(self.program, self.like)).operands(self.program)
        operands |= self._terms() | earlier.rectifier_attributes("x_")
        return self.program.call("Gather", results, **operands, want_bias="grad_bias" in results)
