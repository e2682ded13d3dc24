"""Reads what is done to attention's scores between its two matrix products.

    scores = scale * (query @ key.T)    maybe under cap * tanh(... / cap)
    scores = where(mask, scores + bias, very negative)
    weights = dropout(where(mask, softmax(scores), 0))

Any step but the softmax may be missing, and transposes, reshapes and casts may lie anywhere.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keras_fused.frontend.converters.layouts import Axes, broadcast_into
from keras_fused.frontend.converters.raw import Readers, scaling
from keras_fused.ir.nodes import FLOATS
from keras_fused.ir.settings import Layout
from keras_fused.native.recording import Step, Var, is_open, made_by

_VERY_NEGATIVE = -9e3  # a mask's fill is at most this
_MOST_STEPS = 16


class Term(NamedTuple):
    """A mask, which may be true where it `hides` a key, or a bias that is added times `factor`."""

    x: Var
    layout: Layout
    hides: bool = False
    factor: float = 1.0


@dataclasses.dataclass(frozen=True)
class Scores:
    """The steps from a matrix product up to the softmax, the last one first.

    Attributes:
        layout: That of the product.
        scale: A factor on the product. `factors` are more, whose numbers are unknown while tracing.
        fills: What each mask puts in the place of a hidden score.
    """

    layout: Layout
    steps: tuple[Step, ...] = ()
    scale: float = 1.0
    factors: tuple[Var, ...] = ()
    soft_cap: float = 0.0
    biases: tuple[Term, ...] = ()
    masks: tuple[Term, ...] = ()
    fills: tuple[float, ...] = ()


def read_scores(axes: Axes, x: Var, found: Scores) -> Scores | None:
    """Walks back from a var to the product, given what lies after it."""
    step = x.producer
    if not (step and is_open(step) and x.dtype in FLOATS) or len(found.steps) > _MOST_STEPS:
        return None
    found = dataclasses.replace(found, steps=(*found.steps, step))
    if step.kind == "matmul":
        return found
    ways = (read_scores(axes, *way) for way in _ways_back(axes, step, found))
    return next(filter(None, ways), None)


def _ways_back(axes: Axes, step: Step, s: Scores) -> list[tuple[Var, Scores]]:
    """Returns each operand that may be the scores, and what is then known."""
    replace, operands, shape = dataclasses.replace, step.operands, step.outputs[0].shape
    is_outermost = s.scale == 1 and not (s.factors or s.soft_cap)
    if step.kind in ("transpose", "reshape"):
        layout = axes.before(step, s.layout)
        return [(operands[0], replace(s, layout=layout))] if layout else []
    if step.kind == "cast":
        return [(operands[0], s)]
    if step.kind == "tanh" and s.scale and not (s.factors or s.soft_cap):
        return [(operands[0], replace(s, soft_cap=s.scale))]
    if scaled := scaling(step):
        return [(scaled[0], replace(s, scale=s.scale * scaled[1]))]
    ways = []
    for x, other in step.orders if len(operands) == 2 else ():
        if step.kind == "mul" and set(other.shape) <= {1} and not other.is_tracked:
            ways.append((x, replace(s, factors=(*s.factors, other))))
        if step.kind in ("add", "sub") and is_outermost and other.is_plain:
            bias = term(axes, other, s.layout)._replace(factor=-1.0 if step.kind == "sub" else 1.0)
            ways.append((x, replace(s, biases=(*s.biases, bias))))
    for x, fill, hides in _selections(step) if is_outermost else ():
        if fill <= _VERY_NEGATIVE:
            mask = term(axes, operands[0], s.layout, hides)
            ways.append((x, replace(s, masks=(*s.masks, mask), fills=(*s.fills, fill))))
    if is_outermost and (shift := _shift_where_true(step)):
        bias = term(axes, operands[0], s.layout)._replace(factor=shift[1])
        ways.append((operands[2], replace(s, steps=(*s.steps, shift[0]), biases=(*s.biases, bias))))
    return [(x, known) for x, known in ways if x.shape == shape]


def _shift_where_true(step: Step) -> tuple[Step, float] | None:
    """For `where(mask, x + number, x)`, returns the sum's step and the number."""
    if step.kind != "select" or not (
        shift := made_by(step.operands[1], "add") or made_by(step.operands[1], "sub")
    ):
        return None
    x, *others = shift.operands
    amount = others[0].number if len(others) == 1 and x is step.operands[2] else None
    return (
        (shift, amount if shift.kind == "add" else -amount)
        if amount and math.isfinite(amount)
        else None
    )


