"""Finds attention among the backend's ops: a softmax between two matrix products.

It names no layer or model, so Keras's attention layers and hand-written ones are one case.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_fused.frontend.converters import NotUnderstood, examples, refuse
from keras_fused.frontend.converters.layouts import Axes
from keras_fused.frontend.converters.raw import Convert, Match, Readers, scaling
from keras_fused.frontend.converters.scores import Scores, Term, Weights, read_scores, read_weights
from keras_fused.ir.nodes import FLOATS, Rescale, Value
from keras_fused.ir.settings import EmptyRow, Layout, Scoring
from keras_fused.native.recording import Step, Var, is_open
from keras_fused.runtime import Computation

_UNUSUAL = "the axes of its attention are not a batch, heads, two lengths and a depth"
_LOWEST_FILL = -1e30  # no bias reaches below it
_NEAR_WEIGHTS = 8  # vars, such as those of a cast and a mask, between a softmax and its dropout

# The rate and the generator of each deferred dropout that draws for every element.
Dropouts = Mapping[Step, tuple[float, Any]]


class _Operand(NamedTuple):
    """The queries, keys or values, and the steps that lead from them to their product."""

    x: Var
    layout: Layout
    steps: tuple[Step, ...] = ()
    scale: float = 1.0


def find(
    steps: Sequence[Step], readers: Readers, dropouts: Dropouts
) -> tuple[list[Match], dict[Step, str]]:
    """Returns the matches, and for the products around any other softmax why they are in none."""
    matches, reasons, taken = [], dict[Step, str](), set[Step]()
    for softmax, x in (found for step in steps for found in examples.softmaxes(step)):
        axes = Axes()
        layout = tuple(map(axes.new, x.shape))
        if len(layout) < 3 or not (scores := read_scores(axes, x, Scores(layout))):
            continue
        if not all(each.is_tracked for each in scores.steps[-1].operands):
            continue  # as in a classifier's head
        weights = read_weights(axes, softmax[0].outputs[0], layout, scores.masks, readers, dropouts)
        try:
            if not weights:
                refuse("its attention weights are returned, read elsewhere or changed")
            match = _Attention(axes, layout, scores, weights, readers).match(softmax, dropouts)
            if taken.isdisjoint(match.steps):
                matches.append(match)
                taken.update(match.steps)
        except NotUnderstood as error:
            products = [scores.steps[-1], *(weights.steps[-1:] if weights else ())]
            reasons |= dict.fromkeys(products, str(error))
    return matches, reasons


def depth_before(weights: Var) -> int | None:
    """Returns the depth of the queries, if a var looks like attention's weights so far."""
    near = [weights]
    for x in near:
        if not (x.producer and is_open(x.producer)) or len(near) > _NEAR_WEIGHTS:
            continue
        for _, given in examples.softmaxes(x.producer) if len(x.shape) > 2 else ():
            axes = Axes()
            scores = read_scores(axes, given, Scores(tuple(map(axes.new, given.shape))))
            if scores and (labels := (product := scores.steps[-1]).settings.get("labels")):
                sizes = zip(labels[0], product.operands[0].shape, strict=True)
                return math.prod(size or 0 for label, size in sizes if label not in labels[2])
        near += x.producer.operands
    return None


def without_repeats(call: Step, convert: Convert, readers: Readers) -> Match | None:
    """Gives a call of `dot_product_attention` its keys and values as they were before a repeat."""
    query, key, value, *rest = call.inputs
    (key, to_key), (value, to_value) = (_unrepeated(x, readers) for x in (key, value))
    if not (to_key and to_value) or key.shape[2] != value.shape[2]:
        return None
    steps = [call, *to_key, *to_value]
    is_whole = len({step.place for step in steps}) == 1
    return Match(steps, [query, key, value, *rest], convert) if is_whole else None


def _unrepeated(x: Var, readers: Readers) -> tuple[Var, list[Step]]:
    axes, steps, each = Axes(), list[Step](), x
    layout: Any = tuple(map(axes.new, x.shape))
    batch, length, heads, depth = layout
    while (step := each.producer) and is_open(step) and len(readers[each]) == 1:
        if step.kind == "transpose" or not (layout := axes.before(step, layout)):
            break
        each, steps = step.operands[0], [*steps, step]
        if len(layout) == 4 and each.is_plain:
            own = [axes.flat(axis) for axis in layout]
            wanted = [
                *map(axes.flat, (batch, length)),
                axes.flat(heads)[: len(own[2])],
                axes.flat(depth),
            ]
            return (each, steps) if own == wanted else (x, [])
    return x, []


