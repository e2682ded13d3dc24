"""Finds the memory-bound layers between blocks, such as a concatenation, a pool or a dropout."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from keras_fused.ir import nodes
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Value
from keras_fused.ir.settings import Window
from keras_fused.planner.patterns.blocks import MOST_TAPS, Block, Branch, can_pick, is_tiling
from keras_fused.planner.target import MULTIPLE, Target


@dataclasses.dataclass(frozen=True, eq=False)
class MemoryBound:
    """Some nodes without a convolution of ours. `kind` is their name in the report."""

    kind: str
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    axis: int

    @property
    def anchor(self) -> Node:
        return self.nodes[-1]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.nodes[-1].outputs

    @property
    def ends_a_region(self) -> bool:
        return self.kind == "global pool"


Group = Block | MemoryBound


def find_memory_bound(graph: Graph, target: Target, blocks: Sequence[Block]) -> list[MemoryBound]:
    """Returns all that read a block or another of them, and those that a depthwise one loads."""
    axes = {block.output: block.axis for block in blocks}
    taken = {node for block in blocks for node in block.nodes}
    convolved = {block.main.source: block.main for block in blocks if block.main.conv}
    found = []
    for node in graph.nodes:
        if node in taken:
            continue
        group = _activation_at(graph, node, convolved, axes)
        x = next((x for x in node.inputs if x in axes), None)
        if x and not group and axes[x] in (1, len(x.shape) - 1) and len(x.shape) > 1:
            is_along = getattr(node, "axis", axes[x]) == axes[x]
            group = _group_at(graph, target, node, axes[x]) if is_along else None
        if group and all(_is_served(target, y.shape[group.axis]) for y in _tensors(group)):
            found.append(group)
            taken.update(group.nodes)
            axes |= {} if group.ends_a_region else dict.fromkeys(group.outputs, group.axis)
    return found


def _tensors(group: MemoryBound) -> tuple[Value, ...]:
    return group.inputs if group.ends_a_region else group.inputs + group.outputs


def _is_served(target: Target, width: int | None) -> bool:
    """A GPU reads any other width by single elements, and a region would pad it."""
    return bool(width and (width % MULTIPLE == 0 or not (target.gpu or target.generations)))


def _activation_at(
    graph: Graph, node: Node, convolved: Mapping[Value, Branch], axes: Mapping[Value, int]
) -> MemoryBound | None:
    """Returns an activation that no block ends with, and that only a convolution reads."""
    if not isinstance(node, nodes.Activation) or not node.function.is_basic:
        return None
    if not (graph.after(node.output) and (branch := convolved.get(node.output))):
        return None
    gains = branch.is_small_depthwise or axes.get(node.input) == branch.axis
    return MemoryBound("activation", (node,), node.inputs, branch.axis) if gains else None


def _group_at(graph: Graph, target: Target, node: Node, axis: int) -> MemoryBound | None:
    def group(kind: str, *rest: Node) -> MemoryBound:
        return MemoryBound(kind, (node, *rest), node.inputs, axis)

    after = graph.after(node.output) if node.outputs else None
    match node:
        case nodes.Add() if isinstance(after, nodes.Activation) and after.function.rises:
            return group("sum", after)
        case nodes.Add():
            return group("sum")
        # A shuffle has a pattern of its own for the concatenation before it.
        case nodes.Concat() if not isinstance(after, nodes.Shuffle | nodes.Reshape):
            return group("concatenation")
        case nodes.Split() if all(graph.readers[x] for x in node.outputs):
            return group("split")
        case nodes.Pool() if is_tiling(node):
            return group("average pool" if node.average else "max-pool")
        case nodes.Pool() if _is_subsampling(node):
            return group("subsampling")
        case nodes.Pool(average=False, window=window) if can_pick(window) and window.overlaps:
            return group("overlapping max-pool")
        case nodes.Rescale() if factors := _factors(graph, target, node, axis):
            return group("scale", *factors[1:])
        case nodes.Upsample() if math.prod(node.sizes) <= MOST_TAPS:
            return group("upsampling")
        # The backend computes this one, in a spelling that only XLA makes fast.
        case nodes.Bilinear() if target.xla and math.prod(node.sizes) <= MOST_TAPS:
            return group("bilinear upsampling")
        # A shard cannot draw its part of the whole batch's mask.
        case nodes.Dropout() if axis == len(node.input.shape) - 1 and target.shards == 1:
            return group("dropout")
        case nodes.Mean():
            rest = _excitation(graph, node)
            return group("squeeze-and-excite", *rest) if rest else group("global pool")
    return None


def _is_subsampling(pool: nodes.Pool) -> bool:
    """A pool of size 1, as in a ResNetV2's shortcut, takes the first pixel of each cell."""
    strides = pool.window.strides
    cells = dataclasses.replace(pool, window=Window.of(strides, strides, "same"))
    return pool.window.is_pointwise and is_tiling(cells)


def _factors(graph: Graph, target: Target, node: Node | None, axis: int) -> list[Node]:
    """Returns the `Rescale` nodes that follow one another from this one on."""
    found: list[Node] = []
    while isinstance(node, nodes.Rescale):
        samples, width = node.factor.shape[0], node.factor.shape[-1]
        # A shard would be given the whole batch's mask.
        if (width != 1 and axis != len(node.input.shape) - 1) or (
            samples != 1 and target.shards > 1
        ):
            break
        found.append(node)
        node = graph.after(node.output)
    return found


def _is_small(node: Node) -> bool:
    """Returns whether a node may be among those that compute an excitation."""
    if isinstance(node, nodes.Activation):
        return not node.seed
    if isinstance(node, nodes.Rescale):
        return node.is_number
    return isinstance(node, nodes.Conv | nodes.Bias | nodes.Shift | nodes.Reshape)


def _excitation(graph: Graph, mean: nodes.Mean) -> list[Node]:
    """Returns the nodes that turn the means into an excitation, and the one that applies it."""
    found: list[Node] = []
    x = mean.output
    while (node := graph.after(x)) and _is_small(node):
        found.append(node)
        x = node.output
    if not isinstance(node, nodes.Scale) or node.inputs != (mean.input, x):
        return []
    in_time = graph.deadline(found) > graph.positions[node]
    return [*found, node] if in_time and node.axis == mean.axis else []
