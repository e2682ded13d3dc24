"""What is fused, and why the rest is not."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras import layers

from keras_fused.rewrite import spellings
from keras_fused.rewrite.calls import LayerCall
from keras_fused.rewrite.graph import Graph, Node, sublayers
from keras_fused.rewrite.group import Conditions, Group
from keras_fused.rewrite.replay import find_groups
from keras_fused.rewrite.survey import Part

_REPORTED = (*spellings.CONVOLUTIONS, layers.BatchNormalization)
_XLA_IS_AS_FAST = "XLA runs it at least as fast; it is fused when XLA is off"
_ONEDNN_IS_AS_FAST = (
    "In inference on a CPU, only chains with a depthwise convolution are fused. "
    "The others are as fast in stock layers."
)


class Entry(NamedTuple):
    """The names of some layers, after those of the models around them, and a note on them."""

    layers: tuple[str, ...]
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """The result of `fusion_report`. It prints as a table.

    Attributes:
        fused: An entry for each fused group. The note says what it is made of.
        left: An entry for whatever stays as it is. The note gives the reason.
        remarks: What holds for the model as a whole.
    """

    fused: list[Entry]
    left: list[Entry]
    remarks: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        rows = [("Status", "Layers", "Pattern or reason")]
        for status, entries in [("fused", self.fused), ("left", self.left)]:
            for names, note in entries:
                rows.append((status, " .. ".join(dict.fromkeys([names[0], names[-1]])), note))
        width = max(len(row[1]) for row in rows)
        lines = [f"{status:8}{names:{width}}  {note}" for status, names, note in rows]
        return "\n".join([*lines, f"{len(self.fused)} fused, {len(self.left)} left", *self.remarks])


def report_on(parts: Sequence[Part], conditions: Conditions) -> FusionReport:
    """Reports on the parts of a model."""
    report = FusionReport([], [])
    in_graphs = {id(node.op) for part in parts if part.graph for node in part.graph.nodes}
    for part in parts:
        if part.graph:
            groups = find_groups(part.graph, conditions)
            report.fused.extend(_entry(part, group.nodes, group.pattern) for group in groups)
            left = _left(part.graph, groups, conditions)
            report.left.extend(_entry(part, nodes, reason) for nodes, reason in left)
            continue
        for child in sublayers(part.layer):
            if isinstance(child, _REPORTED) and id(child) not in in_graphs:
                report.left.append(Entry((part.prefix + child.name,), _hidden_by(part)))
    if conditions.against_onednn and report.fused:
        report.remarks.append(_ONEDNN_IS_AS_FAST)
    return report


def _entry(part: Part, nodes: Sequence[Node], note: str) -> Entry:
    return Entry(tuple(part.prefix + node.op.name for node in nodes), note)


def _hidden_by(part: Part) -> str:
    name = type(part.layer).__name__
    if isinstance(part.call, LayerCall):
        return f"`{name}` is traced only once it is called"
    if part.call or spellings.from_keras(type(part.layer)):
        return f"the `{name}` around it has no graph"
    return f"it is hidden in a subclassed layer: pass inside=[{name}]"


def _left(
    graph: Graph, groups: list[Group], conditions: Conditions
) -> Iterator[tuple[list[Node], str]]:
    done = {node for group in groups for node in group.nodes}
    if conditions.against_xla:
        for group in find_groups(graph, conditions._replace(against_xla=False)):
            rest = [node for node in group.nodes if node not in done]
            done.update(rest)
            if len(rest) == len(group.nodes):
                yield rest, _XLA_IS_AS_FAST
            else:
                yield from (([n], _XLA_IS_AS_FAST) for n in rest if isinstance(n.op, _REPORTED))
    for node in graph.nodes:
        if node not in done and isinstance(node.op, _REPORTED):
            yield [node], spellings.obstacle(node) or _parted_by(graph, node)


def _parted_by(graph: Graph, conv: Node) -> str:
    """Says why a convolution that could be fused has no batch norm to be fused with."""
    readers = graph.readers[conv.output]
    norms = [node for node in readers if node and isinstance(node.op, layers.BatchNormalization)]
    if not norms:
        return "no batch norm follows it"
    if len(readers) > 1:
        return "something else reads its output"
    if spellings.obstacle(norms[0]):
        return "its batch norm is left"
    return "its batch norm has another axis or dtype"