def _selections(step: Step) -> list[tuple[Var, float, bool]]:
    """Returns the tensor and the number in a select, and whether true picks the number."""
    if step.kind != "select" or not step.operands[0].is_plain:
        return []
    _, if_true, if_false = step.operands
    pairs = (if_true, if_false, False), (if_false, if_true, True)
    return [(x, fill.number, hides) for x, fill, hides in pairs if fill.number is not None]


def _maker(x: Var) -> Step | None:
    step = x.producer or x.origin
    return step if step and step.operands and step.scope.is_open else None


def term(axes: Axes, x: Var, layout: Layout, hides: bool = False) -> Term:
    """Returns an operand of an elementwise op as it was before any broadcast."""
    layout = broadcast_into(x, layout)
    while (step := _maker(x)) and step.kind == "broadcast":
        x, layout = step.operands[0], axes.before(step, layout) or ()
    return Term(x, layout, hides)


def _identity(axes: Axes, mask: Term) -> tuple[int, tuple[int, ...], bool]:
    """Two masks with the same identity hide the same scores."""
    x = mask.x
    while (step := _maker(x)) and step.kind == "reshape":
        x = step.operands[0]
    return id(x if x.tensor is None else x.tensor), axes.flat(*mask.layout), mask.hides


class Weights(NamedTuple):
    """The steps after the softmax, up to the product that reads `x`, which has this layout."""

    x: Var
    layout: Layout
    steps: list[Step]
    is_zeroed: bool
    dropout: Step | None


def read_weights(
    axes: Axes,
    x: Var,
    layout: Layout,
    masks: Sequence[Term],
    readers: Readers,
    dropouts: Mapping[Step, object],
) -> Weights | None:
    """Walks on from the softmax's output. The weights may be zeroed by the one mask that it had."""
    steps: list[Step] = []
    is_zeroed, dropout = False, None
    while len(readers[x]) == 1 and (step := readers[x][0]):
        steps.append(step)
        if step in dropouts and not dropout:
            dropout = step
        elif not is_open(step):
            return None
        elif step.kind == "matmul":
            return Weights(x, layout, steps, is_zeroed, dropout)
        elif moved := axes.after(step, layout):
            layout = moved
        elif zeroing := _zeroing(axes, step, x, layout):
            if [_identity(axes, each) for each in masks] != [_identity(axes, zeroing)]:
                return None
            is_zeroed = True
        elif step.kind != "cast" or step.outputs[0].dtype not in FLOATS:
            return None
        x = step.outputs[0]
    return None


def _zeroing(axes: Axes, step: Step, x: Var, layout: Layout) -> Term | None:
    """Returns the mask outside which a step sets `x` to zero, by a select or a product."""
    if step.outputs[0].shape != x.shape:
        return None
    for selected, fill, hides in _selections(step):
        if selected is x and fill == 0:
            return term(axes, step.operands[0], layout, hides)
    for own, other in step.orders if step.kind == "mul" else ():
        factor = term(axes, other, layout)
        cast = _maker(factor.x)
        while cast and cast.kind == "reshape":
            cast = _maker(cast.operands[0])
        if own is x and cast and cast.kind == "cast" and cast.operands[0].dtype == "bool":
            return factor._replace(x=cast.operands[0])
    return None