class _Attention:
    """Works out which axes are which. `layout` is that of the softmax."""

    def __init__(
        self, axes: Axes, layout: Layout, scores: Scores, weights: Weights, readers: Readers
    ) -> None:
        self.axes, self.scores, self.weights, self.readers = axes, scores, weights, readers
        self.batch, *heads, self.queries, self.keys = layout
        self.heads = axes.flat(*heads)
        self.dtype = weights.steps[-1].outputs[0].dtype
        query, key = self._first_product(scores.steps[-1])
        value, out = self._second_product(weights.steps[-1])
        self.query = self._source(query, scales=True)
        for repeats in (True, False):  # unless only one of the two is repeated
            self.key, self.value = (
                self._source(key, True, repeats),
                self._source(value, False, repeats),
            )
            if set(self._heads_of(self.key)) == set(self._heads_of(self.value)):
                break
        self.out = self._destination(out)

    def _labels(self, product: Step) -> list[list[Any]]:
        labels = product.settings.get("labels") or refuse("it sets the precision of its attention")
        return labels if all(len(set(each)) == len(each) for each in labels) else refuse(_UNUSUAL)

    def _laid_out(self, x: Var, labels: list[Any], known: dict[Any, tuple[int, ...]]) -> _Operand:
        """An axis that is not known yet is a depth."""
        pairs = list(zip(labels, x.shape, strict=True))
        known |= {label: self.axes.new(size) for label, size in pairs if label not in known}
        return _Operand(x, tuple(() if size == 1 else known[label] for label, size in pairs))

    def _first_product(self, product: Step) -> list[_Operand]:
        *sides, result = self._labels(product)
        known = dict(zip(result, self.scores.layout, strict=True))
        found = [self._laid_out(*each, known) for each in zip(product.operands, sides, strict=True)]
        self.depth = self.axes.flat(*(known[label] for label in known if label not in result))
        has_keys = set(self.axes.flat(self.keys)) <= set(self.axes.flat(*found[1].layout))
        return found if has_keys else found[::-1]

    def _second_product(self, product: Step) -> tuple[_Operand, _Operand]:
        labels, side = self._labels(product), int(product.operands[0] is self.weights.x)
        known = dict(zip(labels[1 - side], self.weights.layout, strict=True))
        value = self._laid_out(product.operands[side], labels[side], known)
        self.value_depth = self.axes.flat(
            *(known[each] for each in labels[side] if each not in labels[1 - side])
        )
        return value, self._laid_out(product.outputs[0], labels[2], known)

    def _heads_of(self, operand: _Operand) -> tuple[int, ...]:
        return tuple(
            each for each in self.axes.flat(*operand.layout) if each in self.axes.flat(self.heads)
        )

    def _has_batch_first(self, operand: _Operand) -> bool:
        return operand.layout[:1] == (self.batch,)

    def _source(self, operand: _Operand, scales: bool, repeats: bool = False) -> _Operand:
        """Walks back over what only moves, scales, widens or repeats an operand."""
        found, flat = [operand], self.axes.flat
        while (step := operand.x.producer) and is_open(step) and len(self.readers[operand.x]) == 1:
            x, scale, layout = step.operands[0], 1.0, self.axes.before(step, operand.layout)
            if scales and (scaled := scaling(step)):
                (x, scale), layout = scaled, operand.layout
            elif (
                step.kind == "cast"
                and (x.dtype, operand.x.dtype) == (self.dtype, "float32")
                and self.dtype != "float64"
            ):
                layout = operand.layout
            lost = set(flat(*operand.layout)) - set(flat(*layout or ()))
            if not (layout and x.is_plain and x.is_tracked) or not lost <= set(
                flat(self.heads) * repeats
            ):
                break
            found.append(
                operand := _Operand(x, layout, (*operand.steps, step), operand.scale * scale)
            )
        return next(filter(self._has_batch_first, reversed(found)), None) or refuse(_UNUSUAL)

    def _destination(self, out: _Operand) -> _Operand:
        """Walks on over what only moves the result."""
        found = [out]
        while len(self.readers[out.x]) == 1 and (step := self.readers[out.x][0]) and is_open(step):
            if not (step.is_replaceable and (layout := self.axes.after(step, out.layout))):
                break
            found.append(out := _Operand(step.outputs[0], layout, (step, *out.steps)))
        return next(filter(self._has_batch_first, reversed(found)), None) or refuse(_UNUSUAL)

    def _targets(self) -> list[Layout]:
        """Returns the layouts in which the node has its inputs, and then its output."""
        flat, key_heads = self.axes.flat, self._heads_of(self.key)
        heads = key_heads + tuple(each for each in flat(self.heads) if each not in key_heads)
        targets: list[Layout] = [
            (self.batch, self.queries, heads, self.depth),
            (self.batch, self.keys, key_heads, self.depth),
            (self.batch, self.keys, key_heads, self.value_depth),
            (self.batch, self.queries, heads, self.value_depth),
        ]
        for each in self._terms:
            own = set(flat(*each.layout))
            whole = (self.batch, heads, self.queries, self.keys)
            targets.insert(-1, tuple(axis if own & set(flat(axis)) else () for axis in whole))
        sources = (*self._inputs, self.out)
        fits = (
            sorted(flat(*x.layout)) == sorted(flat(*y))
            for x, y in zip(sources, targets, strict=True)
        )
        is_sized = all(map(self.axes.size, (heads, self.depth, self.value_depth)))
        return (
            targets if all(fits) and is_sized and self.queries and self.keys else refuse(_UNUSUAL)
        )

    @property
    def _terms(self) -> tuple[Term, ...]:
        return self.scores.biases + self.scores.masks

    @property
    def _inputs(self) -> tuple[_Operand | Term, ...]:
        return self.query, self.key, self.value, *self._terms

    def _scoring(self, rate: float) -> Scoring:
        scores, fills = self.scores, set(self.scores.fills)
        # Where a row has nothing much above a fill, that number itself shapes the weights.
        if len(fills) > 1 or (scores.biases and max(fills, default=-math.inf) > _LOWEST_FILL):
            refuse("its attention mixes ways to mask. Join the masks, or add them all to the bias")
        empty_row = EmptyRow.ZEROS if self.weights.is_zeroed else EmptyRow.MEAN
        empty_row = EmptyRow.NAN if fills <= {-math.inf} else empty_row
        scale = scores.scale * self.query.scale * self.key.scale
        return Scoring(scale, scores.soft_cap, empty_row=empty_row, rate=rate)

    def match(self, softmax: list[Step], dropouts: Dropouts) -> Match:
        operands = self.query, self.key, self.value
        steps = [*self.out.steps, *self.weights.steps[::-1], *softmax, *self.scores.steps]
        steps += [step for each in operands for step in each.steps]
        inner = (x for step in steps[1:] for x in step.outputs)
        if not all(reader in steps for x in inner for reader in self.readers[x]):
            refuse("its attention scores are returned or read elsewhere")
        if {each.x.dtype for each in operands} != {self.dtype}:
            refuse("its queries, keys and values differ in dtype")
        if not steps[0].is_replaceable or len({step.place for step in steps}) > 1:
            refuse("its attention is on several devices, or where gradients are paused")
        rate, generator = dropouts[self.weights.dropout] if self.weights.dropout else (0.0, None)
        convert = functools.partial(self._convert, self._targets(), self._scoring(rate), generator)
        return Match(steps, [each.x for each in self._inputs], convert, "attention")

    def _convert(
        self,
        targets: list[Layout],
        scoring: Scoring,
        generator: Any,
        c: Computation,
        inputs: list[Value],
    ) -> Value:
        inputs = [
            self.axes.rearrange(c, x, source.layout, target)
            for x, source, target in zip(inputs, self._inputs, targets, strict=False)
        ]
        factors = [(0, each.tensor) for each in self.scores.factors]
        for i, bias in enumerate(self.scores.biases, 3):
            inputs[i] = (
                inputs[i] if inputs[i].dtype in FLOATS else c.cast(inputs[i], inputs[0].wide)
            )
            factors += [(i, bias.factor)] * (bias.factor != 1)
        for i, factor in factors:
            weight = c.weight("factor", factor, inputs[i], [1])
            inputs[i] = c.pointwise(
                Rescale, inputs[i], factor=weight, is_number=isinstance(factor, float)
            )
        hides = tuple(mask.hides for mask in self.scores.masks)
        out = c.attention(
            inputs, scoring=scoring, hides=hides, seed=generator and c.seed(generator, inputs[0])
        )
        return self.axes.rearrange(c, out, targets[-1], self.out.layout)
