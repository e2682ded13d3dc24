"""Finds the regions of a convolutional network, of which only the last output is read outside."""

import collections
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Bias, Conv, Node, Pool
from keras_fused.ir.plan import Left
from keras_fused.planner.cost import convolution as cost
from keras_fused.planner.cost import stock
from keras_fused.planner.patterns import XLA_IS_AS_FAST, Match, Reader
from keras_fused.planner.patterns.blocks import Block, Branch, find_blocks, pad_before
from keras_fused.planner.patterns.memory_bound import Group, MemoryBound, find_memory_bound
from keras_fused.planner.target import Target


class Network(NamedTuple):
    """Blocks and the memory-bound layers between them, in the order of their anchors."""

    groups: Sequence[Group]


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields the largest regions that are safe, and that gain."""
    groups = _groups(graph, target)
    gains = stock.Gains(graph, target, groups)
    pending = _regions(graph, groups)
    while pending:
        region = pending.pop()
        kept = region if target.insist else gains.trimmed(region)
        if kept != region:
            pending += _regions(graph, kept)
            stays = {node for group in kept for node in group.nodes}
            for group in region:
                rest = graph.ordered(*(node for node in group.nodes if node not in stays))
                if rest and isinstance(group, Block) and group.main.norm:
                    yield Left(rest, XLA_IS_AS_FAST)
        elif target.insist or stock.beats_onednn(region, target):
            yield match_of(graph, region)
        else:
            yield Left(match_of(graph, region).nodes, stock.ONEDNN_IS_AS_FAST)


def _groups(graph: Graph, target: Target) -> list[Group]:
    blocks = find_blocks(graph, target)
    has_others = not (target.insist or target.infers_with_onednn)
    others = find_memory_bound(graph, target, blocks) if has_others else []
    # The small convolutions of a squeeze-and-excite step are part of that.
    inner = {node for group in others for node in group.nodes}
    groups: list[Group] = [*others, *(each for each in blocks if inner.isdisjoint(each.nodes))]
    return sorted(groups, key=lambda group: graph.positions[group.anchor])


def _regions(graph: Graph, groups: Sequence[Group]) -> list[list[Group]]:
    """From the last group on, puts each in the region that holds all its readers, if any does."""
    regions: dict[Group, list[Group]] = {}  # by their last group, and so far backward
    lasts: dict[Node | None, Group] = {}
    for group in reversed(groups):
        ends = {lasts.get(node) for x in group.outputs for node in graph.readers[x]}
        last = ends.pop() if len(ends) == 1 and not group.ends_a_region else None
        last = last if last and _can_join(graph, group, last) else group
        regions.setdefault(last, []).append(group)
        lasts |= dict.fromkeys(group.nodes, last)
    return [region[::-1] for region in regions.values()]


def _can_join(graph: Graph, group: Group, last: Group) -> bool:
    """A region broadcasts a batch of 1 at its start, and a random layer would then draw for all."""
    is_random = any(getattr(node, "seed", None) for node in group.nodes)
    draws_alike = not is_random or graph.has_one_batch(group.outputs[0], last.outputs[0])
    in_time = graph.positions[last.anchor] < graph.deadline(group.nodes)
    return draws_alike and in_time and last.axis == group.axis


def match_of(graph: Graph, groups: Sequence[Group]) -> Match:
    """Names a region by what it holds."""

    def is_first_half(conv: Conv) -> bool:
        after = graph.after(conv.output)
        halves = isinstance(after, Conv) and after.name == conv.name and not after.depthwise
        return halves and conv.depthwise

    blocks = [group for group in groups if isinstance(group, Block)]
    others = [group for group in groups if isinstance(group, MemoryBound)]
    branches = [branch for block in blocks for branch in block.branches]
    counts = collections.Counter(
        {
            "convolution": sum(bool(b.conv and not is_first_half(b.conv)) for b in branches),
            "batch norm": sum(bool(each.norm) for each in branches),
            "sum": len(branches) - len(blocks),
            "activation": sum(bool(block.activation) for block in blocks),
            "max-pool": sum(bool(block.pool) for block in blocks),
        }
    )
    counts.update(group.kind for group in others)
    sums = (group for group in others if group.kind == "sum")
    counts["activation"] += sum(isinstance(group.nodes[-1], Activation) for group in sums)
    pattern = ", ".join(f"{n} {name}s" if n > 1 else name for name, n in counts.items() if n)
    nodes = graph.ordered(*(node for group in groups for node in group.nodes))
    return Match(pattern, nodes, (Network(groups),), groups[-1].anchor)


def find_subsamples(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match]:
    """Yields each max-pool of size 1 that a region reads, and could not take in.

    As a slice, its gradient needs no search for the maximum.
    """
    for node in graph.nodes:
        if not isinstance(node, Pool) or node.average or not node.window.is_pointwise:
            continue
        if (node.axis, len(node.input.shape)) == (3, 4) and graph.after(node.output) in taken:
            yield Match("max-pool as a slice", (node,), (node,))


def reader_at(graph: Graph, target: Target, conv: Node | None, taken: Set[Node]) -> Reader | None:
    """Returns a lone convolution with its padding, and with its bias unless a norm adds that."""
    if not isinstance(conv, Conv) or not conv.window.size or conv.depthwise:
        return None
    pad, after = pad_before(graph, conv), graph.after(conv.output)
    bias = after if isinstance(after, Bias) and after not in taken else None
    branch = Branch((pad or conv).input, pad, conv, bias)
    if conv.axis != len(conv.input.shape) - 1 or not taken.isdisjoint(branch.nodes):
        return None
    if cost.convolves_again(target, branch):
        return None
    match = Match("convolution", tuple(branch.nodes), (branch,))
    return Reader(match, branch.source, keeps_input=not conv.frozen)
