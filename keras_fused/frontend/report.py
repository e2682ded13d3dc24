"""What is fused, and why the rest is not, as read from the plans."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras

from keras_fused import planner
from keras_fused.frontend import kinds
from keras_fused.frontend.options import Options
from keras_fused.frontend.recording import Recording
from keras_fused.frontend.survey import Part
from keras_fused.ir import printing
from keras_fused.ir.nodes import Cast, Conv, Node, Norm, Opaque
from keras_fused.ir.plan import Plan, Region
from keras_fused.planner.gains import ONEDNN_IS_AS_FAST

_INACTIVE = "The model is not fused now. This is what `keras_fused.fuse(model)` would do."
_NO_PATTERN = (
    "It has none of the patterns that `fuse` takes: a norm, a gate, an MLP or a channel "
    "shuffle, in stock layers or `keras.ops`."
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
    """The result of `fusion_report`. It prints as a table.

    Attributes:
        fused: An entry for each fused group. The note says what it is made of.
        left: An entry for whatever stays as it is. The note gives the reason.
        remarks: What holds for the model as a whole.
        active: Whether the model is fused now.
        plan: The kernel calls of a training step, with their shapes and the bytes that they move.
        ends: For each entry of `fused`, the layers that read its output and could not join it, and
            why. It has no layers if the group ends with the model or is not a chain.
    """

    fused: list[Entry]
    left: list[Entry]
    remarks: list[str] = dataclasses.field(default_factory=list)
    active: bool = dataclasses.field(default=False, compare=False)
    plan: str = dataclasses.field(default=Text(), compare=False)
    ends: list[Entry] = dataclasses.field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        def row(status: str, entry: Entry) -> tuple[str, str, str]:
            ends = dict.fromkeys([entry.layers[0], entry.layers[-1]])
            return status, (", " if status == " ends" else " .. ").join(ends), entry.note

        rows = [("Status", "Layers", "Pattern or reason")]
        for index, entry in enumerate(self.fused):
            ends = [end for end in self.ends[index : index + 1] if end.layers]
            rows += [row("fused", entry), *(row(" ends", end) for end in ends)]
        rows += [row("left", entry) for entry in self.left]
        width = max(len(row[1]) for row in rows)
        lines = [f"{status:8}{names:{width}}  {note}" for status, names, note in rows]
        total = f"{len(self.fused)} fused, {len(self.left)} left"
        return "\n".join([*lines, total, *self.remarks, *[_INACTIVE] * (not self.active)])


def report_on(
    model: keras.Model, parts: Sequence[Part], options: Options, target: planner.Target
) -> FusionReport:
    """Plans each part of a model, and accounts for every convolution and batch norm in it."""
    report, texts = FusionReport([], []), []
    for part in parts:
        if part.recording:
            own = dataclasses.replace(target, training=part.training)
            plan = planner.plan(part.recording.graph(), own)
            texts.append(printing.describe(plan))
            report.fused.extend(_entry(part.recording, r.nodes, r.pattern) for r in plan.regions)
            report.ends.extend(_end(plan, region) for region in plan.regions)
            report.left.extend(_entry(part.recording, *left) for left in plan.left)
        elif part.refusal:
            note = f"`{type(part.layer).__name__}` runs as written, since {part.refusal.reason}"
            report.left.append(Entry((part.path or part.layer.name,), note))
    report.left.extend(_unseen(model, parts, options))
    if target.onednn and report.fused:
        report.remarks.append(ONEDNN_IS_AS_FAST)
    if not report.fused and not report.left:
        report.remarks.append("All of it is in `skip`." if options.skips(model) else _NO_PATTERN)
    texts += [printing.GUESSES] * any("?" in text for text in texts)
    return dataclasses.replace(report, plan=Text("\n".join(texts)))


def _entry(recording: Recording, nodes: Sequence[Node], note: str) -> Entry:
    """A layer is named once for each call, however many nodes that has."""
    calls = {recording.calls.get(node, node): node.name for node in nodes}
    return Entry(tuple(calls.values()), note)


def _end(plan: Plan, region: Region) -> Entry:
    readers = plan.graph.readers[region.output]
    windows = [node.window.size for node in region.nodes if isinstance(node, Conv)]
    is_chain = any(windows) or any(isinstance(node, Norm) for node in region.nodes)
    names = dict.fromkeys(n.name for n in plan.graph.readers_past_casts(region.output) if n)
    if not is_chain or not names:
        return Entry((), "")
    if len(readers) > 1:
        why = "more than one layer reads the chain's output"
    elif isinstance(reader := readers[0], Opaque):
        why = reader.reason
    elif isinstance(reader, Cast):
        why = "it computes in another dtype"
    elif reader in plan.owners:
        why = "it is part of another group"
    else:
        why = next((left.reason for left in plan.left if reader in left.nodes), "no chain takes it")
    return Entry(tuple(names), why)


def _unseen(model: keras.Model, parts: Sequence[Part], options: Options) -> Iterator[Entry]:
    """Yields each convolution and batch norm that is in no graph."""
    recordings = [part.recording for part in parts if part.recording]
    called = {id(r.layers.get(node)) for r in recordings for node in r.nodes}
    opened = {id(layer) for recording in recordings for layer in recording.opened}
    for holder, path in kinds.nested_layers(model):
        closed = f"the `{type(holder).__name__}` around it runs as written"
        if type(holder).__module__.startswith("keras_fused."):
            continue
        for layer in filter(kinds.is_notable, kinds.sublayers(holder)):
            if id(layer) in called or options.skips(holder):
                continue
            called.add(id(layer))
            note = "nothing calls it" if id(holder) in opened else closed
            yield Entry((f"{path}/{layer.name}".lstrip("/"),), note)
