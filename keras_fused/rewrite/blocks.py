"""Finds blocks: a convolution and its batch norm, with the sum, activation and pool after them."""

import dataclasses
from typing import NamedTuple

from keras import KerasTensor, layers

from keras_fused.ops.chain.units import LINEAR, Activation, Branch, Pool, Unit
from keras_fused.rewrite import spellings
from keras_fused.rewrite.graph import Graph, Node
from keras_fused.rewrite.spellings import channel_axis, dtypes, is_a


class Arm(NamedTuple):
    """The nodes between `source` and a block's sum. Any may be missing, and the dropout is idle."""

    source: KerasTensor
    pad: Node | None = None
    conv: Node | None = None
    norm: Node | None = None
    dropout: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self[1:] if node]

    @property
    def axis(self) -> int:
        node = self.norm or self.conv
        assert node
        return channel_axis(node)

    @property
    def is_separable(self) -> bool:
        return self.conv is not None and isinstance(self.conv.op, layers.SeparableConv2D)

    @property
    def is_pointwise(self) -> bool:
        if self.conv is None or self.pad or not isinstance(self.conv.op, layers.Conv2D):
            return False
        return tuple(self.conv.op.kernel_size) == (1, 1) and self.conv.op.groups == 1


@dataclasses.dataclass(eq=False)
class Block:
    """The nodes of one `Step`.

    Attributes:
        anchor: The last node that needs a tensor from outside, or that changes any state.
        tail: The nodes after the arms, in order.
        ends_chain: Whether no block may follow it in a chain.
    """

    main: Arm
    anchor: Node
    shortcut: Arm | None = None
    tail: list[Node] = dataclasses.field(default_factory=list)
    activation: Activation = LINEAR
    pool: Pool | None = None
    ends_chain: bool = False

    @property
    def arms(self) -> list[Arm]:
        return [self.main] if self.shortcut is None else [self.main, self.shortcut]

    @property
    def nodes(self) -> list[Node]:
        return [*(node for arm in self.arms for node in arm.nodes), *self.tail]

    @property
    def output(self) -> KerasTensor:
        return self.nodes[-1].output

    def accepts(self, *nodes: Node | None) -> bool:
        return len(dtypes(*self.nodes, *nodes)) == 1


def find_blocks(graph: Graph, training: set[Node]) -> list[Block]:
    """Returns every block, in the order of their anchors."""
    blocks: dict[KerasTensor, Block] = {}
    for node in graph.nodes:
        if is_a(node, "BatchNormalization") or spellings.is_convolution(node):
            if block := _start(graph, node):
                blocks[node.output] = block
        elif spellings.is_pairwise(node, "Add"):
            _join(graph, node, blocks, training)
    found = (_finished(graph, block) for block in blocks.values())
    return sorted(filter(None, found), key=lambda block: block.anchor.position)


def _feeds_norm(graph: Graph, conv: Node | None) -> bool:
    if conv is None or not spellings.is_convolution(conv):
        return False
    norm = graph.after(conv.output)
    if norm is None or not is_a(norm, "BatchNormalization"):
        return False
    return channel_axis(conv) == channel_axis(norm) and len(dtypes(conv, norm)) == 1


def _start(graph: Graph, last: Node) -> Block | None:
    """Returns the block of one arm, which ends in a batch norm or in a convolution without one."""
    if is_a(last, "BatchNormalization"):
        before = graph.before(last.input)
        conv, norm = before if _feeds_norm(graph, before) else None, last
    elif _feeds_norm(graph, last):
        return None
    else:
        conv, norm = last, None
    pad = conv and graph.before(conv.input)
    if not spellings.pads_for(pad, conv) or len(dtypes(pad, conv)) > 1:
        pad = None
    arm = Arm((pad or conv or last).input, pad, conv, norm)
    # A shared batch norm must keep its turn, for its moving statistics to move in the same order.
    return Block(arm, last, ends_chain=bool(norm) and graph.uses[id(last.op)] > 1)


def _join(graph: Graph, add: Node, blocks: dict[KerasTensor, Block], training: set[Node]) -> None:
    """Merges the blocks that only `add` reads into one that ends with it."""
    arms = []
    for x in add.inputs:
        dropout = graph.before(x)
        if not dropout or not is_a(dropout, "Dropout") or (dropout in training and dropout.op.rate):
            dropout = None
        end = dropout.input if dropout else x
        block = blocks.get(end) if graph.after(end) else None
        if block and not block.tail and not block.ends_chain and block.accepts(dropout, add):
            arms.append((block.main._replace(dropout=dropout), end, x))
    if not arms:
        return

    def rank(arm: Arm) -> tuple[bool, int]:
        producer = graph.producers.get(arm.source)
        return bool(arm.norm), producer.position if producer else -1

    (main, end, operand), *rest = sorted(arms, key=lambda each: rank(each[0]), reverse=True)
    if not main.norm and not main.is_pointwise:
        return
    shortcut = Arm(next(x for x in add.inputs if x is not operand))
    for arm, other_end, _ in rest:
        is_path = not arm.is_separable if arm.norm else arm.is_pointwise
        if is_path and arm.axis == main.axis and blocks[end].accepts(*arm.nodes):
            shortcut = arm
            del blocks[other_end]
    del blocks[end]
    blocks[add.output] = Block(main, add, shortcut, [add])


def _finished(graph: Graph, block: Block) -> Block | None:
    """Returns the block with all that it gains from taking in, or `None` if it gains nothing."""
    main, whole = block.main, dataclasses.replace(block, tail=list(block.tail))
    _take_tail(graph, whole)
    if main.norm or (main.is_pointwise and not whole.pool):
        return whole
    feeds_norm = any(is_a(node, "BatchNormalization") for node in graph.readers[whole.output])
    if whole.pool and feeds_norm and is_a(main.conv, "Conv2D"):
        return whole  # the stem of a pre-activation network
    assert main.conv
    # A bias or an activation would cost any other convolution a pass of its own.
    return None if main.conv.op.use_bias and not main.is_pointwise else block


def _take_tail(graph: Graph, block: Block) -> None:
    """Takes in the activation and the max-pool after a block."""
    node = graph.after(block.output)
    if node and (activation := spellings.activation(node)) and block.accepts(node):
        block.activation = activation
        block.tail.append(node)
        node = graph.after(node.output)
    pad = None
    if node and spellings.pads_for(node, graph.after(node.output)):
        pad, node = node, graph.after(node.output)
    if not node or not is_a(node, "MaxPooling2D") or block.shortcut:
        return
    pool = spellings.pool(node, pad)
    fits = channel_axis(node) == block.main.axis and block.accepts(pad, node)
    if fits and Unit(Branch(), block.activation, pool=pool).fuses_pool:
        block.pool, block.ends_chain = pool, True
        block.tail += [pad, node] if pad else [node]
