"""The folded route: batch norm, shortcut and activation ride in a 1x1 convolution's epilogue.

The convolution's output before batch norm never exists. Its statistics are frozen, or follow from
the moments of the convolution's input.
"""

import math
from collections.abc import Sequence
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.printing import nominal_shape
from keras_fused.ir.settings import LINEAR, Function
from keras_fused.planner.backflows import AnyGradient, Backflow, Unwound
from keras_fused.planner.convolvers import Convolver, MatrixConvolver
from keras_fused.planner.norms import Normalizer
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, table_for, vector_for
from keras_fused.planner.units import Unit

# The per-channel algebra grows with the square of the input's width, and what folding saves grows
# with the rows. Below this many rows for each input channel, the direct route is faster.
ROWS_PER_CHANNEL = 48
_FEWEST_ROWS = 4  # under which the moments are too coarse


def serves(unit: Unit, function: Function, convolvers: Sequence[Convolver]) -> bool:
    """Returns whether a unit that applies this activation can be folded, and is faster so."""
    if unit.is_raw or unit.pool or not function.is_rectifier:
        return False
    for index, (branch, convolver) in enumerate(zip(unit.branches, convolvers, strict=True)):
        if index and not branch.nodes:
            continue
        if not isinstance(convolver, MatrixConvolver):
            return False
        if convolver.source.pending and (branch.measures or unit.has_two_branches):
            return False
        if branch.measures and not _worth_moments(convolver, must_widen=index == 0):
            return False
    return True


def _worth_moments(convolver: MatrixConvolver, must_widen: bool) -> bool:
    width, columns = nominal_shape(convolver.matrix)
    batch, *size, _ = nominal_shape(convolver.pixels)
    batch //= convolver.program.target.shards if convolver.program.split else 1
    fewest = math.prod(size) * (1 if convolver.x.shape[0] is None else batch)
    widens = columns >= (2 if must_widen else 1) * width
    return widens and fewest >= _FEWEST_ROWS and batch * math.prod(size) >= ROWS_PER_CHANNEL * width


class _Fold:
    """One branch. Making it adds the calls that give its table.

    If `origin` is set, the backward pass reads that view, so the convolution's input is not kept.
    """

    def __init__(self, convolver: MatrixConvolver, normalizer: Normalizer) -> None:
        self.convolver, self.normalizer = convolver, normalizer
        self.operands: dict[str, Any] = {"x": convolver.pixels, "weight": convolver.matrix}
        self.moments: dict[str, Value] = {}
        self.origin: Source | None = None
        if normalizer.takes_moments:
            self.moments = {"mean": vector_for(convolver.x), "covariance": convolver.matrix.like()}
            results = {"norm": table_for(convolver.y), **self.moments}
            operands = self.operands | normalizer.arguments
            convolver.program.multiply("FoldStatistics", results, **operands)
            normalizer.measured(results["norm"], convolver.pixels)
        else:
            normalizer.prepare(convolver.y)

    def backward(self, grad: Value) -> tuple[Backflow, dict[Value, Value]]:
        convolver, normalizer, call = self.convolver, self.normalizer, self.convolver.program.call
        inputs = self.origin.prologue() if self.origin else convolver.input()
        x, matrix = inputs["x"], convolver.matrix
        outer, grad_beta, grad_gamma = matrix.like(), vector_for(grad), vector_for(grad)
        sums = {"grad_weight": outer, "grad_bias": grad_beta}
        # Batch statistics may cancel most of the gradient, which must then not be rounded first.
        exact = {"low_part": True} if self.moments and grad.dtype == "float32" else {}
        convolver.program.multiply("WeightGrad", sums, **inputs, grad=grad, **exact)
        operands = self.operands | {"x": x, "outer": outer, "norm": normalizer.table}
        operands["grad_beta"] = grad_beta
        found = {"grad_weight": matrix.like(), "scaled": matrix.like()}
        if normalizer.fraction:
            call("FoldGrad", {"grad_gamma": grad_gamma}, **operands)
            # The products centre x on this replica's mean, and the drift makes up for that.
            shared = normalizer.shared(grad_gamma, grad_beta, drifts=True)
            operands["shared_gamma"], operands["grad_beta"] = shared
        else:
            found["grad_gamma"] = grad_gamma
        source = {"grad": grad, "weight": found["scaled"]}
        if self.moments:
            found |= {"grad_mean": vector_for(grad), "correction": matrix.like(x.shape[-1:] * 2)}
            source |= {"center": found["grad_mean"], "second": x}
            source |= {"weight2": found["correction"], "center2": self.moments["mean"]}
        call("FoldGrad", found, **operands | self.moments)
        prologue = {name: each for name, each in inputs.items() if name != "x" and self.moments}
        product = convolver.product(source, **prologue)
        backflow = Backflow(lambda _: product, lambda _: convolver.as_kernel(found["grad_weight"]))
        return backflow, normalizer.gradients(grad_gamma, grad_beta)


def _mask_for(y: Value) -> Value:
    """One bit for each element, in tiles of 8 rows by 64 bytes."""
    *rows, width = nominal_shape(y)
    tiles = -(-math.prod(rows) // 8) * -(-width // (16 if y.dtype == "float32" else 32))
    return Value((32 * tiles,), "uint8")


class Folded:
    """The route. `function` is the activation that its epilogue applies."""

    def __init__(
        self,
        program: Program,
        function: Function,
        convolvers: Sequence[Convolver],
        normalizers: Sequence[Normalizer],
    ) -> None:
        self.program, self.function = program, function
        self.folds = [
            _Fold(convolver, normalizer) if isinstance(convolver, MatrixConvolver) else None
            for convolver, normalizer in zip(convolvers, normalizers, strict=True)
        ]
        main, *other = self.folds
        assert main
        self.main, self.like = main, main.convolver.y
        mixes = function == LINEAR and all(fold.convolver.mixes for fold in self.folds if fold)
        self.operands: dict[str, Any] = {"norm": main.normalizer.table, "mixes": mixes}
        for fold, convolver in zip(other, convolvers[1:], strict=True):
            own = fold.operands | {"norm": fold.normalizer.table} if fold else {"x": convolver.x}
            self.operands |= {f"{name}2": x for name, x in own.items()}
        self.result = Source(self.like)
        self.mask = _mask_for(self.like) if function != LINEAR else None
        self._project(self.like, None if program.target.lean else self.mask)

    def _project(self, out: Value, mask: Value | None) -> None:
        self.main.convolver.project(out, self.function, mask, **self.operands)

    def unwind(self, gradient: AnyGradient) -> Unwound:
        if self.mask and self.program.target.lean:
            self._project(self.like.like(), self.mask)
        grad, unwound = gradient.gated(self.mask, self.function), Unwound([], {})
        through = Backflow.through(self.program, grad)
        for fold in self.folds:
            backflow, found = fold.backward(grad) if fold else (through, {})
            unwound.backflows.append(backflow)
            unwound.gradients.update(found)
        return unwound
