"""A plan: which nodes run as regions of kernel calls, why others do not, and what runs twice."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from keras_fused.ir.graph import Graph, batched_inputs_of, inputs_of
from keras_fused.ir.nodes import Node, Norm, Value
from keras_fused.ir.ops import JointGraph


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Nodes that the kernels compute together, and that are differentiated as a whole.

    Attributes:
        anchor: The node at whose turn the region runs.
        outputs: All that anything outside reads. The first is that of its last node.
        pieces: The runs of its nodes that a cut must not part.
        split: Whether it runs on each shard of the batch, with its statistics taken over all.
        hands_on: Whether its last output is a residual stream, with no weight of its own.
        original: An equal region of an earlier graph, whose values its `calls` name.
    """

    pattern: str
    nodes: tuple[Node, ...]
    anchor: Node
    outputs: tuple[Value, ...]
    calls: JointGraph
    pieces: Sequence[Sequence[Node]]
    split: bool = False
    hands_on: bool = False
    original: "Region | None" = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return inputs_of(self.nodes)

    @functools.cached_property
    def weights(self) -> list[Value]:
        return [weight for node in self.nodes for weight in node.weights]

    @functools.cached_property
    def batched_inputs(self) -> list[Value]:
        return batched_inputs_of(self.nodes)

    @functools.cached_property
    def results(self) -> list[Value]:
        """The outputs, and the moments of each batch norm."""
        norms = (node for node in self.nodes if isinstance(node, Norm))
        return [*self.outputs, *(x for node in norms for x in node.moments or ())]


class Left(NamedTuple):
    """Nodes that a pattern knows and does not take."""

    nodes: tuple[Node, ...]
    reason: str


class Segment(NamedTuple):
    """A run of nodes that keeps only its inputs, and runs again in the backward pass."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Every node that is in no region runs as in the stock model.

    Attributes:
        share: The most that it keeps at a time, as a share of what it would without `segments`.
    """

    graph: Graph
    regions: Sequence[Region] = ()
    left: Sequence[Left] = ()
    segments: Sequence[Segment] = ()
    share: float = 1.0

    @functools.cached_property
    def owners(self) -> dict[Node, Region]:
        return {node: region for region in self.regions for node in region.nodes}
