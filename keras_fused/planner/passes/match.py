"""Looks for each pattern in turn, and accounts for every node that none takes."""

from collections.abc import Callable, Iterator, Set

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Bias, Conv, Node, Norm, Opaque
from keras_fused.ir.plan import Left
from keras_fused.planner.patterns import Match, attention, convolution, mlp, sample_norms, shuffles
from keras_fused.planner.target import Target

# A pattern is told the nodes that are taken already. It yields what it matches, and what it would
# have matched but for a reason.
Pattern = Callable[[Graph, Target, Set[Node]], Iterator[Match | Left]]
PATTERNS: list[Pattern] = [
    convolution.find,
    convolution.find_subsamples,
    sample_norms.find,
    mlp.find,
    attention.find,
    shuffles.find,
]


def match(graph: Graph, target: Target) -> tuple[list[Match], list[Left]]:
    """Returns what the kernels are to compute, and why they leave anything else that is heavy."""
    matches: list[Match] = []
    left: list[Left] = []
    taken: set[Node] = set()
    for pattern in PATTERNS:
        for found in pattern(graph, target, taken):
            if isinstance(found, Left):
                left.append(found)
            elif graph.deadline(found.nodes) <= graph.positions[found.turn]:
                left.append(Left(found.nodes, "a layer that runs meanwhile may change its weights"))
            elif taken.isdisjoint(found.nodes):
                taken.update(found.nodes)
                matches.append(found)
    left = [each for each in left if not taken.issuperset(each.nodes)]
    explained = taken.union(*(each.nodes for each in left))
    for node in graph.nodes:
        if node not in explained and (reason := _why_left(graph, node, taken)):
            left.append(Left((node,), reason))
    matches.sort(key=lambda each: graph.positions[each.turn])
    return matches, sorted(left, key=lambda each: graph.positions[each.nodes[0]])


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
