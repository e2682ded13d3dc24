"""Applies each rule in turn, and accounts for every node that none takes."""

from collections.abc import Callable, Iterator, Set

from keras_fused.ir.graph import Graph, batched_inputs_of, inputs_of
from keras_fused.ir.nodes import Activation, Bias, Conv, Node, Norm, Opaque
from keras_fused.ir.plan import Left, Plan, Region, pruned
from keras_fused.planner import attention, chains, mlp, sample_norms, shuffles
from keras_fused.planner.program import Match, Program
from keras_fused.planner.target import Target

# A rule is told the nodes that are taken already. It yields what it matches, and what it would have
# matched but for a reason.
Rule = Callable[[Graph, Target, Set[Node]], Iterator[Match | Left]]
RULES: list[Rule] = [
    chains.find,
    chains.find_subsamples,
    sample_norms.find,
    mlp.find,
    attention.find,
    shuffles.find,
]


def plan(graph: Graph, target: Target) -> Plan:
    """Decides which nodes the kernels compute, and with which calls."""
    regions: list[Region] = []
    left: list[Left] = []
    taken: set[Node] = set()
    for rule in RULES:
        for found in rule(graph, target, taken):
            if isinstance(found, Left):
                left.append(found)
            elif graph.deadline(found.nodes) <= graph.positions[found.anchor or found.nodes[-1]]:
                left.append(Left(found.nodes, "a layer that runs meanwhile may change its weights"))
            elif taken.isdisjoint(found.nodes):
                taken.update(found.nodes)
                regions.append(_region(found, target))
    left = [each for each in left if not taken.issuperset(each.nodes)]
    explained = taken.union(*(each.nodes for each in left))
    for node in graph.nodes:
        if node not in explained and (reason := _why_left(graph, node, taken)):
            left.append(Left((node,), reason))
    regions.sort(key=lambda region: graph.positions[region.anchor])
    return Plan(graph, regions, sorted(left, key=lambda each: graph.positions[each.nodes[0]]))


def _region(match: Match, target: Target) -> Region:
    inputs, last = inputs_of(match.nodes), match.nodes[-1]
    divides = all(
        len(x.shape) > 1 and (x.shape[0] or 1) % target.shards == 0
        for x in batched_inputs_of(match.nodes)
    )
    mixes_rows = any(getattr(node, "axis", None) == 0 for node in match.nodes)
    program = Program(target, split=target.shards > 1 and divides and not mixes_rows)
    results, add_backward = match.lower(program)
    count, outputs = len(program.calls), (last.output, *match.passed)
    upstream = tuple(x.like() for x in outputs)
    gradients = add_backward(*upstream)
    backward = pruned(program.calls[count:], gradients.values())
    read = [x for call in backward for x in call.operands.values()]
    forward = pruned(program.calls[:count], [*results.values(), *read, *gradients.values()])
    passes = forward, results, backward, upstream, gradients, program.split, match.hands_on
    return Region(match.pattern, match.nodes, match.anchor or last, inputs, outputs, *passes)


def _why_left(graph: Graph, node: Node, taken: Set[Node]) -> str | None:
    """Says why a convolution, a matrix product or a notable layer is in no region."""
    if isinstance(node, Opaque) and node.kind in ("norm", "notable"):
        return node.reason
    if not isinstance(node, Conv):
        return None
    if not node.window.size:
        return mlp.why_left(graph, node)
    after, output = graph.after(node.output), node.output
    if isinstance(after, Conv) and after.name == node.name:
        return None  # the second half of a separable convolution speaks for both
    if isinstance(after, Bias):
        if after in taken:
            return "the backend computes it as fast, and a norm adds its bias"
        output = after.output
        after = graph.after(output)
    if isinstance(after, Opaque) and after.name == node.name:
        return "the kernels lack its activation"
    if isinstance(after, Activation):
        output = after.output
        after = graph.after(output)
    readers = graph.readers_past_casts(output)
    norms = [n for n in readers if isinstance(n, Norm) or getattr(n, "kind", "") == "norm"]
    if not norms:
        return "no batch norm follows it"
    if len(readers) > 1:
        return "something else reads its output"
    if isinstance(norms[0], Opaque) or (isinstance(after, Norm) and after.axis == node.axis):
        return "its batch norm is left"
    return "its batch norm has another axis or dtype"
