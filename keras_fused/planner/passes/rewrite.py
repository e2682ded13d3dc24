"""Algebra on a joint graph. Each rule takes an op, and may emit others in its place.

A concatenation becomes a place in a tensor, and a split becomes slices. One that is part of a
later one lies inside that one's tensor, so all of a dense block's are one tensor.
"""

import dataclasses
from collections.abc import Callable, Sequence

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import JointGraph, Op
from keras_fused.ir.sizes import channels_of
from keras_fused.planner.emitter import Emitter
from keras_fused.planner.lowerings.normalize import view_of
from keras_fused.planner.target import Target

# The later a term is added, the more of the sum can be its kernel's epilogue. Any other has rank 1.
_RANKS = {"unpool": 0, "spread": 0, "add_mean": 3, "gemm_dgrad": 4, "conv_dgrad": 4}
_RANKS |= dict.fromkeys(("norm_grad", "activation_grad", "scale", "dropout"), 2)


def rewrite(graph: JointGraph, target: Target) -> JointGraph:
    """Returns a graph that computes the same, and that the kernels can take more of."""
    rewriter = _Rewriter(graph, target)
    forward = rewriter.run(graph.forward)
    read = (x for op in graph.backward for name, x in op.operands.items() if name != "like")
    rewriter.kept = {rewriter[x] for x in read}
    backward = rewriter.run(graph.backward)
    results, gradients = (
        {x: rewriter[y] for x, y in places.items()} for places in (graph.results, graph.gradients)
    )
    return graph.replace(forward=forward, backward=backward, results=results, gradients=gradients)


def _places(ops: Sequence[Op]) -> dict[Value, tuple[Value, range]]:
    """Returns the outermost concatenation that each lies in, and its channels there."""
    concats = {op.output: op.operands.values() for op in ops if op.name == "concat"}
    places: dict[Value, tuple[Value, range]] = {}
    for x in reversed(concats):
        outer, own = places.setdefault(x, (x, range(x.width)))
        for part, channels in zip(concats[x], channels_of(concats[x], own.start), strict=True):
            if part in concats:
                places.setdefault(part, (outer, channels))
    return places


