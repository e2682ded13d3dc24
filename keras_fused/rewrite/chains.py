"""Links blocks into the longest chains that are safe, and that gain."""

import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from keras import KerasTensor, layers

from keras_fused import native
from keras_fused.layers.steps import Path, Step, run_steps
from keras_fused.native import Tensor
from keras_fused.ops.chain.convolutions import DepthwiseConvolver
from keras_fused.ops.chain.units import LINEAR
from keras_fused.rewrite import spellings
from keras_fused.rewrite.blocks import Arm, Block, find_blocks
from keras_fused.rewrite.graph import Graph, Node
from keras_fused.rewrite.group import Conditions, Group

_ACTIVATIONS = (layers.Activation, layers.ELU, layers.PReLU, layers.ReLU)


def find_chains(graph: Graph, conditions: Conditions) -> Iterator[Group]:
    """Yields a group for each chain."""
    training = _expected_training(graph, conditions.training)

    blocks = find_blocks(graph, training)
    # A depthwise kernel applies whatever comes before it as it loads.
    loaded = {b.main.source for b in blocks if b.main.norm and _slides(b.main)}

    def is_idle(block: Block) -> bool:
        gains = block.output in loaded and graph.after(block.output) is not None
        return conditions.against_xla and not gains and not _beats_xla(graph, block, training)

    pending = _runs(blocks)
    while pending:
        for chain in _closed_pieces(graph, pending.pop()):
            # A convolution is worth taking only for the batch norm before or after it.
            starts = (i for i, b in enumerate(chain) if (b.main.norm or b.pool) and not is_idle(b))
            kept = chain[next(starts, len(chain)) :]
            while kept and is_idle(kept[-1]):
                kept += _convolution_of(kept.pop())
            if kept and kept != chain:
                pending.append(kept)
            elif kept and (not conditions.against_onednn or _beats_onednn(chain, training)):
                yield _group(chain)


def _convolution_of(block: Block) -> list[Block]:
    """Ending a chain in a bare convolution lets it drop the tensor that the convolution reads."""
    main = block.main
    if not main.norm or not main.conv or main.conv.op.use_bias:
        return []
    return [Block(Arm(main.source, main.pad, main.conv), main.conv)]


def _expected_training(graph: Graph, training: bool) -> set[Node]:
    """In Keras, a `training` argument to one layer also holds for those that run after it."""
    found = set()
    for node in graph.nodes:
        training = bool(node.kwargs.get("training", training))
        if training:
            found.add(node)
    return found


def _runs(blocks: Sequence[Block]) -> list[list[Block]]:
    """Puts each block behind the one whose output it takes, if no other has that place."""
    runs: list[list[Block]] = []
    open_runs: dict[KerasTensor, list[Block]] = {}
    for block in blocks:
        run = open_runs.get(block.main.source, [])
        if run and run[-1].accepts(*block.nodes) and run[-1].main.axis == block.main.axis:
            del open_runs[block.main.source]
        else:
            runs.append(run := [])
        run.append(block)
        if not block.ends_chain:
            open_runs[block.output] = run
    return runs


def _closed_pieces(graph: Graph, run: list[Block]) -> Iterator[list[Block]]:
    """Cuts a run after each block whose output is read outside the rest of its piece."""
    end = len(run)
    inside: set[Node | None] = set()
    for index in range(len(run) - 1, 0, -1):
        inside.update(run[index].nodes)
        if not inside.issuperset(graph.readers[run[index - 1].output]):
            yield run[index:end]
            end, inside = index, set()
    yield run[:end]


def _beats_xla(graph: Graph, block: Block, training: set[Node]) -> bool:
    """Returns whether a block at the end of a chain saves more passes than it keeps XLA from."""
    main = block.main
    if main.norm and _slides(main):
        return True
    if block.pool or (main.is_pointwise and block.activation.is_rectifier and _multiplies(main)):
        return True
    if (main.norm or main.conv) not in training or (main.norm and not main.norm.op.trainable):
        return False  # XLA too applies frozen statistics in one pass
    # XLA would apply the batch norm within a gate or an activation that the kernels lack.
    readers = [node for node in graph.readers[block.output] if node]
    activated = block.activation == LINEAR and any(isinstance(n.op, _ACTIVATIONS) for n in readers)
    return not activated and not any(spellings.is_a(node, "Multiply") for node in readers)


