"""Finds blocks: a convolution and its batch norm, with the sum, activation and pool after them."""

import dataclasses
import math
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import (
    Activation,
    Add,
    Bias,
    Cast,
    Conv,
    GroupNorm,
    LayerNorm,
    Node,
    Norm,
    Opaque,
    Pad,
    Pool,
    Seed,
    Value,
)
from keras_fused.ir.settings import LINEAR, Function, Shape, Window
from keras_fused.planner.target import MULTIPLE, WIDEST, Target

_LARGEST_POOL = 16
_MOST_CONV_TAPS, _LARGEST_SPAN = 120, 1024  # in cc/kernels/convolution/convolution.h
_MOST_DEPTHWISE_TAPS = 4096  # in cc/kernels/depthwise/runs.h
MOST_TAPS = 64  # of a cell, in cc/kernels/memory_bound/cells.h


class Branch(NamedTuple):
    """The nodes between `source` and a block's sum. Any of them may be missing."""

    source: Value
    pad: Pad | None = None
    conv: Conv | None = None
    bias: Bias | None = None
    norm: Norm | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self[1:] if node]

    @property
    def axis(self) -> int:
        node = self.norm or self.conv
        assert node
        return node.axis

    @property
    def window(self) -> Window:
        assert self.conv
        return _padded(self.conv.window, self.pad)

    @property
    def widths(self) -> Shape:
        """The last two sizes of its convolution's kernel."""
        return self.conv.kernel.shape[-2:] if self.conv else ()

    @property
    def groups(self) -> int:
        """Those of its convolution, which are one for a depthwise or a transposed one."""
        assert self.conv
        if self.conv.depthwise or self.window.transposed:
            return 1
        return (self.source.shape[self.axis] or 0) // (self.widths[0] or 1)

    @property
    def spreads_nan(self) -> bool:
        """Whether batch statistics take a NaN or an infinity in one row to every other."""
        return self.norm is not None and self.norm.mode == "batch"

    @property
    def measures(self) -> bool:
        """Whether its batch norm uses the statistics of the batch."""
        return self.norm is not None and self.norm.mode != "frozen"

    @property
    def is_pointwise(self) -> bool:
        """Whether its convolution is a GEMM: 1x1, and without groups."""
        plain = self.conv is not None and not self.conv.depthwise
        return plain and self.window.is_pointwise and self.groups == 1

    @property
    def is_depthwise(self) -> bool:
        """Whether some depthwise kernel serves its convolution, which may be spelled by groups."""
        if not self.conv or self.conv.window.transposed:
            return False
        (depth, filters), window = self.widths, self.window
        if not (filters == 1 if self.conv.depthwise else depth == 1 < self.groups == filters):
            return False
        axes = zip(window.strides, window.dilation, window.zeros, window.spans, strict=True)
        slides = all(
            (stride == 1 or (stride, gap) == (2, 1)) and max(zeros) < span <= _LARGEST_SPAN
            for stride, gap, zeros, span in axes
        )
        channels = (depth or 0) * (filters or 0)
        return slides and math.prod(window.size) <= _MOST_DEPTHWISE_TAPS and channels <= WIDEST

    @property
    def is_small_depthwise(self) -> bool:
        """Whether those with a prologue and an epilogue do, which hold a whole window at once."""
        if not self.is_depthwise:
            return False
        size, strides, _, dilation, _ = self.window
        usual = size in ((3, 3), (5, 5), (7, 7)) and strides in ((1, 1), (2, 2))
        return usual and dilation == (1, 1)

    def channels_of(self, kernel: Value) -> tuple[int, int]:
        """Returns the channels that one group reads, and those that all give."""
        first, second = kernel.shape[-2] or 0, kernel.width
        return (second, first) if self.window.transposed else (first, second)

    def is_stem(self, kernel: Value) -> bool:
        """Returns whether it reads as few channels as an image or a recording has."""
        is_plain = self.groups == 1 and not self.window.transposed
        return is_plain and self.channels_of(kernel)[0] < 2 * MULTIPLE

    def has_few_filters(self, kernel: Value) -> bool:
        """Returns whether it gives as few channels, which then get zero ones for its call alone."""
        is_plain = self.groups == 1 and not self.is_pointwise
        return is_plain and self.channels_of(kernel)[1] < 2 * MULTIPLE

    def has_implicit_gemm(self, target: Target, kernel: Value) -> bool:
        """Returns whether those kernels serve its convolution. `kernel` has any zero channels."""
        if not self.conv or self.conv.depthwise:
            return False
        window, dtype, (depth, filters) = self.window, self.source.dtype, self.channels_of(kernel)
        has_filters = self.has_few_filters(kernel) or target.has_gemm(dtype, filters)
        if not (has_filters and target.has_gemm(dtype)) or min(target.generations) < 80:
            return False
        if window.transposed and not (
            all(self.source.shape[1:]) and _is_a_gradient(window, target)
        ):
            return False
        taps, spans = math.prod(window.size), window.spans
        touches = all(max(zeros) < span for zeros, span in zip(window.zeros, spans, strict=True))
        fits = taps <= _MOST_CONV_TAPS and math.prod(spans) <= _LARGEST_SPAN
        fits &= taps * depth * filters < 1 << 28 and max(window.strides) <= 2
        return (
            fits
            and touches
            and (self.is_stem(kernel) or target.has_gemm(dtype, depth * self.groups))
        )


