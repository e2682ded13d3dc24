"""The rule for chains: units and links whose outputs, but for the last, nothing else reads."""

import collections
import functools
from collections.abc import Iterator, Sequence, Set

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Conv, Node, Pool, Value
from keras_fused.ir.plan import Left
from keras_fused.planner import gains, layout
from keras_fused.planner.gradient import Gradient, skipping, subsample
from keras_fused.planner.links import Link, Step, find_links
from keras_fused.planner.program import XLA_IS_AS_FAST, Match, Passes, Program
from keras_fused.planner.target import Target
from keras_fused.planner.units import Unit, find_units


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields the largest chains that are safe, and that gain."""
    steps = _steps(graph, target)
    judge = gains.Gains(graph, target, steps)
    pending = _chains(graph, steps)
    while pending:
        chain = pending.pop()
        kept = chain if target.insist else judge.trimmed(chain)
        if kept != chain:
            pending += _chains(graph, kept)
            stays = {node for step in kept for node in step.nodes}
            for step in chain:
                rest = graph.ordered(*(node for node in step.nodes if node not in stays))
                if rest and isinstance(step, Unit) and step.main.norm:
                    yield Left(rest, XLA_IS_AS_FAST)
        elif target.insist or gains.beats_onednn(chain, target):
            yield _match(graph, chain)
        else:
            yield Left(_match(graph, chain).nodes, gains.ONEDNN_IS_AS_FAST)


def _steps(graph: Graph, target: Target) -> list[Step]:
    """Returns the units and links in the order of their anchors."""
    units = find_units(graph, target)
    links = [] if target.insist or target.infers_with_onednn else find_links(graph, target, units)
    # The small convolutions of a squeeze-and-excite step are part of that.
    linked = {node for link in links for node in link.nodes}
    steps: list[Step] = [*links, *(unit for unit in units if linked.isdisjoint(unit.nodes))]
    return sorted(steps, key=lambda step: graph.positions[step.anchor])


def _chains(graph: Graph, steps: Sequence[Step]) -> list[list[Step]]:
    """From the last step on, puts each in the chain that holds all its readers, if there is one."""
    chains: dict[Step, list[Step]] = {}  # by their last step, and so far backward
    lasts: dict[Node | None, Step] = {}
    for step in reversed(steps):
        ends = {lasts.get(node) for x in step.outputs for node in graph.readers[x]}
        last = ends.pop() if len(ends) == 1 and not step.ends_a_chain else None
        in_time = last and graph.positions[last.anchor] < graph.deadline(step.nodes)
        joins = last and in_time and last.axis == step.axis and _draws_alike(graph, step, last)
        last = last if last and joins else step
        chains.setdefault(last, []).append(step)
        lasts |= dict.fromkeys(step.nodes, last)
    return [chain[::-1] for chain in chains.values()]


def _draws_alike(graph: Graph, step: Step, last: Step) -> bool:
    """A chain broadcasts a batch of 1 at its start, and a random step would then draw for all."""
    is_random = any(getattr(node, "seed", None) for node in step.nodes)
    return not is_random or graph.has_one_batch(step.outputs[0], last.outputs[0])


def _match(graph: Graph, chain: list[Step]) -> Match:
    def is_first_half(conv: Conv) -> bool:
        after = graph.after(conv.output)
        halves = isinstance(after, Conv) and after.name == conv.name and not after.depthwise
        return halves and conv.depthwise

    units = [step for step in chain if isinstance(step, Unit)]
    links = [step for step in chain if isinstance(step, Link)]
    branches = [branch for unit in units for branch in unit.branches]
    counts = collections.Counter(
        {
            "convolution": sum(bool(b.conv and not is_first_half(b.conv)) for b in branches),
            "batch norm": sum(bool(each.norm) for each in branches),
            "sum": len(branches) - len(units),
            "activation": sum(bool(unit.activation) for unit in units),
            "max-pool": sum(bool(unit.pool) for unit in units),
        }
    )
    counts.update(link.kind for link in links)
    counts["activation"] += sum(isinstance(link.nodes[-1], Activation) for link in links)
    pattern = ", ".join(f"{n} {name}s" if n > 1 else name for name, n in counts.items() if n)
    nodes = graph.ordered(*(node for step in chain for node in step.nodes))
    return Match(pattern, nodes, functools.partial(layout.lower, chain), chain[-1].anchor)


def find_subsamples(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match]:
    """Yields each max-pool of size 1 that a chain reads, and that could not be a link.

    As a slice, its gradient needs no search for the maximum.
    """
    for node in graph.nodes:
        if not isinstance(node, Pool) or node.average or not node.window.is_pointwise:
            continue
        if (node.axis, len(node.input.shape)) == (3, 4) and graph.after(node.output) in taken:
            yield Match("max-pool as a slice", (node,), functools.partial(_lower_subsample, node))


def _lower_subsample(pool: Pool, program: Program) -> Passes:
    def backward(grad: Value) -> dict[Value, Value]:
        gradient = Gradient(program, grad, {"grad": grad}, skipping(pool.window.strides))
        return {pool.input: gradient.whole(pool.input).gated()}

    return Passes({pool.output: subsample(program, pool.input, pool.window.strides)}, backward)
