"""The order of the passes.

    graph -> match -> differentiate -> rewrite -> fuse -> recompute -> fuse -> finish -> plan

With a budget, `segments` then cuts the graph, and the passes run again on the pieces.
"""

import dataclasses
from collections.abc import Collection, Sequence

from keras_fused.ir.graph import Graph, batched_inputs_of
from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import JointGraph, pruned
from keras_fused.ir.plan import Plan, Region
from keras_fused.planner.passes import segments
from keras_fused.planner.passes.differentiate import differentiate, lower
from keras_fused.planner.passes.finish import finish
from keras_fused.planner.passes.fuse import fuse_backward, fuse_forward
from keras_fused.planner.passes.match import match
from keras_fused.planner.passes.recompute import recompute
from keras_fused.planner.passes.rewrite import rewrite
from keras_fused.planner.patterns import Match, convolution
from keras_fused.planner.patterns.blocks import find_blocks
from keras_fused.planner.target import Target


def plan(graph: Graph, target: Target, budget: segments.Budget | None = None) -> Plan:
    """Decides which nodes the kernels compute, with which calls, and what is computed twice."""

    def planned(graph: Graph) -> Plan:
        matches, left = match(graph, target)
        return Plan(graph, [_region(each, target) for each in matches], left)

    whole = planned(graph)
    return segments.within_budget(whole, target, budget, planned) if budget else whole


def _region(found: Match, target: Target) -> Region:
    inputs = batched_inputs_of(found.nodes)
    divides = all(len(x.shape) > 1 and (x.shape[0] or 1) % target.shards == 0 for x in inputs)
    mixes_rows = any(getattr(node, "axis", None) == 0 for node in found.nodes)
    split = target.shards > 1 and divides and not mixes_rows
    forward = lower(found, target, split)
    calls = _optimized(differentiate(forward, found, target), target)
    if target.lean:  # whose backward pass starts from the inputs
        alone = _optimized(forward, target)
        backward = pruned([*calls.forward, *calls.backward], calls.gradients.values())
        calls = calls.replace(forward=alone.forward, results=alone.results, backward=backward)
    groups = part.groups if isinstance(part := found.parts[0], convolution.Network) else [found]
    pieces = [group.nodes for group in groups]
    return Region(
        found.pattern, found.nodes, found.turn, found.outputs, calls, pieces, split, found.hands_on
    )


def _optimized(graph: JointGraph, target: Target) -> JointGraph:
    """What is worth recomputing depends on the backward kernels, and what they can fuse on that."""
    graph = recompute(fuse_backward(rewrite(graph, target), target), target)
    return finish(fuse_forward(fuse_backward(graph, target), target), target)


def plan_gradients(
    graph: Graph, target: Target, outputs: Sequence[Value], known: Collection[Value]
) -> JointGraph:
    """Plans the backward pass alone, from some outputs of one region with its channels last.

    Its `results` say where it expects each value of the forward pass that is `known`.
    """
    blocks = find_blocks(graph, dataclasses.replace(target, insist=True))
    found = convolution.match_of(graph, blocks)._replace(passed=(*outputs, *known))
    joint = differentiate(lower(found, target), found, target, outputs)
    joint = _optimized(joint.replace(results={x: joint.results[x] for x in known}), target)
    calls = [*joint.forward, *joint.backward]
    backward = pruned(calls, joint.gradients.values(), joint.results.values())
    return dataclasses.replace(joint, forward=(), backward=backward)
