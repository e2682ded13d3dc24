"""The rule for layer, RMS and group norm, whose statistics are taken within one sample.

A norm takes in the sums before it. In training it also takes in the convolution, MLP or attention
that reads it, so that its output need not be kept: its backward pass writes that again.
"""

import functools
from collections.abc import Iterator, Set

from keras_fused.ir.graph import Graph, broadcast_inputs_of, inputs_of
from keras_fused.ir.nodes import Cast, Dropout, GroupNorm, Node, Pad, Value
from keras_fused.ir.plan import Left
from keras_fused.planner import addends, attention, group_norms, mlp, readers, row_norms
from keras_fused.planner.addends import Addends
from keras_fused.planner.normed import SampleNorm
from keras_fused.planner.program import XLA_IS_AS_FAST, Match, Passes, Program
from keras_fused.planner.readers import Reader
from keras_fused.planner.target import Target


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each norm with what it takes in, and the convolutions next to it that gain alone."""
    claimed, found = set(taken), []
    for node in graph.nodes:
        if isinstance(node, GroupNorm):
            norm: SampleNorm | None = group_norms.norm_at(graph, node, claimed)
        else:
            norm = row_norms.norm_at(node)
        if not norm or not claimed.isdisjoint(norm.nodes):
            continue
        if target.xla and not (target.insist or _beats_xla(graph, norm)):
            yield Left(norm.nodes, XLA_IS_AS_FAST)
            continue
        hands_on = norm.is_plain and (
            target.insist or addends.paths_meet(graph, norm.x, norm.nodes)
        )
        # A shard cannot draw its part of the whole batch's mask.
        absorbs = tuple(kind for kind in norm.absorbs if kind is not Dropout or target.shards == 1)
        terms = addends.find(graph, norm.x, norm.nodes, claimed, absorbs, hands_on)
        found.append((norm, terms))
        claimed.update(norm.nodes, terms.nodes)
    layers = (*mlp.readers(graph, target, claimed), *attention.readers(graph, target, claimed))
    by_input = {each.x: each for each in layers}
    for norm, terms in found:
        after = _past_padding(graph, norm.output)
        reader = by_input.get(norm.output) or readers.convolution(graph, target, after, claimed)
        if not (reader and target.training and _joins(graph, norm, terms, reader, claimed)):
            reader = None
        claimed.update(reader.nodes if reader else ())
        yield _match(graph, norm, terms, reader)
    for norm, terms in found:
        for conv in (*map(graph.producers.get, terms.tensors), _past_padding(graph, norm.output)):
            if (lone := readers.convolution(graph, target, conv, taken)) and lone.gains_alone:
                yield lone.alone()


def _beats_xla(graph: Graph, norm: SampleNorm) -> bool:
    """XLA would merge a transpose or a cast into its norm, and a batch of rows is too small."""
    first = norm.nodes[0]
    is_last = not isinstance(first, GroupNorm) or first.axis == len(norm.x.shape) - 1
    is_cast = isinstance(graph.after(norm.output), Cast)
    return is_last and len(norm.x.shape) > 2 and not is_cast


def _past_padding(graph: Graph, x: Value) -> Node | None:
    after = graph.after(x)
    return graph.after(after.output) if isinstance(after, Pad) else after


def _joins(
    graph: Graph, norm: SampleNorm, terms: Addends, reader: Reader, taken: Set[Node]
) -> bool:
    reads_alone = reader.x is norm.output and set(graph.readers[reader.x]) <= set(reader.nodes)
    end = graph.positions[reader.nodes[-1]]
    later = [node for node in terms.later if node not in reader.nodes]
    in_time = all(node and graph.positions[node] > end for node in later)
    in_time &= graph.deadline([*terms.nodes, *norm.nodes, *reader.nodes]) > end
    # Another input could broadcast the batch of what is handed on.
    others = set(inputs_of(reader.nodes)) - broadcast_inputs_of(reader.nodes)
    keeps_batch = not later or others <= {reader.x, norm.x}
    gains = norm.rebuilds and reader.keeps_input and taken.isdisjoint(reader.nodes)
    return gains and reads_alone and in_time and keeps_batch


def _match(graph: Graph, norm: SampleNorm, terms: Addends, reader: Reader | None) -> Match:
    nodes = graph.ordered(*terms.nodes, *norm.nodes, *(reader.nodes if reader else ()))
    passed = (norm.x,) * any(node not in nodes for node in terms.later)
    pattern = ", ".join([*terms.words, *norm.words, *([reader.pattern] if reader else [])])
    lower = functools.partial(_lower, norm, terms, reader, passed)
    others, anchor = (reader.others, reader.anchor) if reader else ((), None)
    return Match(pattern, nodes, lower, anchor, others + passed, hands_on=bool(passed))


def _lower(
    norm: SampleNorm,
    terms: Addends,
    reader: Reader | None,
    passed: tuple[Value, ...],
    program: Program,
) -> Passes:
    normed, results = norm.lower(terms, program), {x: x for x in passed}
    if not reader:

        def alone(grad: Value, addend: Value | None = None) -> dict[Value, Value]:
            return program.gathered(normed.backward(grad, addend)[0])

        return Passes({norm.output: normed.out} | results, alone)
    read = reader.lower(program)

    def backward(grad: Value, *more: Value) -> dict[Value, Value]:
        flows, to_weights = read.backward(grad, terms.kept, *more[: len(read.others)])
        found = program.gathered(flows)
        addend = program.sum([*more[len(read.others) :], found.pop(norm.x, None)])
        flows, rebuilt = normed.backward(found.pop(norm.output), addend)
        program.supersede(norm.output, rebuilt)
        return program.gathered([*found.items(), *flows, *to_weights(rebuilt)])

    return Passes(reader.results(read) | results, backward)
