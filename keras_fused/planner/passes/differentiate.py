"""Lowers a match to ops, and adds the gradient of each. The result is right, and slow."""

from collections.abc import Sequence

from keras_fused.ir.graph import inputs_of
from keras_fused.ir.nodes import Norm, Value
from keras_fused.ir.ops import JointGraph
from keras_fused.planner import lowerings
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.patterns import Match
from keras_fused.planner.target import Target


def lower(match: Match, target: Target, split: bool = False) -> JointGraph:
    """Returns the forward pass. With `split`, it runs on each shard of the batch."""
    e = Emitter(target, split)
    e.node = match.turn
    for part in match.parts:
        lowerings.lower(part, e)
    moments = (x for node in match.nodes if isinstance(node, Norm) for x in node.moments or ())
    results = {x: e[x] for x in (*match.outputs, *filter(e.values.get, moments))}
    return JointGraph(e.ops, results)


def differentiate(
    graph: JointGraph, match: Match, target: Target, outputs: Sequence[Value] = ()
) -> JointGraph:
    """Adds the backward pass from some outputs, by default all, to the inputs and weights."""
    t, outputs = Tape(graph.forward, target), outputs or match.outputs
    cotangents = [x.like() for x in outputs]
    for x, cotangent in zip(outputs, cotangents, strict=True):
        t.give(graph.results[x], cotangent)
    for op in reversed(graph.forward):
        t.node = op.node
        if grad := t.take(op.output):
            lowerings.GRADIENTS[op.name](t, op, grad)
    varied = [*inputs_of(match.nodes), *(x for node in match.nodes for x in node.weights)]
    gradients = {x: grad for x in dict.fromkeys(varied) if (grad := t.take(x))}
    return graph.replace(
        backward=t.ops, cotangents=cotangents, gradients=gradients, copies=t.copies
    )
