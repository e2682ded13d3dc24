"""Judges which layers are faster in the kernels than under XLA or oneDNN."""

from collections.abc import Sequence

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import (
    Activation,
    Cast,
    GroupNorm,
    LayerNorm,
    Multiply,
    Node,
    Opaque,
    Rescale,
    Scale,
    Value,
)
from keras_fused.planner.cost.convolution import algorithm, gemm_gains, outruns
from keras_fused.planner.cost.model import is_bound_by_launches
from keras_fused.planner.patterns.blocks import Block
from keras_fused.planner.patterns.memory_bound import Group, MemoryBound
from keras_fused.planner.patterns.terms import find_terms
from keras_fused.planner.target import Target

ONEDNN_IS_AS_FAST = "in inference on a CPU, stock layers run it as fast"


class Gains:
    """Judges the groups at the ends of a region. Those between two that gain are always taken."""

    def __init__(self, graph: Graph, target: Target, groups: Sequence[Group]) -> None:
        self.graph, self.target = graph, target
        self.blocks = {group.output: group for group in groups if isinstance(group, Block)}
        self.memory_bound = {
            node for group in groups if isinstance(group, MemoryBound) for node in group.nodes
        }
        self.around_depthwise = set()
        for block in self.blocks.values():
            first = self.blocks.get(block.main.source)
            first = first if first and _is_separable(first, block) else block
            if block.main.norm and first.main.is_small_depthwise:
                self.around_depthwise |= {first, block}
                # A depthwise kernel applies whatever comes before it as it loads.
                if first.main.source in self.blocks and graph.after(first.main.source):
                    self.around_depthwise.add(self.blocks[first.main.source])

    def trimmed(self, region: list[Group]) -> list[Group]:
        """Returns a region without its first groups that gain nothing, or else without its last."""
        readers = {group.main.source: group for group in region if isinstance(group, Block)}
        terms = find_terms(region, self.target)
        upsamplings = {term.upsampling for each in terms.values() for term in each}
        kept: list[Group] = []
        made: set[Value] = set()
        for group in region:
            is_inside = not made.isdisjoint(group.inputs) or group.anchor in upsamplings
            if is_inside or self._starts(group, readers.get(group.outputs[0])):
                kept.append(group)
                made.update(group.outputs)
        last = region[-1]
        has_terms = isinstance(last, Block) and last.main in terms
        if kept == region and not (has_terms or self._ends(last)):
            kept.pop()
            # Ending in a bare convolution lets the region recompute the tensor that it reads.
            if isinstance(last, Block) and last.main.conv and not (last.main.bias or last.is_raw):
                kept.append(Block(last.main._replace(norm=None)))
        return kept

    def _starts(self, group: Group, reader: Block | None = None) -> bool:
        """Most convolutions are worth starting with only for a batch norm after them."""
        if isinstance(group, MemoryBound):
            is_loaded = group.kind == "activation" and reader in self.around_depthwise
            return is_loaded or group.kind == "bilinear upsampling"
        if group.main.norm or group.pool:
            return self._gains(group)
        if self._gains_without_a_norm(group):
            return True
        if reader and group.activation and reader.main.norm and not reader.main.conv:
            return self._gains(reader) or self._is_implicit_gemm(group)
        return bool(reader and _is_separable(group, reader) and self._starts(reader))

    def _ends(self, group: Group) -> bool:
        if isinstance(group, Block):
            # A bias or an activation would cost any other convolution a pass of its own.
            if self._gains_without_a_norm(group):
                return True
            main = group.main
            may_end = main.norm or main.is_pointwise or group.pool or group.is_raw
            return bool(may_end) and self._gains(group)
        if group.kind in ("dropout", "global pool"):  # which save a pass only behind a batch norm
            block = self.blocks.get(group.inputs[0])
            return bool(block and block.main.norm and not block.shortcut)
        # XLA merges these into their readers.
        return group.kind not in ("activation", "split", "subsampling", "upsampling", "scale")

    def _gains(self, block: Block) -> bool:
        """Returns whether a block saves more passes than it keeps XLA from saving."""
        main, target = block.main, self.target
        if not target.xla or block.pool or block in self.around_depthwise:
            return True
        folds = main.is_pointwise and block.function.is_rectifier
        if folds and gemm_gains(target, main.source.dtype, *main.widths):
            return True
        if main.norm and self._is_implicit_gemm(block):
            return True
        if main.conv and len(main.window.size) == 3:
            # XLA's convolution wants its channels first, and so a transpose on each side.
            return False
        if not (main.measures if main.norm else target.training):
            return False  # XLA too applies frozen statistics in one pass
        if len(block.output.shape) == 2 and is_bound_by_launches(block.output, target):
            return False  # XLA sums a few rows in the same launch that normalises them
        readers = (
            node for node in self.graph.readers[block.output] if node not in self.memory_bound
        )
        return not any(_absorbs(node, block) for node in readers)

    def _gains_without_a_norm(self, block: Block) -> bool:
        """The backend is slow at the gradients of a wide depthwise window, and of few channels."""
        main = block.main
        if main.norm or not (self.target.gpu and self.target.training):
            return False
        if main.is_depthwise:
            return not main.is_small_depthwise or main.window.size[0] == 7
        # The region of a group or layer norm takes in the convolution that reads it.
        before = self.graph.before(main.source)
        before = self.graph.before(before.input) if isinstance(before, Activation) else before
        return outruns(self.target, main) and not isinstance(before, GroupNorm | LayerNorm)

    def _is_implicit_gemm(self, block: Block) -> bool:
        conv = block.main.conv
        return bool(conv and algorithm(self.target, block.main, conv.kernel) == "implicit gemm")


def _absorbs(reader: Node | None, block: Block) -> bool:
    """XLA would apply a batch norm within a product, or within an activation that is left."""
    kind = reader.kind if isinstance(reader, Opaque) else ""
    activates = kind == "activation" or isinstance(reader, Activation)
    multiplies = kind == "product" or isinstance(reader, Multiply | Scale | Rescale)
    return multiplies or (activates and not block.activation)


def _is_separable(first: Block, second: Block) -> bool:
    depthwise = first.main.conv is not None and first.main.conv.depthwise
    return depthwise and first.is_raw and second.main.is_pointwise


def beats_onednn(region: Sequence[Group], target: Target) -> bool:
    """On a CPU, inference is all arithmetic, but for the small depthwise convolutions.

    An activation with an exponential is faster in oneDNN by more than the passes saved.
    """
    blocks = [group for group in region if isinstance(group, Block)]
    if not target.infers_with_onednn or any(block.main.measures for block in blocks):
        return True
    sizes = {block.main.window.size for block in blocks if block.main.is_small_depthwise}
    return sizes == {(3, 3)} and all(u.function.kind in ("rectifier", "hard_silu") for u in blocks)


def norm_beats_xla(graph: Graph, norm: Node, output: Value) -> bool:
    """XLA would merge a transpose or a cast into its norm, and a batch of rows is too small."""
    is_last = not isinstance(norm, GroupNorm) or norm.axis == len(output.shape) - 1
    return is_last and len(output.shape) > 2 and not isinstance(graph.after(output), Cast)
