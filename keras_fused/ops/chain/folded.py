"""The folded route: batch norm, shortcut and activation ride in a 1x1 convolution's epilogue.

The convolution's output before batch norm never exists. Its statistics are frozen, or follow from
the moments of the convolution's input.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.native.search import NOMINAL_BATCH
from keras_fused.ops.chain.convolutions import Convolver, MatrixConvolver, norm_arguments
from keras_fused.ops.chain.direct import Record, Unwound
from keras_fused.ops.chain.gradient import Backflow, Gradient
from keras_fused.ops.chain.norm import frozen_table, moments_in, norm_gradients
from keras_fused.ops.chain.replicas import Share, synchronize
from keras_fused.ops.chain.units import LINEAR, Activation, Branch, Moments, Unit, Weights

# The per-channel algebra grows with the square of the input's width, and what folding saves grows
# with the rows. Below this many rows for each input channel, the direct route is faster.
ROWS_PER_CHANNEL = 48
_NOMINAL_SIDE = 32
_FEWEST_ROWS = 4  # under which the moments are too coarse


def serves(
    unit: Unit,
    convolvers: Sequence[Convolver],
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
) -> bool:
    """Returns whether a unit can be folded, and is faster so."""
    if unit.raw or unit.pool or not unit.activation.is_rectifier:
        return False
    branches = zip(unit.branches, convolvers, inputs, weights, strict=True)
    for index, (branch, convolver, x, w) in enumerate(branches):
        if index and branch.convolution is None and w.gamma is None:
            continue
        if not isinstance(convolver, MatrixConvolver) or w.gamma is None:
            return False
        if w.takes_moments and not _worth_moments(convolver, x, must_widen=index == 0):
            return False
    return True


def _worth_moments(convolver: MatrixConvolver, x: Tensor, must_widen: bool) -> bool:
    width, columns = convolver.matrix.shape
    size = convolver.convolution.output_size(x.shape[1:3], (1, 1))
    pixels = math.prod(_NOMINAL_SIDE if side is None else side for side in size)
    fewest, likely = (1, NOMINAL_BATCH) if x.shape[0] is None else (x.shape[0], x.shape[0])
    widens = columns >= (2 if must_widen else 1) * width
    return (
        widens and fewest * pixels >= _FEWEST_ROWS and likely * pixels >= ROWS_PER_CHANNEL * width
    )


class _Fold(NamedTuple):
    convolver: MatrixConvolver
    weights: Weights
    x: Tensor
    table: Tensor
    mean: Tensor = None
    covariance: Tensor = None
    share: Share | None = None

    @property
    def moments(self) -> Moments | None:
        return moments_in(self.table, self.weights, self.share and self.share.rows)

    def backward(self, grad: Tensor) -> tuple[Backflow, Weights]:
        outer, grad_beta = self.convolver.call("WeightGrad", x=self.x, grad=grad)
        operands = {"x": self.x, "outer": outer, "weight": self.convolver.matrix}
        operands |= {"norm": self.table, "grad_beta": grad_beta}
        if self.share:
            grad_gamma = native.call("FoldGrad", **operands).grad_gamma
            gamma, beta = self.share.of_totals(grad_gamma, grad_beta)
            # The products centre x on this replica's mean, and the constant makes up for that.
            operands |= {"shared_gamma": gamma, "grad_beta": beta + gamma * self.share.drift}
        found = native.call("FoldGrad", **operands, mean=self.mean, covariance=self.covariance)
        if not self.share:
            grad_gamma = found.grad_gamma
        source = {"grad": grad, "weight": found.scaled}
        if self.weights.takes_moments:
            source |= {"center": found.grad_mean, "second": self.x}
            source |= {"weight2": found.correction, "center2": self.mean}
        backflow = Backflow(
            lambda _: self.convolver.product(**source),
            lambda _: self.convolver.as_kernel(found.grad_weight),
        )
        return backflow, norm_gradients(self.table, self.weights, grad_gamma, grad_beta)


class _FoldedRecord(NamedTuple):
    folds: list[_Fold | None]
    activation: Activation
    mask: Tensor
    like: Tensor

    def unwind(self, gradient: Gradient) -> Unwound:
        grad = gradient.gated(self.mask, self.activation)
        found = [f.backward(grad) if f else (Backflow.through(grad), Weights()) for f in self.folds]
        return Unwound([each[0] for each in found], [each[1] for each in found], self.like)


def _fold(convolver: Convolver, x: Tensor, weights: Weights, branch: Branch) -> _Fold | None:
    if not isinstance(convolver, MatrixConvolver):
        return None
    x = convolver.pixels(x)
    if not weights.takes_moments:
        return _Fold(convolver, weights, x, frozen_table(weights, branch.epsilon))
    arguments = norm_arguments(weights, branch.epsilon)
    found = convolver.call("FoldStatistics", x=x, weight=convolver.matrix, **arguments)
    table, share = found.norm, None
    if branch.synchronized:
        table, share = synchronize(table, x, weights, branch.epsilon)
    return _Fold(convolver, weights, x, table, found.mean, found.covariance, share)


def forward(
    unit: Unit,
    convolvers: Sequence[Convolver],
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
) -> tuple[Tensor, list[Moments | None], Record]:
    """Returns a unit's output, each branch's moments, and the record."""
    folds = list(map(_fold, convolvers, inputs, weights, unit.branches))
    main, shortcut = folds[0], folds[-1]
    assert main
    operands = {"x": main.x, "weight": main.convolver.matrix, "norm": main.table}
    if unit.shortcut and shortcut:
        operands |= {
            "x2": shortcut.x,
            "weight2": shortcut.convolver.matrix,
            "norm2": shortcut.table,
        }
    elif unit.shortcut:
        operands["x2"] = inputs[1]
    gates = unit.activation != LINEAR
    attributes = unit.activation.rectifier_attributes()
    out, mask = main.convolver.call("Project", **operands, **attributes, want_mask=gates)
    moments = [fold.moments if fold else None for fold in folds]
    return out, moments, _FoldedRecord(folds, unit.activation, mask if gates else None, out)
