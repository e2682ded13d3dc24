"""Finds links: what lies between units, such as a concatenation, a pool or a dropout."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from keras_fused.ir import nodes
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Value
from keras_fused.ir.settings import Window
from keras_fused.planner.backflows import Unwound
from keras_fused.planner.target import MULTIPLE, Target
from keras_fused.planner.units import MOST_TAPS, Unit, can_pick, is_tiling


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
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
    def ends_a_chain(self) -> bool:
        return self.kind == "global pool"


Step = Unit | Link
Unwind = Callable[..., Unwound]  # takes the gradient of each output


def find_links(graph: Graph, target: Target, units: Sequence[Unit]) -> list[Link]:
    """Returns every link that reads a unit, or another such link."""
    axes = {unit.output: unit.axis for unit in units}
    taken = {node for unit in units for node in unit.nodes}
    links = []
    for node in graph.nodes:
        x = next((x for x in node.inputs if x in axes), None)
        if not x or node in taken or axes[x] not in (1, len(x.shape) - 1) or len(x.shape) < 2:
            continue
        link = getattr(node, "axis", axes[x]) == axes[x] and _link(graph, target, node, axes[x])
        if link and all(_is_served(target, y.shape[link.axis]) for y in _tensors(link)):
            links.append(link)
            taken.update(link.nodes)
            axes |= {} if link.ends_a_chain else dict.fromkeys(link.outputs, link.axis)
    return links


def _tensors(link: Link) -> tuple[Value, ...]:
    return link.inputs if link.ends_a_chain else link.inputs + link.outputs


def _is_served(target: Target, width: int | None) -> bool:
    """A GPU reads any other width by single elements, and a chain would pad it."""
    return bool(width and (width % MULTIPLE == 0 or not (target.gpu or target.generations)))


def _link(graph: Graph, target: Target, node: Node, axis: int) -> Link | None:
    def link(kind: str, *rest: Node) -> Link:
        return Link(kind, (node, *rest), node.inputs, axis)

    after = graph.after(node.output) if node.outputs else None
    match node:
        case nodes.Add() if isinstance(after, nodes.Activation) and after.function.rises:
            return link("sum", after)
        case nodes.Add():
            return link("sum")
        # A shuffle has a rule of its own for the concatenation before it.
        case nodes.Concat() if not isinstance(after, nodes.Shuffle | nodes.Reshape):
            return link("concatenation")
        case nodes.Split() if all(graph.readers[x] for x in node.outputs):
            return link("split")
        case nodes.Pool() if is_tiling(node):
            return link("average pool" if node.average else "max-pool")
        case nodes.Pool() if _is_subsampling(node):
            return link("subsampling")
        case nodes.Pool(average=False, window=window) if can_pick(window) and window.overlaps:
            return link("overlapping max-pool")
        case nodes.Rescale() if factors := _factors(graph, target, node, axis):
            return link("scale", *factors[1:])
        case nodes.Upsample() if math.prod(node.sizes) <= MOST_TAPS:
            return link("upsampling")
        # A shard cannot draw its part of the whole batch's mask.
        case nodes.Dropout() if axis == len(node.input.shape) - 1 and target.shards == 1:
            return link("dropout")
        case nodes.Mean():
            rest = _excitation(graph, node)
            return link("squeeze-and-excite", *rest) if rest else link("global pool")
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
    """Returns whether a node may be among those that compute a gate."""
    if isinstance(node, nodes.Activation):
        return not node.seed
    if isinstance(node, nodes.Rescale):
        return node.is_number
    return isinstance(node, nodes.Conv | nodes.Bias | nodes.Shift | nodes.Reshape)


def _excitation(graph: Graph, mean: nodes.Mean) -> list[Node]:
    """Returns the nodes that turn the means into a gate, and the one that applies it."""
    found: list[Node] = []
    x = mean.output
    while (node := graph.after(x)) and _is_small(node):
        found.append(node)
        x = node.output
    if not isinstance(node, nodes.Scale) or node.inputs != (mean.input, x):
        return []
    in_time = graph.deadline(found) > graph.positions[node]
    return [*found, node] if in_time and node.axis == mean.axis else []
