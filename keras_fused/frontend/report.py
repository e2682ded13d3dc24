"""What is fused, and why the rest is not, as read from the plans."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras

from keras_fused import planner
from keras_fused.frontend import kinds
from keras_fused.frontend.options import Options
from keras_fused.frontend.planning import DryRun
from keras_fused.frontend.survey import holds_work
from keras_fused.ir import printing
from keras_fused.ir.nodes import FLOATS, Attention, Bias, Cast, Conv, Node, Norm, Opaque, Reshape
from keras_fused.ir.plan import Plan, Region
from keras_fused.ir.sizes import NOMINAL_BATCH, NOMINAL_SIDE, bytes_of

_INACTIVE = "The model is not fused now. This is what `keras_fused.fuse(model)` would do."
_NO_PATTERN = (
    "It has none of the patterns that `fuse` takes: a norm, attention, an MLP, a gate, a large "
    "head or a channel shuffle."
)
_GUESSES = f"The bytes are for a batch of {NOMINAL_BATCH}, and {NOMINAL_SIDE} for any other ?."
_OTHER_DRAWS = (
    "Attention's dropout has the stock layer's rate and seed, but draws another mask from them."
)


class Entry(NamedTuple):
    """The names of some layers, after those of the layers around them, and a note on them."""

    layers: tuple[str, ...]
    note: str


class Text(str):
    """A text that shows as itself at a prompt and in a notebook."""

    __repr__ = str.__str__


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """The result of `fusion_report`. It prints as a table, in which equal rows are counted.

    Attributes:
        fused: An entry for each fused group. The note says what it is made of.
        left: An entry for each heavy part that stays as it is. The note gives the reason.
        remarks: What holds for the model as a whole.
        active: Whether the model is fused now.
        plan: The kernel calls of a training step, with their shapes and the bytes that they move.
        ends: For each entry of `fused`, the layers that read its output and could not join it, and
            why. It has no layers if the group ends with the model or is not convolutional.
        coverage: The share of the model's activation bytes that the fused groups make.
        kept_bytes: The most that is kept for the backward pass at a time, besides weights. That of
            the layers which are left is an estimate.
        peak_bytes: The most that a training step is predicted to hold, in activations and their
            gradients.
    """

    fused: list[Entry]
    left: list[Entry]
    remarks: list[str] = dataclasses.field(default_factory=list)
    active: bool = dataclasses.field(default=False, compare=False)
    plan: str = dataclasses.field(default=Text(), compare=False)
    ends: list[Entry] = dataclasses.field(default_factory=list, compare=False)
    coverage: float = 0.0
    kept_bytes: int = 0
    peak_bytes: int = 0

    def __repr__(self) -> str:
        def row(status: str, entry: Entry, count: int = 1) -> tuple[str, str, str]:
            ends = dict.fromkeys([entry.layers[0], entry.layers[-1]])
            names = (", " if status == " ends" else " .. ").join(ends)
            return status, names + f" and {count - 1} more" * (count > 1), entry.note

        rows = [("Status", "Layers", "Pattern or reason")]
        pairs = itertools.zip_longest(self.fused, self.ends, fillvalue=Entry((), ""))
        groups = [("fused", *pair) for pair in pairs]
        groups += [("left", entry, Entry((), "")) for entry in self.left]
        equal = collections.defaultdict(list)
        for status, entry, end in groups:
            equal[status, entry.note, end.note].append((entry, end))
        for (status, *_), ((entry, end), *others) in equal.items():
            rows += [
                row(status, entry, 1 + len(others)),
                *([row(" ends", end)] if end.layers else []),
            ]
        width = max(len(row[1]) for row in rows)
        lines = [f"{status:8}{names:{width}}  {note}" for status, names, note in rows]
        total = (
            f"{len(self.fused)} fused, {len(self.left)} left. Coverage: {self.coverage:.0%} of the "
            f"activations. Kept for the backward pass: {self.kept_bytes / 1e6:,.1f} MB."
        )
        return "\n".join([*lines, *self.remarks, *[_INACTIVE] * (not self.active), total])


def report_on(model: keras.Model, dry: DryRun, options: Options) -> FusionReport:
    """Accounts for everything heavy in a model."""
    report, regions = FusionReport([], []), [r for plan in dry.plans for r in plan.regions]
    for plan in dry.plans:
        report.fused.extend(_entry(region.nodes, region.pattern) for region in plan.regions)
        report.ends.extend(_end(plan, region) for region in plan.regions)
        report.left.extend(_entry(*left) for left in plan.left)
    _account_for_heads(report, dry.heads)
    report.left.extend(Entry((name,), note) for name, note in dry.left)
    report.left.extend(_uncalled(model, dry, options))
    if not report.fused and not report.left:
        report.remarks.append("All of it is in `skip`." if options.skips(model) else _NO_PATTERN)
    report.remarks.extend(sorted(dry.remarks))
    if any(isinstance(node, Attention) and node.seed for r in regions for node in r.nodes):
        report.remarks.append(_OTHER_DRAWS)
    texts = [printing.describe(plan) for plan in dry.plans]
    texts += [_GUESSES] * any("?" in text for text in texts)
    made = _activation_bytes([node for region in regions for node in region.nodes])
    nodes = [node for plan in dry.plans for node in plan.graph.nodes]
    made += _activation_bytes([node for node in nodes if not dry.heads.get(node.name, "left")])
    total = _activation_bytes(nodes)
    kept = [planner.kept_bytes(plan, dry.target) for plan in dry.plans]
    peaks = [planner.peak_bytes(plan, dry.target) for plan in dry.plans]
    report.remarks.extend(_recomputed(dry.plans))
    return dataclasses.replace(
        report,
        plan=Text("\n".join(texts)),
        coverage=made / (total or 1),
        kept_bytes=sum(kept),
        peak_bytes=sum(kept) + max(map(operator.sub, peaks, kept), default=0),
    )


def _recomputed(plans: Sequence[Plan]) -> Iterator[str]:
    segments = [segment for plan in plans for segment in plan.segments]
    again = {node.name for segment in segments for node in segment.nodes}
    if segments:
        names = {node.name for plan in plans for node in plan.graph.nodes}
        yield (
            f"{len(again - {''})} of {len(names - {''})} layers and ops run again in the backward "
            f"pass, in {len(segments)} segment{'s' * (len(segments) > 1)}."
        )


def _account_for_heads(report: FusionReport, heads: dict[str, str | None]) -> None:
    """To the planner, a head is a lone matrix product."""
    for entry in [entry for entry in report.left if entry.layers[0] in heads]:
        report.left.remove(entry)
        if reason := heads[entry.layers[0]]:
            report.left.append(entry._replace(note=reason))
        else:
            report.fused.append(entry._replace(note="head, cross-entropy"))
            report.ends.append(Entry((), ""))


def _activation_bytes(nodes: Sequence[Node]) -> int:
    """A bias, a cast and a reshape are parts of another's activation. An update has no name."""
    own = (node for node in nodes if node.name and not isinstance(node, Bias | Cast | Reshape))
    return bytes_of(x for node in own for x in node.outputs if x.dtype in FLOATS)


