"""The rule for attention, and for the projections that give its queries, keys and values."""

import collections
import functools
from collections.abc import Iterator, Set

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import FLOATS, Attention, Conv, Node, Reshape, Rotary, Value
from keras_fused.ir.plan import Left
from keras_fused.planner import dense, flash, projections
from keras_fused.planner.program import Match
from keras_fused.planner.projections import Projection
from keras_fused.planner.readers import Reader
from keras_fused.planner.target import MULTIPLE, Target

_DEEPEST = 256
_FEWEST_QUERIES, _FEWEST_SCORES = 16, 32 * 32
LONG = 2048  # keys, from which on the scores' memory outweighs a slow kernel
_MOST_BETWEEN = 32  # values between a projection and attention, as in a rotary embedding


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields what no norm has taken in."""
    yield from (each.alone() for each in readers(graph, target, taken))
    for node in graph.nodes:
        if isinstance(node, Attention) and node not in taken:
            reason = why_left(node, target)
            yield (
                Left((node,), reason)
                if reason
                else Match("attention", (node,), functools.partial(flash.lower_alone, node))
            )


def why_left(node: Attention, target: Target) -> str | None:
    """Says why the kernels cannot compute a node, or would be slower than the backend."""
    query, key, value = node.inputs[:3]
    depth = max(query.shape[3] or 0, value.shape[3] or 0)
    queries, keys = query.shape[1], key.shape[1]
    if depth > _DEEPEST:
        return f"its heads are deeper than {_DEEPEST}"
    if query.dtype == "float64":
        return "attention is not fused in float64"
    if target.insist:
        return None
    if node.by_cudnn and _loses_to_cudnn(query.dtype, depth, keys or 0, target):
        return "Keras calls cuDNN's flash attention for it, which is faster"
    if queries and (queries < _FEWEST_QUERIES or (keys and queries * keys < _FEWEST_SCORES)):
        return "its attention is too short to gain"
    if target.gpu and _is_slow(query.dtype, depth, target) and (keys or LONG) < LONG:
        return f"in {query.dtype} at this depth, this GPU's kernel gains only from {LONG} keys on"
    return None


def _loses_to_cudnn(dtype: str, depth: int, keys: int, target: Target) -> bool:
    """On a Hopper, ours are as fast up to a depth of 64 and a few thousand keys."""
    runs = dtype in ("float16", "bfloat16") and depth <= 128 and depth % MULTIPLE == 0
    is_even = target.generations == {90} and depth <= 64 and keys <= LONG
    return runs and min(target.generations, default=0) >= 80 and not is_even


def _is_slow(dtype: str, depth: int, target: Target) -> bool:
    """Returns whether a kernel lacks tensor cores, or room for whole heads in shared memory."""
    if not target.multiplies(dtype):
        return True
    deepest = {75: 64, 80: 128, 90: 256}[min(target.generations)]
    return depth > (64 if dtype == "float32" else deepest)


def readers(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Reader]:
    """Yields the projections of each attention that read one tensor, and so can be one GEMM.

    If nothing but a rotary embedding lies between all three and the attention, it has those too.
    """
    for node in () if target.infers_with_onednn else graph.nodes:
        if not isinstance(node, Attention) or node in taken or why_left(node, target):
            continue
        by_input = collections.defaultdict(list)
        for each in dict.fromkeys(_projection(graph, x, taken) for x in node.inputs[:3]):
            if each:
                by_input[each.layer.conv.input].append(each)
        for x, group in by_input.items():
            layers = [each.layer for each in group]
            if len(group) < 2 or not dense.repays_joining(layers):
                continue
            trains = not all(layer.conv.frozen for layer in layers)
            own = [each for projection in group for each in projection.nodes]
            rotaries = [_rotary(graph, x, taken) for x in node.inputs[:3]]
            if _is_packed(graph, node, group, rotaries, target):
                lower = functools.partial(projections.lower_with_attention, group, rotaries, node)
                pattern = "projections, " + "rotary embedding, " * any(rotaries) + "attention"
                yield Reader(pattern, graph.ordered(*own, *rotaries, node), x, lower, trains)
            else:
                group.sort(key=lambda each: -graph.positions[each.nodes[-1]])
                others = tuple(each.output for each in group[1:])
                lower, nodes = functools.partial(projections.lower, group), graph.ordered(*own)
                yield Reader("projections", nodes, x, lower, trains, others=others, anchor=nodes[0])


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
    return (
        is_direct
        and len({x.shape[3] for x in operands}) == 1
        and flash.takes_as_is(operands[0], target)
    )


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
    """Returns whether a node splits the last axis of a product into heads, or merges those."""
    rows = conv.output.shape[:-1]
    return (
        isinstance(node, Reshape)
        and node.output.shape[: len(rows)] == rows
        and len(node.output.shape) > len(rows)
    )
