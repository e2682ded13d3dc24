"""Chooses the segments that run again in the backward pass, to keep no more than a budget.

What is kept at a time is the inputs of the earlier segments, all that the nodes between them keep,
and all that the one segment keeps whose backward pass is running.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Norm, Value
from keras_fused.ir.plan import Plan, Segment
from keras_fused.ir.sizes import bytes_of
from keras_fused.planner.cost import model as cost
from keras_fused.planner.cost.memory import kept_at_turns, kept_bytes
from keras_fused.planner.passes import partition
from keras_fused.planner.target import Target

_MOST_CUTS = 128  # that are considered, so that planning stays linear
_ATTEMPTS = 5  # since a cut changes what the regions next to it keep. The last keeps the least.


class Budget(NamedTuple):
    """What to keep, and what the graph's caller can run again.

    Attributes:
        share: Of what the plan would keep without segments.
        reads: All that each node may read. The caller repeats a cast wherever it needs it.
        outputs: Those of the graph, in the same way.
        calls: Runs of nodes that must not be parted.
        once: The nodes that cannot run again.
        bound: The values that cannot be the output of a segment.
    """

    share: float
    reads: Mapping[Node, Sequence[Value]]
    outputs: Sequence[Value]
    calls: Sequence[Sequence[Node]] = ()
    once: Set[Node] = frozenset()
    bound: Set[Value] = frozenset()


def within_budget(
    whole: Plan, target: Target, budget: Budget, planned: Callable[[Graph], Plan]
) -> Plan:
    """Returns the fastest plan that keeps at most its share, or else the one that keeps least."""
    total, pieces = kept_bytes(whole, target), _Pieces(whole, target, budget)
    best, limit = whole, budget.share * total
    for left in reversed(range(_ATTEMPTS if total else 0)):
        runs, is_least = partition.fastest(pieces.costs, limit - pieces.given if left else 0)
        spans = [range(pieces.cuts[start], pieces.cuts[stop]) for start, stop in runs]
        if not spans:
            break
        plan = planned(
            whole.graph.cut_at({end for span in spans for end in (span.start, span.stop)})
        )
        plan = dataclasses.replace(plan, segments=[pieces.segment(span) for span in spans])
        if (share := kept_bytes(plan, target) / total) < best.share:
            best = dataclasses.replace(plan, share=share)
        if is_least or share <= budget.share:
            break
        limit *= 0.98 * budget.share / share
    return best


class _Pieces:
    """The graph between the places where it may be cut.

    Attributes:
        cuts: The position of each piece's first node, and then the number of nodes.
        given: The bytes of the graph's own inputs that are kept.
    """

    def __init__(self, plan: Plan, target: Target, budget: Budget) -> None:
        self.graph, self.target, self.budget = plan.graph, target, budget
        nodes, positions = plan.graph.nodes, plan.graph.positions
        self.ends = {x: i for i, node in enumerate(nodes) for x in budget.reads[node]}
        self.ends |= dict.fromkeys(budget.outputs, len(nodes))
        self.starts = {x: i for i, node in enumerate(nodes) for x in node.outputs if x in self.ends}
        makers = {x: maker for _, kept in kept_at_turns(plan) for x, maker in kept.items()}
        self.given = self._bytes(*(x for x, maker in makers.items() if not maker))
        kept = np.zeros(len(nodes))
        for x, maker in makers.items():
            if maker:
                kept[positions[maker]] += self._bytes(x)
        whole = [*budget.calls, *(piece for region in plan.regions for piece in region.pieces)]
        self.cuts = self._narrowest(self._legal_cuts(whole), np.cumsum([0, *kept]))
        self.costs = self._costs(kept)

    def _bytes(self, *values: Value) -> int:
        return bytes_of(values, self.target.batch)

    def _legal_cuts(self, runs: Sequence[Sequence[Node]]) -> list[int]:
        depth = np.zeros(len(self.graph.nodes) + 1)
        for run in runs:
            own = [self.graph.positions[node] for node in run]
            depth[min(own) + 1] += 1
            depth[max(own) + 1] -= 1
        return [int(i) for i in np.flatnonzero(np.cumsum(depth) == 0)]

    def _narrowest(self, cuts: list[int], kept_before: np.ndarray) -> list[int]:
        """Of the cuts that have about as much kept before them, keeps the one with least across."""
        if len(cuts) <= _MOST_CUTS:
            return cuts
        crossing = np.zeros(len(self.graph.nodes) + 2)
        for x, start in self.starts.items():
            size = self._bytes(x) + kept_before[-1] * (x in self.budget.bound)
            crossing[[start + 1, self.ends[x] + 1]] += size, -size
        crossing, step = np.cumsum(crossing), max(kept_before[-1], 1) / _MOST_CUTS
        alike = itertools.groupby(cuts[1:-1], lambda cut: kept_before[cut] // step)
        return [cuts[0], *(min(each, key=crossing.__getitem__) for _, each in alike), cuts[-1]]

    def _costs(self, kept: np.ndarray) -> partition.Costs:
        nodes, count, outputs = self.graph.nodes, len(self.cuts), set(self.budget.outputs)
        sizes = np.zeros((count, count))
        for x, start in self.starts.items():
            first, last = (bisect.bisect_right(self.cuts, i) - 1 for i in (start, self.ends[x]))
            sizes[first, last] += np.inf if x in self.budget.bound else self._bytes(x)
        # A tape may start or end at an output, and a batch norm's moments have no gradient.
        moments = {x for node in nodes if isinstance(node, Norm) for x in node.moments or ()}
        once = [
            node in self.budget.once
            or not outputs.isdisjoint(node.outputs)
            or not moments.isdisjoint(self.budget.reads[node])
            for node in nodes
        ]
        seconds = [cost.node_seconds(node, self.target) for node in nodes]
        per_node = np.array([kept, seconds, once], float)
        kept, times, blocked = np.add.reduceat(per_node, self.cuts[:-1], 1)
        return partition.Costs(kept, times, blocked, sizes, cost.seconds_for_a_cut(self.target))

    def segment(self, span: range) -> Segment:
        nodes = self.graph.nodes[span.start : span.stop]
        read = dict.fromkeys(x for node in nodes for x in self.budget.reads[node])
        inputs = [x for x in read if self.starts.get(x, -1) < span.start]
        made = (x for node in nodes for x in node.outputs)
        return Segment(nodes, inputs, [x for x in made if self.ends.get(x, -1) >= span.stop])
