"""The folded lowering: batch norm, shortcut and rectifier are a 1x1 convolution's epilogue.

The convolution's output before batch norm never exists. Its statistics are frozen, or follow from
the moments of the convolution's input.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import LINEAR, Function
from keras_fused.ir.sizes import nominal_shape
from keras_fused.planner.cost import convolution as cost
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings import batch_norm
from keras_fused.planner.lowerings.batch_norm import BatchNorm
from keras_fused.planner.lowerings.convolution import gemm_operands
from keras_fused.planner.lowerings.tables import gradient
from keras_fused.planner.patterns.blocks import Block, Branch

_FEWEST_ROWS = 4  # under which the moments are too coarse


class Fold(NamedTuple):
    """One branch. `moments` has the mean of `x` and its covariance with the output, if measured."""

    x: Value
    weight: Value
    norm: BatchNorm
    moments: dict[str, Value]
    mixes: bool


def serves(e: Emitter, block: Block, function: Function, algorithms: Sequence[str | None]) -> bool:
    """Returns whether a block that applies this activation can be folded, and is faster so."""

    def folds(branch: Branch, algorithm: str | None) -> bool:
        if algorithm != "gemm" or not branch.conv:
            return not branch.nodes
        x, columns = e[branch.source], e[branch.conv.kernel].width
        if not e.target.has_gemm(x.dtype, columns):  # its zero filters must be cut off first
            return False
        if not branch.measures:
            return True
        pixels = x.like(branch.window.output_shape(x.shape, x.width))
        fewest = math.prod(nominal_shape(pixels, batch=1)[:-1])
        is_exact = fewest // (e.target.shards if e.split and x.shape[0] else 1) >= _FEWEST_ROWS
        is_main = branch is block.main
        return is_exact and cost.folds_statistics(e.target, pixels, columns, is_main, e.split)

    is_possible = function.is_rectifier and not (block.is_raw or block.pool)
    return is_possible and all(map(folds, block.branches, algorithms))


def lower(e: Emitter, block: Block, function: Function) -> Value:
    """Returns the block's output."""
    main, *others = folds = [_fold(e, branch) for branch in block.branches if branch.nodes]
    operands = {"x": main.x, "weight": main.weight, "norm": main.norm.coefficients}
    for other in others:
        operands |= {"x2": other.x, "weight2": other.weight, "norm2": other.norm.coefficients}
    if block.shortcut and not others:
        operands["x2"] = e[block.shortcut.source]
    results = {"out": (out := main.x.with_width(main.weight.width))}
    if function != LINEAR:
        results["mask"] = _mask_for(out, e.target.batch)
    mixes = function == LINEAR and all(fold.mixes for fold in folds)
    return e.op("folded_gemm", results, folds, **operands, function=function, mixes=mixes)["out"]


def _fold(e: Emitter, branch: Branch) -> Fold:
    x, weight = gemm_operands(e, branch)
    y, moments = x.with_width(weight.width), dict[str, Value]()

    def measure(**norm: Any) -> Value:
        moments.update(mean=x.per_channel(), covariance=weight.like())
        results = {"norm": y.per_channel(6), **moments}
        return e.kernel("FoldStatistics", results, x=x, weight=weight, **norm)["norm"]

    return Fold(x, weight, batch_norm.lower(e, branch, y, x, measure), moments, branch.spreads_nan)


def _mask_for(y: Value, batch: int) -> Value:
    """One bit for each element, in tiles of 8 rows by 64 bytes."""
    *rows, width = nominal_shape(y, batch)
    tiles = -(-math.prod(rows) // 8) * -(-width // (16 if y.dtype == "float32" else 32))
    return Value((32 * tiles,), "uint8")


@gradient("folded_gemm")
def _folded_grad(t: Tape, op: Op, grad: Value) -> None:
    if mask := op.results.get("mask"):
        function = op.settings["function"]
        grad = t.op("rectifier_grad", grad.like(), grad=grad, mask=mask, function=function)
    if "weight2" not in op.operands:
        t.give(op.operands.get("x2"), grad)
    for fold in op.context[::-1]:
        _fold_grad(t, fold, grad)


def _fold_grad(t: Tape, fold: Fold, grad: Value) -> None:
    x, weight, norm, moments, mixes = fold
    wgrad, grad_beta, grad_gamma = weight.like(), grad.per_channel(), grad.per_channel()
    # Batch statistics may cancel most of the gradient, which must then not be rounded first.
    low_part = bool(moments) and grad.dtype == "float32"
    t.op("gemm_wgrad", {"out": wgrad, "grad_bias": grad_beta}, x=x, grad=grad, low_part=low_part)
    operands = {"like": x, "weight": weight, "wgrad": wgrad, "norm": norm.coefficients}
    operands["grad_beta"] = grad_beta
    found = {"grad_weight": weight.like(), "scaled": weight.like()}
    if norm.fraction:
        t.kernel("FoldGrad", {"grad_gamma": grad_gamma}, **operands)
        # The GEMMs centre x on this replica's mean, and the drift makes up for that.
        shared = batch_norm.shared_sums(t, norm, grad_gamma, grad_beta, drifts=True)
        operands |= {"shared_gamma": shared["grad_gamma"], "grad_beta": shared["grad_beta"]}
    else:
        found["grad_gamma"] = grad_gamma
    terms = {"grad": grad, "weight": found["scaled"], "mixes": mixes}
    if moments:
        found |= {"grad_mean": grad.per_channel(), "correction": weight.like((x.width, x.width))}
        terms |= {"center": found["grad_mean"], "second": x}
        terms |= {"weight2": found["correction"], "center2": moments["mean"]}
    t.kernel("FoldGrad", found, **operands, **moments)
    t.give(x, t.op("gemm_dgrad", x.like(), **terms))
    t.give(weight, found["grad_weight"])
    batch_norm.give_gradients(t, norm, grad_gamma, grad_beta)
