"""Finds attention, and the projections that give its queries, keys and values."""

import collections
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import FLOATS, Attention, Conv, Node, Reshape, Rotary, Value
from keras_fused.ir.plan import Left
from keras_fused.planner.cost import transformers as cost
from keras_fused.planner.patterns import Match, Reader, dense
from keras_fused.planner.patterns.dense import Dense
from keras_fused.planner.target import MULTIPLE, Target

_DEEPEST = 256
_MOST_BETWEEN = 32  # values between a projection and attention, as in a rotary embedding


class Projection(NamedTuple):
    """A `Dense`, and the reshapes that split its output into heads."""

    layer: Dense
    reshapes: tuple[Node, ...]

    @property
    def nodes(self) -> list[Node]:
        return [*filter(None, self.layer), *self.reshapes]

    @property
    def output(self) -> Value:
        return self.nodes[-1].output


class Projections(NamedTuple):
    """Projections of one tensor. With `attention`, that reads them, each through any rotary."""

    group: Sequence[Projection]
    attention: Attention | None = None
    rotaries: Sequence[Rotary | None] = ()


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields what no norm has taken in."""
    yield from (each.match for each in readers(graph, target, taken))
    for node in graph.nodes:
        if isinstance(node, Attention) and node not in taken:
            reason = _why_left(node, target)
            yield Left((node,), reason) if reason else Match("attention", (node,), (node,))


def _why_left(node: Attention, target: Target) -> str | None:
    if max(node.input.width, node.output.width) > _DEEPEST:
        return f"its heads are deeper than {_DEEPEST}"
    if node.input.dtype == "float64":
        return "attention is not fused in float64"
    return None if target.insist else cost.why_attention_loses(target, node)


def kernel_dtype(x: Value, target: Target) -> str:
    """Returns the dtype in which the kernels take an operand. A T4 has no bfloat16."""
    is_lacking = x.dtype == "bfloat16" and target.gpu and not target.has_gemm(x.dtype)
    return "float32" if is_lacking else x.dtype


def readers(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Reader]:
    """Yields the projections of each attention that read one tensor, and so can be one GEMM.

    If nothing but a rotary embedding lies between all three and the attention, it has those too.
    """
    for node in () if target.infers_with_onednn else graph.nodes:
        if not isinstance(node, Attention) or node in taken or _why_left(node, target):
            continue
        by_input = collections.defaultdict(list)
        for each in dict.fromkeys(_projection(graph, x, taken) for x in node.inputs[:3]):
            if each:
                by_input[each.layer.conv.input].append(each)
        for x, group in by_input.items():
            layers = [each.layer for each in group]
            if len(group) < 2 or not cost.joins_gemms(target, layers):
                continue
            own = [each for projection in group for each in projection.nodes]
            rotaries = [_rotary(graph, x, taken) for x in node.inputs[:3]]
            if _is_packed(graph, node, group, rotaries, target):
                pattern = "projections, " + "rotary embedding, " * any(rotaries) + "attention"
                nodes = graph.ordered(*own, *rotaries, node)
                match = Match(pattern, nodes, (Projections(group, node, rotaries),))
            else:
                group.sort(key=lambda each: -graph.positions[each.nodes[-1]])
                nodes, others = graph.ordered(*own), tuple(each.output for each in group[1:])
                match = Match("projections", nodes, (Projections(group),), nodes[0], others)
            yield Reader(match, x, keeps_input=not all(layer.conv.frozen for layer in layers))


def _rotary(graph: Graph, x: Value, taken: Set[Node]) -> Rotary | None:
    node = graph.before(x)
    return node if isinstance(node, Rotary) and node not in taken else None


def _is_packed(
    graph: Graph,
    node: Attention,
    group: list[Projection],
    rotaries: list[Rotary | None],
    target: Target,
) -> bool:
    operands = [
        rotary.input if rotary else x for rotary, x in zip(rotaries, node.inputs, strict=False)
    ]
    if len(group[0].layer.output.shape) != 3:  # whose columns are then not all of a token's heads
        return False
    is_direct = operands == [each.output for each in group] and all(map(graph.after, operands))
    query = operands[0]
    is_ready = query.width % MULTIPLE == 0 and kernel_dtype(query, target) == query.dtype
    return is_direct and is_ready and len({x.width for x in operands}) == 1


def _projection(graph: Graph, x: Value, taken: Set[Node]) -> Projection | None:
    """Returns the nearest `Dense` that a value stems from, with the reshapes after it."""
    found = [x]
    for each in found:
        node = graph.producers.get(each)
        if isinstance(node, Conv):
            layer = dense.at(graph, node, set()) if not node.window.size else None
            if not layer:
                return None
            reshapes: list[Node] = []
            while _regroups(
                after := graph.after((reshapes[-1] if reshapes else layer).output), node
            ):
                reshapes += filter(None, [after])
            projection = Projection(layer, tuple(reshapes))
            return projection if taken.isdisjoint(projection.nodes) else None
        if node and not isinstance(node, Attention) and len(found) < _MOST_BETWEEN:
            found += [y for y in node.inputs if y.dtype in FLOATS and y not in found]
    return None


def _regroups(node: Node | None, conv: Conv) -> bool:
    """Returns whether a node splits the last axis of a GEMM into heads, or merges those."""
    rows = conv.output.shape[:-1]
    return (
        isinstance(node, Reshape)
        and node.output.shape[: len(rows)] == rows
        and len(node.output.shape) > len(rows)
    )