def _entry(nodes: Sequence[Node], note: str) -> Entry:
    """A layer is named once for each call, however many nodes that has."""
    return Entry(tuple(name for name, _ in itertools.groupby(node.name for node in nodes)), note)


def _end(plan: Plan, region: Region) -> Entry:
    readers = plan.graph.readers[region.output]
    windows = [node.window.size for node in region.nodes if isinstance(node, Conv)]
    is_convolutional = any(windows) or any(isinstance(node, Norm) for node in region.nodes)
    names = dict.fromkeys(n.name for n in plan.graph.readers_past_casts(region.output) if n)
    if not is_convolutional or not names:
        return Entry((), "")
    if len(readers) > 1:
        why = "more than one layer reads its output"
    elif isinstance(reader := readers[0], Opaque):
        why = reader.reason
    elif isinstance(reader, Cast):
        why = "it computes in another dtype"
    elif reader in plan.owners:
        why = "it is part of another group"
    else:
        why = next((left.reason for left in plan.left if reader in left.nodes), "no group takes it")
    return Entry(tuple(names), why)


def _uncalled(model: keras.Model, dry: DryRun, options: Options) -> Iterator[Entry]:
    explained = {path for path, _ in dry.left}
    for holder, _ in kinds.nested_layers(model):
        if id(holder) in dry.called and kinds.can_open(holder) and not options.skips(holder):
            for layer in filter(holds_work, kinds.sublayers(holder)):
                if id(layer) not in dry.called and dry.path_of(layer) not in explained:
                    yield Entry((dry.path_of(layer),), "nothing calls it")
