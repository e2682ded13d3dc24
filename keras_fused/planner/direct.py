"""The direct route: each convolution's output is written, measured, and then normalised."""

from collections.abc import Sequence
from typing import Any, Literal

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import LINEAR, Function
from keras_fused.planner.backflows import AnyGradient, Backflow, Unwound
from keras_fused.planner.convolvers import Convolver
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.gradient import Gradient
from keras_fused.planner.norms import Normalizer
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, vector_for
from keras_fused.planner.units import Unit
from keras_fused.planner.windowed import WindowConvolver

# Who applies a unit's batch norm and activation: a kernel of its own, the convolution or the links
# that read it, or XLA, which merges it into whatever follows the chain. A "loader" is a reader that
# is to apply them only if the unit's own convolution cannot.
Writer = Literal["kernel", "reader", "loader", "links", "xla"]


class Direct:
    """The route of any unit.

    Attributes:
        dropped: Whether the backward pass is to write its output again.
        is_replaced: Whether that reads `view` in the output's place.
    """

    def __init__(
        self,
        program: Program,
        unit: Unit,
        convolvers: Sequence[Convolver],
        normalizers: Sequence[Normalizer],
        writer: Writer,
    ) -> None:
        self.program, self.function, self.pool = program, unit.function, unit.pool_window
        self.branches = list(zip(convolvers, normalizers, strict=True))
        self.is_raw, self.dropped, self.is_replaced = unit.is_raw, False, False
        self.floor: Value | None = None
        main = convolvers[0]
        # A known table rides in a window's epilogue, and a backward pass then convolves again.
        is_known = not (unit.main.measures or unit.is_raw or unit.pool) and unit.function.is_basic
        self.is_lean = program.target.lean and is_known and isinstance(main, WindowConvolver)
        for convolver, normalizer in self.branches:
            if normalizer.takes_moments:
                normalizer.measured(convolver.measure(**normalizer.arguments), convolver.y)
            else:
                if not (self.is_lean and convolver is main):
                    convolver.forward()
                normalizer.prepare(convolver.y)
        self.y, table = main.y, normalizers[0].table
        self.operands: dict[str, Any] = {"x": self.y, "norm": table}
        self.alpha = unit.alpha
        if table and unit.alpha:
            alpha = normalizers[0].values[unit.alpha]
            table = program.call("with_alphas", table.like(), table=table, alpha=alpha)
        seed = unit.seed and program.call(
            "seed_operand", Value((2,), "int64"), pieces=unit.seed.pieces, dtype=unit.seed.dtype
        )
        self.view = Source(self.y, table, self.function, pending=True, seed=seed)
        if unit.shortcut:
            self.operands |= {"x2": convolvers[1].y, "norm2": normalizers[1].table}
        if unit.is_raw:
            self.result = Source(self.y)
        elif self.is_lean and isinstance(main, WindowConvolver):
            operands = self.operands | self.function.attributes()
            self.result = Source(main.normalize(**{k: x for k, x in operands.items() if k != "x"}))
        elif writer in ("reader", "loader", "links"):
            self.result = self.view
        elif self.pool:
            self.result = Source(self._pooled())
        elif writer == "xla" and not unit.shortcut:
            out = program.call("normalize", self.y.like(), **self.operands, function=self.function)
            self.result = Source(out)
        elif unit.shortcut:
            operands = self.operands | self.function.attributes()
            self.result = Source(program.call("Normalize", self.y.like(), **operands))
        else:
            self.result = Source(self.view.written(program))

    @property
    def like(self) -> Value:
        """A kept tensor with the shape of the unit's output."""
        return self.y if self.dropped or self.is_replaced else self.result.x

    @property
    def can_drop(self) -> bool:
        return self.function.is_basic and not (self.is_raw or self.is_lean)

    @property
    def is_rectified_view(self) -> bool:
        """Whether its output is `view` through a ReLU, which a prologue computes at little cost."""
        is_view = len(self.branches) == 1 and not self.pool
        return is_view and self.can_drop and self.function.is_rectifier and not self.function.slope

    def _pooled(self) -> Value:
        assert self.pool
        out = self.y.like(self.pool.output_shape(self.y.shape, self.y.shape[-1]))
        self.winners, self.taps = out.like(), out.like(dtype="uint8")
        self._pick(out, for_backward=not self.program.target.lean)
        if not (self.function.slope and self.pool.has_zeros):
            return out
        # The kernel skips the padding, whose zeros can win where the activation goes below zero.
        self.floor = out.like((*out.shape[1:3], 1))
        results = {"out": out.like(), "floor": self.floor}
        return self.program.call("floor", results, x=out, like=self.y, window=self.pool)["out"]

    def _pick(self, out: Value, for_backward: bool = True) -> None:
        assert self.pool
        settings = self.pool.attributes() | self.function.rectifier_attributes()
        settings |= {"want_winners": for_backward, "want_taps": for_backward}
        picks = {"winners": self.winners, "taps": self.taps} if for_backward else {}
        self.program.call("NormalizePool", {"out": out} | picks, **self.operands, **settings)

    def unwind(self, gradient: AnyGradient) -> Unwound:
        """Takes the output's gradient back through the pool, the activation and the batch norms."""
        program, output = self.program, self.result.x
        if self.is_raw:
            return Unwound([self.branches[0][0].backward(gradient.gated())], {})
        if self.is_lean:
            self.branches[0][0].forward()
        if self.pool and program.target.lean:
            self._pick(self.winners.like())
        if isinstance(gradient, Gathered) or not self.function.is_basic:
            if len(self.branches) == 1 and not self.pool:
                return self._gathered(Gathered.of(gradient).before_a_view())
            gradient = Gradient.of(program, gradient.gated())
        if gradient.sums:
            grad_gamma, grad_beta = gradient.sums
            return self._through_norms(gradient.gated(), LINEAR, [grad_gamma], grad_beta)
        if self.floor:
            grad = gradient.gated()
            grad = program.call("above", output.like(), grad=grad, x=output, floor=self.floor)
            gradient = Gradient.of(program, grad)
        # A product's epilogue has no registers for both of these.
        joins = len(self.branches) > 1 or gradient.addend is not None
        is_smooth = self.dropped or not self.function.is_rectifier
        if gradient.halved or (gradient.is_product and not gradient.window and joins and is_smooth):
            gradient = gradient.written()
        # A plain gradient is cheaper to gate again than to write.
        plain = len(self.branches) == 1 and not self.pool and not gradient.addend
        gates_twice = plain and not gradient.is_product and not self._merges(self.branches[0][0])
        sums = {name: vector_for(self.y) for name in ("grad_beta", "grad_gamma")}
        sums |= {"grad_gamma2": vector_for(self.y)} if self.operands.get("norm2") else {}
        sums |= {} if gates_twice else {"gated": output.like()}
        sums |= {"activated": output.like()} if self.dropped else {}
        operands = self.operands | ({"x": self.winners} if self.pool else {})
        wants = {"want_gated": not gates_twice, "want_activated": self.dropped}
        gradient.call("NormalizeSums", sums, **operands, **self.function.attributes(), **wants)
        grad = gradient.source["grad"] if gates_twice else sums["gated"]
        function = self.function if gates_twice else LINEAR
        grad_gammas = [sums["grad_gamma"], sums.get("grad_gamma2", sums["grad_gamma"])]
        unwound = self._through_norms(grad, function, grad_gammas, sums["grad_beta"])
        return unwound._replace(rebuilt=sums.get("activated"))

    def _gathered(self, gradient: Gathered) -> Unwound:
        """The same for a gradient that is never written."""
        (convolver, normalizer), found = self.branches[0], gradient.summed(self.view)
        sums = found["grad_gamma"], found["grad_beta"]
        gradients = normalizer.gradients(*sums)
        if self.alpha:
            shape = normalizer.values[self.alpha].shape
            gradients[self.alpha] = self.program.reshape(found["grad_alpha"], shape)
        shared = normalizer.shared(*sums) if normalizer.branch.measures else None
        gradient = gradient.through(self.view, shared)
        return Unwound([self._onward(convolver, gradient)], gradients)

    def _onward(self, convolver: Convolver, gradient: Gathered) -> Backflow:
        """Without a convolution, the step before the unit can do more in the same pass."""
        if type(convolver) is Convolver:
            return Backflow.of(gradient)
        if convolver.goes_through_gate and (operands := gradient.behind_a_gate()):
            return convolver.backward(**operands)
        return convolver.backward(gradient.gated())

    def _merges(self, convolver: Convolver) -> bool:
        """Whether the convolution's backward kernel also goes through the batch norm."""
        return convolver.goes_through_norm and not self.pool

    def _through_norms(
        self, grad: Value, function: Function, grad_gammas: Sequence[Value], grad_beta: Value
    ) -> Unwound:
        unwound = Unwound([], {})
        for (convolver, normalizer), grad_gamma in zip(self.branches, grad_gammas, strict=False):
            norm: dict[str, Any] = {"norm": normalizer.table}
            if normalizer.branch.measures:
                norm["grad_gamma"], norm["grad_beta"] = normalizer.shared(grad_gamma, grad_beta)
            unwound.backflows.append(self._backflow(convolver, norm, grad, function))
            unwound.gradients.update(normalizer.gradients(grad_gamma, grad_beta))
        return unwound

    def _backflow(
        self, convolver: Convolver, norm: dict[str, Any], grad: Value, function: Function
    ) -> Backflow:
        y, call = convolver.y, self.program.call
        if not norm["norm"]:
            return convolver.backward(grad)
        if self._merges(convolver):
            return convolver.backward(grad, y=y if "grad_gamma" in norm else None, **norm)
        if self.pool:
            norm |= {"taps": self.taps, **self.pool.attributes()}
            return convolver.backward(call("NormalizePoolGrad", y.like(), gated=grad, x=y, **norm))
        view = Source(y, norm["norm"], function, pending=True)
        sums = (norm["grad_gamma"], norm["grad_beta"]) if "grad_gamma" in norm else None
        return self._onward(
            convolver, Gathered.reading(self.program, Source(grad)).through(view, sums)
        )
