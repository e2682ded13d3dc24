"""The rule for a channel shuffle, and for the concatenation before it in a ShuffleNetV2 unit.

In stock layers, a shuffle is a reshape that splits the channels, a swap of the two new axes, and a
reshape back.
"""

import functools
from collections.abc import Iterator, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Concat, Node, Reshape, Shuffle, Transpose, Value
from keras_fused.ir.plan import Left
from keras_fused.planner.program import XLA_IS_AS_FAST, Match, Passes, Program
from keras_fused.planner.target import Target


class _Found(NamedTuple):
    nodes: tuple[Node, ...]
    axis: int
    groups: int


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each shuffle that is not one pass already."""
    for node in graph.nodes:
        found = _shuffle(graph, node)
        match = found and _match(graph, found)
        if match:
            # XLA runs a shuffle at memory speed too, and can merge it with its neighbours.
            yield Left(match.nodes, XLA_IS_AS_FAST) if target.xla else match


def _shuffle(graph: Graph, merge: Node) -> _Found | None:
    if isinstance(merge, Shuffle):
        return _Found((merge,), merge.axis, merge.groups)
    swap = graph.before(merge.input) if isinstance(merge, Reshape) else None
    if not isinstance(swap, Transpose) or not isinstance(
        split := graph.before(swap.input), Reshape
    ):
        return None
    shape, grouped = split.input.shape, split.output.shape
    if not 2 <= len(shape) <= 5 or merge.output.shape[1:] != shape[1:]:
        return None
    for axis in (len(shape) - 1, 1):
        if swap.order == (*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1)):
            groups, rest = (size or 0 for size in grouped[axis : axis + 2])
            if (*grouped[1:axis], groups * rest, *grouped[axis + 2 :]) == shape[1:]:
                return _Found((split, swap, merge), axis, groups)
    return None


def _match(graph: Graph, found: _Found) -> Match | None:
    x, last = found.nodes[0].input, found.nodes[-1]
    join, is_pair = graph.before(x), found.groups == 2 and found.axis == len(x.shape) - 1
    has_halves = join and len(set(join.inputs)) == 2 and len({y.shape for y in join.inputs}) == 1
    if isinstance(join, Concat) and is_pair and has_halves and join.axis == found.axis:
        lower = functools.partial(_lower_joined, join.inputs, last.output)
        pattern = "concatenation, channel shuffle"
        return Match(pattern, (join, *found.nodes), last, join.inputs, last.output, lower)
    if isinstance(last, Shuffle):
        return None
    lower = functools.partial(_lower, found)
    return Match("channel shuffle", found.nodes, last, (x,), last.output, lower)


def _lower(found: _Found, program: Program) -> Passes:
    x, output = found.nodes[0].input, found.nodes[-1].output

    def shuffle(kernel: str, source: Value) -> Value:
        return program.call(kernel, x.like(), x=source, groups=found.groups, axis=found.axis)

    results = {output: shuffle("ShuffleChannel", x)}
    return Passes(results, lambda grad: {x: shuffle("ShuffleChannelGrad", grad)})


def _lower_joined(inputs: tuple[Value, ...], output: Value, program: Program) -> Passes:
    x, y = inputs

    def backward(grad: Value) -> dict[Value, Value]:
        grads = program.call(
            "ConcatShuffleGrad", {"grad_x": x.like(), "grad_y": y.like()}, grad=grad
        )
        return dict(zip(inputs, grads.values(), strict=True))

    return Passes({output: program.call("ConcatShuffle", output, x=x, y=y)}, backward)
