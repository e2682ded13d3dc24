"""When an eager run of a plan can let go of each value."""

import collections
import weakref

from keras_fused.ir.nodes import Node, Norm, Value
from keras_fused.ir.plan import Plan
from keras_fused.runtime.computation import Computation

_found = weakref.WeakKeyDictionary[Plan, dict[Node, list[Value]]]()


def last_reads(c: Computation, plan: Plan) -> dict[Node, list[Value]]:
    """Returns, for some nodes, the values that nothing reads after their turn."""
    if plan in _found:
        return _found[plan]
    graph, turns = plan.graph, dict[Value, int]()
    ends = {r: max(map(graph.positions.__getitem__, (*r.nodes, r.anchor))) for r in plan.regions}

    def note(x: Value, turn: int) -> None:
        turns[x] = max(turn, turns.get(x, 0))
        if x in c.casts:  # which runs only when it is read
            note(c.casts[x].input, turn)

    for position, node in enumerate(graph.nodes):
        turn = ends[plan.owners[node]] if node in plan.owners else position
        call = c.calls.get(node)
        for x in (*node.inputs, *node.outputs, *node.weights, *(call.inputs if call else ())):
            note(x, turn)
    norms = (node for node in graph.nodes if isinstance(node, Norm))
    for x in (*graph.outputs, *(x for node in norms for x in node.moments or ())):
        note(x, len(graph.nodes))
    found = collections.defaultdict(list)
    for x, turn in turns.items():
        if turn < len(graph.nodes):
            found[graph.nodes[turn]].append(x)
    return _found.setdefault(plan, dict(found))