def _is_a_gradient(window: Window, target: Target) -> bool:
    """Returns whether a transposed window reaches every output, and is cropped as by the kernels.

    On PyTorch, Keras may take an odd number of pixels off the other side.
    """
    overlaps = [span - stride for span, stride in zip(window.spans, window.strides, strict=True)]
    may_differ = target.torch and window.padding == "same" and any(n % 2 for n in overlaps)
    return min(overlaps) >= 0 and not may_differ


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """`pool(activation(main + shortcut))`, of which only the main branch must exist."""

    main: Branch
    shortcut: Branch | None = None
    add: Add | None = None
    activation: Activation | None = None
    pool_pad: Pad | None = None
    pool: Pool | None = None

    @property
    def branches(self) -> list[Branch]:
        return [self.main, self.shortcut] if self.shortcut else [self.main]

    @property
    def has_two_branches(self) -> bool:
        """Whether its shortcut is more than a tensor that is added."""
        return bool(self.shortcut and self.shortcut.nodes)

    @property
    def nodes(self) -> list[Node]:
        tail = (self.add, self.activation, self.pool_pad, self.pool)
        return [*(node for branch in self.branches for node in branch.nodes), *filter(None, tail)]

    @property
    def anchor(self) -> Node:
        """The last node that needs a tensor from outside, or that has any state."""
        if self.activation and self.activation.weights:
            return self.activation
        return self.add or self.main.nodes[-1]

    @property
    def alpha(self) -> Value | None:
        return self.activation.alpha if self.activation else None

    @property
    def seed(self) -> Seed | None:
        return self.activation.seed if self.activation else None

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(branch.source for branch in self.branches)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output,)

    @property
    def axis(self) -> int:
        return self.main.axis

    @property
    def ends_a_region(self) -> bool:
        return self.pool is not None

    @property
    def function(self) -> Function:
        return self.activation.function if self.activation else LINEAR

    @property
    def pool_window(self) -> Window | None:
        return _padded(self.pool.window, self.pool_pad) if self.pool else None

    @property
    def is_biased(self) -> bool:
        """Whether it has no batch norm, and at most a rectifier whose output tells its slope."""
        is_plain = not (self.main.norm or self.shortcut or self.pool or self.is_raw)
        return is_plain and self.function.rises

    @property
    def is_raw(self) -> bool:
        """Whether it only convolves. It may measure its output, but does not normalise it."""
        norm = self.main.norm
        return self.nodes[-1] is self.main.conv or bool(norm and norm.mode == "measure")


def is_tiling(pool: Pool) -> bool:
    """Returns whether a pool's windows lie side by side, as `Pool` needs them to."""
    lengths = [pool.input.shape[axis] for axis in pool.input.spatial_axes(pool.axis)]
    return 1 < math.prod(pool.window.size) <= MOST_TAPS and pool.window.tiles(lengths)


def can_pick(window: Window) -> bool:
    """Returns whether `NormalizePool` serves a max-pool, whose windows may overlap."""
    fits = max(*window.size, *window.strides) <= _LARGEST_POOL
    return fits and len(window.size) == 2 and window.always_touches_the_image


def _padded(window: Window, pad: Pad | None) -> Window:
    return window._replace(padding=pad.zeros) if pad else window


def pad_before(graph: Graph, node: Conv | Pool) -> Pad | None:
    """Returns the padding that a convolution or a pool can take as its own."""
    pad = graph.before(node.input)
    is_valid = not (
        node.window.padding == "same" or node.window.has_zeros or node.window.transposed
    )
    return pad if isinstance(pad, Pad) and is_valid and pad.axis == node.axis else None


def find_blocks(graph: Graph, target: Target) -> list[Block]:
    """Returns every block, in the order of their anchors."""
    blocks: dict[Value, Block] = {}  # by output, so far without activation and pool
    for node in graph.nodes:
        if isinstance(node, Conv) and node.window.size:
            pad = pad_before(graph, node)
            blocks[node.output] = Block(Branch((pad or node).input, pad, node))
        elif isinstance(node, Bias) and node.input in blocks and not _is_for_a_norm(graph, node):
            blocks[node.output] = Block(blocks.pop(node.input).main._replace(bias=node))
        elif isinstance(node, Norm):
            blocks[node.output] = Block(_branch_before(graph, node, blocks)._replace(norm=node))
        elif isinstance(node, Add):
            _join(graph, node, blocks)
    found = (_finished(graph, block, target) for block in blocks.values())
    return sorted(found, key=lambda block: graph.positions[block.anchor])


