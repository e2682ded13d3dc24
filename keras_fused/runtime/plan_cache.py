"""Keeps the latest plans by the structure of their graphs, for code that runs at each step."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any

from keras_fused import native, planner
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Value
from keras_fused.ir.plan import Plan, Region, Segment
from keras_fused.runtime.lru import LruCache

plans = LruCache[tuple[Plan, list[Any]]](256)


def plan(graph: Graph, target: planner.Target, budget: planner.Budget | None = None) -> Plan:
    """Gives what `planner.plan` does, but maybe without the reasons for what it leaves."""
    if not native.is_eager_backend():  # and so a trace keeps its own plan
        return planner.plan(graph, target, budget)
    numbers: dict[Any, int] = {}
    key = target, _structure(graph, budget, numbers)
    found = plans.get(key) or plans.put(key, (planner.plan(graph, target, budget), list(numbers)))
    return _renamed(found[0], graph, dict(zip(found[1], numbers, strict=True)))


def _structure(graph: Graph, budget: planner.Budget | None, numbers: dict[Any, int]) -> Any:
    """Numbers the nodes, the values and the names, in the order in which they appear."""

    def number(x: Any) -> int:
        return numbers.setdefault(x, len(numbers))

    def of(x: Any) -> Any:
        if isinstance(x, Value):
            return numbers[x] if x in numbers else (number(x), x.shape, x.dtype, bool(x.name))
        if isinstance(x, Node):
            return number(x)
        if isinstance(x, tuple | list):
            return tuple(map(of, x))
        if isinstance(x, Mapping):
            return of(list(x.items()))
        return frozenset(numbers.get(each) for each in x) if isinstance(x, Set) else x

    nodes = []
    for node in graph.nodes:
        name, *fields = vars(node).values()
        nodes.append((type(node), number(node), number(name), of(fields)))
    return tuple(nodes), of([graph.outputs, graph.deadlines, budget])


def _renamed(plan: Plan, graph: Graph, names: Mapping[Any, Any]) -> Plan:
    def new(old: Any) -> Any:
        return tuple(names[each] for each in old)

    def region(old: Region) -> Region:
        changes = {
            "nodes": new(old.nodes),
            "anchor": names[old.anchor],
            "outputs": new(old.outputs),
        }
        return dataclasses.replace(old, **changes, pieces=list(map(new, old.pieces)), original=old)

    segments = [Segment(*map(new, segment)) for segment in plan.segments]
    return Plan(graph, list(map(region, plan.regions)), (), segments, plan.share)