def _beats_onednn(chain: list[Block], training: set[Node]) -> bool:
    """On a CPU, inference is all arithmetic, but for the depthwise convolutions."""
    return any(block.anchor in training or _slides(block.main) for block in chain)


def _slides(arm: Arm) -> bool:
    """Returns whether an arm starts with a convolution that the depthwise kernels serve."""
    if arm.conv is None:
        return False
    path = Path(arm.conv.op, None, spellings.zeros(arm.pad))
    path = _halves(path)[0] if arm.is_separable else path
    convolution = path.convolution()
    assert convolution
    return DepthwiseConvolver.serves(convolution, path.conv.kernel.shape)


def _multiplies(arm: Arm) -> bool:
    assert arm.conv
    conv = arm.conv.op
    return native.matrix_kernels_serve(conv.compute_dtype, *conv.kernel.shape[2:])


def _group(chain: list[Block]) -> Group:
    inner = {block.output for block in chain}
    sources = dict.fromkeys(arm.source for block in chain for arm in block.arms)
    inputs = [x for x in sources if x not in inner][::-1]  # the first block reads the last
    arms = [arm for block in chain for arm in block.arms]
    counts = {
        "convolution": sum(bool(arm.conv) for arm in arms),
        "batch norm": sum(bool(arm.norm) for arm in arms),
        "sum": len(arms) - len(chain),
        "activation": sum(block.activation != LINEAR for block in chain),
        "max-pool": sum(bool(block.pool) for block in chain),
    }
    pattern = ", ".join(f"{n} {name}s" if n > 1 else name for name, n in counts.items() if n)
    nodes = sorted((node for block in chain for node in block.nodes), key=lambda n: n.position)
    compute = functools.partial(_compute, chain, inputs)
    return Group(pattern, nodes, chain[-1].anchor, inputs, chain[-1].output, compute)


def _compute(
    chain: list[Block], inputs: list[KerasTensor], values: list[Tensor], training: set[Node]
) -> Tensor:
    def path(arm: Arm) -> Path:
        conv, norm = (node and node.op for node in (arm.conv, arm.norm))
        return Path(conv, norm, spellings.zeros(arm.pad), arm.norm in training)

    dropouts = (arm.dropout for block in chain for arm in block.arms if arm.dropout)
    if any(node in training and node.op.rate for node in dropouts):
        return None
    numbers = {x: number for number, x in enumerate(inputs)}
    steps = []
    for block in chain:
        main = path(block.main)
        if block.main.is_separable:
            depthwise, main = _halves(main)
            steps.append(Step(depthwise))
        step = Step(main, block.activation, pool=block.pool)
        if block.shortcut:
            source = numbers[block.shortcut.source]
            step = step._replace(shortcut=path(block.shortcut), source=source)
        numbers[block.output] = len(inputs) + len(steps)
        steps.append(step)
    return run_steps(steps, values, chain[0].main.axis)


def _halves(separable: Path) -> tuple[Path, Path]:
    """Splits the path of a `SeparableConv2D` into its two convolutions."""
    conv = separable.conv
    window = {name: getattr(conv, name) for name in ("strides", "padding", "dilation_rate")}
    depthwise = SimpleNamespace(
        kernel=conv.depthwise_kernel, bias=None, depth_multiplier=conv.depth_multiplier, **window
    )
    window = {"strides": (1, 1), "padding": "same", "dilation_rate": (1, 1)}
    pointwise = SimpleNamespace(kernel=conv.pointwise_kernel, bias=conv.bias, **window)
    return Path(depthwise, None, separable.padding), separable._replace(conv=pointwise)
