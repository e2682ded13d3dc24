"""Finds layer, RMS and group norms, whose statistics are taken within one sample.

A norm takes in the sums before it. In training it also takes in the convolution, MLP or attention
that reads it, so that its output need not be kept: its backward pass writes that again.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

from keras_fused.ir import nodes
from keras_fused.ir.graph import Graph, broadcast_inputs_of, inputs_of
from keras_fused.ir.nodes import Activation, GroupNorm, LayerNorm, Node, Value
from keras_fused.ir.plan import Left
from keras_fused.planner.cost import convolution as cost
from keras_fused.planner.cost import stock
from keras_fused.planner.patterns import (
    XLA_IS_AS_FAST,
    Match,
    Reader,
    addends,
    attention,
    convolution,
    mlp,
)
from keras_fused.planner.patterns.addends import Addends
from keras_fused.planner.patterns.blocks import Branch, takes_activation
from keras_fused.planner.target import Target


class SampleNorm(NamedTuple):
    """`activation(norm(sum(addends)) * scale + offset + shortcut)`.

    Only a group norm has the last four. `scale` and `offset` have a number for each channel of each
    sample, as a time embedding gives. `nodes` are those from the norm on.
    """

    norm: LayerNorm | GroupNorm
    nodes: tuple[Node, ...]
    addends: Addends
    scale: Value | None = None
    offset: Value | None = None
    shortcut: Value | None = None
    activation: Activation | None = None

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def has_channels_last(self) -> bool:
        return isinstance(self.norm, LayerNorm) or self.norm.axis == len(self.output.shape) - 1

    @property
    def can_recompute(self) -> bool:
        """Whether its backward pass can write its output again."""
        return self.has_channels_last and not self.shortcut

    @property
    def words(self) -> list[str]:
        if isinstance(self.norm, LayerNorm):
            return [*self.addends.words, "layer norm" if self.norm.centers else "RMS norm"]
        named = {"scale": self.scale, "shift": self.offset, "sum": self.shortcut}
        after = [*filter(named.get, named), *["activation"] * bool(self.activation)]
        return [*self.addends.words, "group norm", *after]


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each norm with what it takes in, and the convolutions next to it that gain alone."""
    claimed, norms = set(taken), []
    for node in graph.nodes:
        if not isinstance(node, LayerNorm | GroupNorm) or node in claimed:
            continue
        norm = _with_epilogue(graph, SampleNorm(node, (node,), Addends.alone(node.input)), claimed)
        if target.xla and not (target.insist or stock.norm_beats_xla(graph, node, norm.output)):
            yield Left(norm.nodes, XLA_IS_AS_FAST)
            continue
        norms.append(norm := _with_addends(graph, target, norm, claimed))
        claimed.update(norm.nodes, norm.addends.nodes)
    layers = (*mlp.readers(graph, target, claimed), *attention.readers(graph, target, claimed))
    by_input = {each.x: each for each in layers}
    for norm in norms:
        after = _past_padding(graph, norm.output)
        reader = by_input.get(norm.output) or convolution.reader_at(graph, target, after, claimed)
        joins = reader and target.training and _can_join(graph, norm, reader, claimed)
        yield (match := _match(graph, norm, reader.match if reader and joins else None))
        claimed.update(match.nodes)
    for norm in norms:
        before = map(graph.producers.get, norm.addends.tensors)
        for conv in (*before, _past_padding(graph, norm.output)):
            lone = convolution.reader_at(graph, target, conv, taken)
            branch = lone and lone.match.parts[0]
            if lone and isinstance(branch, Branch) and cost.outruns(target, branch):
                yield lone.match


def _with_epilogue(graph: Graph, found: SampleNorm, taken: Set[Node]) -> SampleNorm:
    """Adds all that a group norm's kernel can compute after it."""
    if isinstance(found.norm, LayerNorm):
        return found
    own, last = list(found.nodes), len(found.output.shape) - 1

    def other_operand(kind: type[Node]) -> Value | None:
        node = graph.after(x := own[-1].output)
        if not isinstance(node, kind) or node in taken or not found.has_channels_last:
            return None
        if isinstance(node, nodes.Scale | nodes.Offset) and (node.axis, node.input) != (last, x):
            return None
        own.append(node)
        return next(each for each in node.inputs if each is not x)

    scale, offset, shortcut = map(other_operand, (nodes.Scale, nodes.Offset, nodes.Add))
    found = found._replace(nodes=tuple(own), scale=scale, offset=offset, shortcut=shortcut)
    after = graph.after(found.output)
    if not isinstance(after, Activation) or after.weights or after in taken:
        return found
    is_exact = takes_activation(graph, after)
    return found._replace(nodes=(*own, after), activation=after) if is_exact else found


def _with_addends(graph: Graph, target: Target, found: SampleNorm, taken: Set[Node]) -> SampleNorm:
    x, operands = found.norm.input, (found.scale, found.offset, found.shortcut)
    kinds: list[type[Node]] = []
    if isinstance(found.norm, LayerNorm):
        # A shard cannot draw its part of the whole batch's mask.
        kinds = [nodes.Bias, nodes.Add, *[nodes.Dropout] * (target.shards == 1)]
    elif found.has_channels_last and x not in operands:
        kinds = [nodes.Bias, nodes.Offset, *[nodes.Add] * (not found.shortcut)]
    is_plain = found.has_channels_last and not any(operands)
    hands_on = is_plain and (target.insist or addends.paths_meet(graph, x, found.nodes))
    terms = addends.find(graph, x, found.nodes, taken, tuple(kinds), hands_on)
    return found._replace(addends=terms)


def _past_padding(graph: Graph, x: Value) -> Node | None:
    after = graph.after(x)
    return graph.after(after.output) if isinstance(after, nodes.Pad) else after


def _can_join(graph: Graph, norm: SampleNorm, reader: Reader, taken: Set[Node]) -> bool:
    own = reader.match.nodes
    reads_alone = reader.x is norm.output and set(graph.readers[reader.x]) <= set(own)
    end = graph.positions[own[-1]]
    later = [node for node in norm.addends.later if node not in own]
    in_time = all(node and graph.positions[node] > end for node in later)
    in_time &= graph.deadline([*norm.addends.nodes, *norm.nodes, *own]) > end
    # Another input could broadcast the batch of what is handed on.
    others = set(inputs_of(own)) - broadcast_inputs_of(own)
    keeps_batch = not later or others <= {reader.x, norm.norm.input}
    gains = norm.can_recompute and reader.keeps_input and taken.isdisjoint(own)
    return gains and reads_alone and in_time and keeps_batch


def _match(graph: Graph, norm: SampleNorm, reader: Match | None) -> Match:
    rest = reader or Match("", (), ())
    own = graph.ordered(*norm.addends.nodes, *norm.nodes, *rest.nodes)
    hands_on = any(node not in own for node in norm.addends.later)
    pattern = ", ".join(filter(None, [*norm.words, rest.pattern]))
    passed = rest.passed + (norm.norm.input,) * hands_on
    return Match(pattern, own, (norm, *rest.parts), rest.anchor, passed, hands_on)