def _is_for_a_norm(graph: Graph, bias: Bias) -> bool:
    """A layer, RMS or group norm adds the bias before it as it loads."""
    is_last = bias.axis == len(bias.input.shape) - 1
    return is_last and isinstance(graph.after(bias.output), GroupNorm | LayerNorm)


def _branch_before(graph: Graph, norm: Norm, blocks: dict[Value, Block]) -> Branch:
    """Takes over the convolution that only this batch norm reads."""
    block = blocks.get(norm.input) if graph.after(norm.input) else None
    if not block or block.add or block.main.norm or block.main.axis != norm.axis:
        return Branch(norm.input)
    if graph.deadline(block.nodes) <= graph.positions[norm]:
        return Branch(norm.input)
    return blocks.pop(norm.input).main


def _join(graph: Graph, add: Add, blocks: dict[Value, Block]) -> None:
    """Merges the blocks that only `add` reads into one that ends with it."""

    def joins(x: Value) -> bool:
        if x not in blocks or blocks[x].add or not graph.after(x):
            return False
        in_time = graph.deadline(blocks[x].nodes) > graph.positions[add]
        return in_time and bool(blocks[x].main.norm or blocks[x].main.is_pointwise)

    def rank(x: Value) -> tuple[bool, int]:
        producer = graph.producers.get(blocks[x].main.source)
        return bool(blocks[x].main.norm), graph.positions[producer] if producer else -1

    if not (ends := sorted(filter(joins, add.inputs), key=rank, reverse=True)):
        return
    main = blocks.pop(ends[0]).main
    other = next(x for x in add.inputs if x is not ends[0])
    takes_other = other in ends and blocks[other].main.axis == main.axis
    blocks[add.output] = Block(main, blocks.pop(other).main if takes_other else Branch(other), add)


def _finished(graph: Graph, block: Block, target: Target) -> Block:
    """Returns the block with all that it gains from taking in."""
    if block.main.norm and block.is_raw:
        return block
    main, activated = block.main, _with_activation(graph, block, target)
    whole = _with_pool(graph, activated)
    if target.insist or not whole.pool or (main.norm and main.conv):
        return whole
    if main.conv:  # the stem of a pre-activation network
        feeds_norm = any(isinstance(node, Norm) for node in graph.readers[whole.output])
        return whole if feeds_norm and not main.conv.depthwise else activated
    # By itself, the pool lets the backward pass go on through whatever is before the batch norm.
    stands_alone = is_tiling(whole.pool) and not whole.pool_pad
    width = whole.output.shape[main.axis] or 0
    return activated if stands_alone and width % MULTIPLE == 0 else whole


def takes_activation(graph: Graph, node: Activation) -> bool:
    """Returns whether a kernel can stand in for an activation without any difference."""
    # Keras's losses take the logits from the sigmoid layer that gave them their input.
    may_leave = any(not n or isinstance(n, Opaque | Cast) for n in graph.readers[node.output])
    if node.function.kind == "sigmoid":
        return not may_leave
    # TensorFlow rounds GELU's constants to float32, and on a GPU SELU's.
    is_rounded = node.function.kind.endswith(("gelu", "selu"))
    return not (is_rounded and node.input.dtype == "float64")


def _with_activation(graph: Graph, block: Block, target: Target) -> Block:
    node = graph.after(block.output)
    if not isinstance(node, Activation) or not takes_activation(graph, node):
        return block
    if block.shortcut and not node.function.is_basic:
        return block
    if node.seed and target.shards > 1:  # a shard cannot draw its part of the whole batch's slopes
        return block
    if node.weights and block.axis != len(node.input.shape) - 1:
        return block
    return dataclasses.replace(block, activation=node)


def _with_pool(graph: Graph, block: Block) -> Block:
    """Takes in a 2D max-pool. The kernel picks before it activates, so that must never fall."""
    node = graph.after(block.output)
    pad = node if isinstance(node, Pad) else None
    pool = graph.after(pad.output) if pad else node
    if not isinstance(pool, Pool) or pool.average or pad_before(graph, pool) is not pad:
        return block
    window = _padded(pool.window, pad)
    if can_pick(window) and not block.shortcut and block.function.rises and pool.axis == block.axis:
        return dataclasses.replace(block, pool_pad=pad, pool=pool)
    return block
