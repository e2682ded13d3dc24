"""The rule for chains: units in a row, each of which reads the one before it."""

import functools
from collections.abc import Iterator, Sequence, Set

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Conv, Node, Pool, Value
from keras_fused.ir.plan import Left
from keras_fused.planner import gains, layout
from keras_fused.planner.gradient import Gradient, skipping, subsample
from keras_fused.planner.program import XLA_IS_AS_FAST, Match, Passes, Program
from keras_fused.planner.target import Target
from keras_fused.planner.units import Unit, find_units


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields the longest chains that are safe, and that gain."""
    units = find_units(graph, target.insist)
    is_idle = gains.idleness(graph, target, units)
    pending = _runs(graph, units)
    while pending:
        for chain in _closed_pieces(graph, pending.pop()):
            kept = chain if target.insist else gains.trimmed(chain, is_idle)
            if kept != chain:
                pending += [kept] if kept else []
                stays = {node for unit in kept for node in unit.nodes}
                for unit in chain:
                    rest = graph.ordered(*(node for node in unit.nodes if node not in stays))
                    if rest and unit.main.norm:
                        yield Left(rest, XLA_IS_AS_FAST)
            elif target.insist or gains.beats_onednn(chain, target):
                yield _match(graph, chain)
            else:
                yield Left(_match(graph, chain).nodes, gains.ONEDNN_IS_AS_FAST)


def _runs(graph: Graph, units: Sequence[Unit]) -> list[list[Unit]]:
    """Puts each unit behind the one whose output it takes, if no other has that place."""
    runs: list[list[Unit]] = []
    open_runs: dict[Value, tuple[list[Unit], float]] = {}
    for unit in units:
        run, deadline = open_runs.get(unit.main.source, ([], 0))
        if run and run[-1].main.axis == unit.main.axis and graph.positions[unit.anchor] < deadline:
            del open_runs[unit.main.source]
            deadline = min(deadline, graph.deadline(unit.nodes))
        else:
            runs.append(run := [])
            deadline = graph.deadline(unit.nodes)
        run.append(unit)
        if not unit.pool:
            open_runs[unit.output] = run, deadline
    return runs


def _closed_pieces(graph: Graph, run: list[Unit]) -> Iterator[list[Unit]]:
    """Cuts a run after each unit whose output is read outside the rest of its piece."""
    end = len(run)
    inside: set[Node | None] = set()
    for index in range(len(run) - 1, 0, -1):
        inside.update(run[index].nodes)
        if not inside.issuperset(graph.readers[run[index - 1].output]):
            yield run[index:end]
            end, inside = index, set()
    yield run[:end]


def _match(graph: Graph, chain: list[Unit]) -> Match:
    def is_first_half(conv: Conv) -> bool:
        after = graph.after(conv.output)
        halves = isinstance(after, Conv) and after.name == conv.name and not after.depthwise
        return halves and conv.depthwise

    branches = [branch for unit in chain for branch in unit.branches]
    counts = {
        "convolution": sum(bool(each.conv and not is_first_half(each.conv)) for each in branches),
        "batch norm": sum(bool(each.norm) for each in branches),
        "sum": len(branches) - len(chain),
        "activation": sum(bool(unit.activation) for unit in chain),
        "max-pool": sum(bool(unit.pool) for unit in chain),
    }
    pattern = ", ".join(f"{n} {name}s" if n > 1 else name for name, n in counts.items() if n)
    nodes = graph.ordered(*(node for unit in chain for node in unit.nodes))
    return Match(pattern, nodes, functools.partial(layout.lower, chain), chain[-1].anchor)


def find_subsamples(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match]:
    """Yields each max-pool of size 1 that a chain reads, as a ResNetV2's shortcut is.

    As a slice, its gradient needs no search for the maximum.
    """
    for node in graph.nodes:
        is_read = node.outputs and graph.after(node.output) in taken
        if isinstance(node, Pool) and node.window.is_pointwise and node.axis == 3 and is_read:
            yield Match("max-pool as a slice", (node,), functools.partial(_lower_subsample, node))


def _lower_subsample(pool: Pool, program: Program) -> Passes:
    def backward(grad: Value) -> dict[Value, Value]:
        gradient = Gradient(program, grad, {"grad": grad}, skipping(pool.window.strides))
        return {pool.input: gradient.whole(pool.input).gated()}

    return Passes({pool.output: subsample(program, pool.input, pool.window.strides)}, backward)