class _Rewriter(Emitter):
    """A rule returns whether it has taken the op's place. `values` has what it has renamed."""

    def __init__(self, graph: JointGraph, target: Target) -> None:
        super().__init__(target)
        self.places = _places([*graph.forward, *graph.backward])
        self.placed: dict[Value, tuple[Value, range]] = {}  # the same, by the slices
        self.tensors: dict[Value, Value] = {}  # of the outermost concatenations, as written so far
        self.moments: dict[Value, Value] = {}
        self.kept: set[Value] = set()
        self.rules: dict[str, Callable[[Op], bool]] = {
            "sum": self._order_terms,
            "concat": self._write_in_place,
            "split": self._slice_in_place,
            "statistics": self._measure_once,
            "accumulate": self._accumulate_in_place,
            "norm_sums": self._use_excite_sums,
            **dict.fromkeys(("outline", "keep_mask", "synchronize"), self._take_rows_earlier),
        }

    def run(self, ops: Sequence[Op]) -> list[Op]:
        self.ops = []
        for original in ops:
            self.node, op = original.node, self._take_shape_from_kept(original)
            op = op.reading(self.values)
            if op.name not in self.rules or not self.rules[op.name](op):
                self.append(op)
        return self.ops

    def _order_terms(self, op: Op) -> bool:
        def rank(x: Value) -> int:
            return _RANKS.get(self.producers[x].name, 1) if x in self.producers else 1

        total, *terms = sorted(op.operands.values(), key=rank)
        for term in terms:
            if (mean := self.made_by(term, "add_mean")) and "grad" not in mean.operands:
                total = self.op("add_mean", total.like(), grad=total, shift=mean.operands["shift"])
            else:
                total = self.op("add_grads", total.like(), x=term, y=total)
        self.values[op.output] = total
        return True

    def _write_in_place(self, op: Op) -> bool:
        """Writes each part that is not in its place yet, and measures it as it does."""
        (outer, own), parts = self.places[op.output], op.operands.values()
        for part, channels in zip(parts, channels_of(parts, own.start), strict=True):
            if self.placed.get(part) != (outer, channels):
                results = {"out": outer.like(), "moments": part.per_channel(6)}
                place = {"into": self.tensors.get(outer), "into_channels": channels}
                self.op("insert", results, x=part, **place, width=outer.width)
                self.tensors[outer] = results["out"]
                self.moments.setdefault(part, results["moments"])
        self.values[op.output] = x = self._slice(self.tensors[outer], own)
        moments = {name: self.moments[part] for name, part in op.operands.items()}
        self.moments[x] = self.op("side_by_side", x.per_channel(6), **moments)
        self.placed[x] = outer, own
        return True

    def _slice_in_place(self, op: Op) -> bool:
        parts = op.results.values()
        for part, channels in zip(parts, channels_of(parts), strict=True):
            self.values[part] = self._slice(op.input, channels)
        return True

    def _slice(self, x: Value, channels: range) -> Value:
        """Slices before any per-channel op, so that the reader's kernel can compute that too."""
        out = x.with_width(len(channels))
        if out.shape == x.shape:
            return x
        if op := self.made_by(x, "slice"):
            return self._slice(op.input, op.settings["channels"][channels.start : channels.stop])
        if op := view_of(self, x) or self.made_by(x, "corrected"):
            tensors = {
                name: self._slice(y, channels) for name, y in op.operands.items() if name != "norm"
            }
            norm = self.columns(op.operands["norm"], channels)
            return self.op(op.name, out, op.context, **tensors, norm=norm, **op.settings)
        return self.op("slice", out, x=x, channels=channels)

    def _measure_once(self, op: Op) -> bool:
        if (moments := self.moments.setdefault(op.input, op.output)) is op.output:
            return False
        weights = {name: x for name, x in op.arguments.items() if name != "x"}
        self.op("rescaled", op.output, norm=moments, **weights)
        return True

    def _accumulate_in_place(self, op: Op) -> bool:
        """Adds to a slice of the total where that lies, and hands on the correction it awaits."""
        given, into = op.arguments, op.operands.get("into")
        if waiting := self.made_by(into, "corrected"):
            into = waiting.operands["x2"]
            given |= {"earlier": waiting.operands["norm"]} if "correction" in op.results else {}
        part = self.made_by(into, "slice")
        given |= (
            {"into": part.input, "into_channels": part.settings["channels"]}
            if part
            else {"into": into}
        )
        total = self.op(
            op.name, op.results | {"total": (part.input if part else op.output).like()}, **given
        )["total"]
        total = self._slice(total, part.settings["channels"]) if part else total
        if waiting and "earlier" not in given:  # frozen statistics have no correction to add it to
            total = self.op("corrected", total.like(), **waiting.operands | {"x2": total})
        self.values[op.output] = total
        return True

    def _use_excite_sums(self, op: Op) -> bool:
        """Behind a scale, a batch norm's sums follow from those that the factor's gradient took."""
        grad = (
            activation.input
            if (activation := self.made_by(op.input, "activation_grad"))
            else op.input
        )
        mean = self.made_by(grad, "add_mean")
        scale = self.made_by(mean.input if mean else grad, "scale")
        if not (scale and scale.context and scale.context.norm is op.operands["norm"]):
            return False
        results = {name: op.results[name] for name in ("grad_gamma", "grad_beta")}
        weighting = {"factor": scale.operands["factor"], "shift": mean and mean.operands["shift"]}
        self.op("excited_sums", results, **scale.context._asdict(), **weighting)
        return True

    def _take_rows_earlier(self, op: Op) -> bool:
        """An op that needs only a tensor's rows must not have that written for its sake."""
        x = op.operands["like"]
        while earlier := view_of(self, x) or self.made_by(x, "slice", "scale", "dropout"):
            x = earlier.input
        self.append(dataclasses.replace(op, operands=op.operands | {"like": x}))
        return True

    def _take_shape_from_kept(self, op: Op) -> Op:
        """Nor must one that needs a tensor's shape have that kept."""
        if "like" not in op.operands or op.name in self.rules or op.context is True:
            return op
        x = best = op.operands["like"]
        while earlier := self.made_by(self[x], "normalize", "scale", "LayerNorm", "GroupNorm"):
            x = earlier.results.get("total", earlier.input)
            is_cut = self.made_by(x, "slice") and op.name == "conv_input_grad"
            best = x if x in self.kept or is_cut else best
        if part := op.name == "conv_input_grad" and self.made_by(best, "slice"):
            best = self.columns(part.input, part.settings["channels"])  # which a compiler prunes
        return dataclasses.replace(op, operands=op.operands | {"like": best})
