"""What each card can do, and the time and the memory that an op or a stock node takes on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_fused.ir import nodes
from keras_fused.ir.nodes import FLOATS, Node, Value
from keras_fused.ir.ops import Op
from keras_fused.ir.sizes import bytes_moved, bytes_of, nominal_shape
from keras_fused.planner.target import LANES, Target


class Card(NamedTuple):
    """The first three are a maker's figures. An intensity is in multiply-adds for each element.

    Attributes:
        bandwidth: In bytes a second.
        rate: In multiply-adds of 16 bits a second.
        launch: The seconds that a kernel takes however small it is.
        gemm_intensity: Above this for each element moved, our GEMM is limited by arithmetic. The
            backend's is then so much faster that the passes around it do not matter.
        implicit_intensity: For each element that our implicit GEMM saves moving, the backend's
            convolution makes up in this much arithmetic. It is half as much in float32.
    """

    bandwidth: float
    rate: float
    launch: float
    gemm_intensity: float = 0
    implicit_intensity: float = 0


CPU = Card(bandwidth=5e10, rate=5e11, launch=1e-5)
CARDS = {
    75: Card(bandwidth=3.2e11, rate=3.2e13, launch=4e-6, gemm_intensity=320),
    80: Card(1.6e12, 1.6e14, 4e-6, gemm_intensity=320, implicit_intensity=96),
    90: Card(3.35e12, 4.9e14, 4e-6, gemm_intensity=math.inf, implicit_intensity=320),
}
# A GEMM repeats its prologue for every tile of columns, each time for this share of the time that
# it takes to move its input.
_TILE, _RECTIFIER_PROLOGUE, _SMOOTH_PROLOGUE = 128, 0.8, 1.6
# With strides, a data gradient stages each pixel several times, unless it has so few vectors that
# they stay in shared memory. Its prologue then takes as long as this many moves of its input.
_STAGED_VECTORS, _STRIDED_PROLOGUE = 16, 6
# Not keeping a tensor for the backward pass is worth the time of moving it this often.
_MOVES_FOR_MEMORY = 2
_MOVES_FOR_A_CUT = 4  # a store and a load, of the tensor and of its gradient
_SAVED_MOVES, _EXTRA_LAUNCHES = 6, 2


def card_of(target: Target) -> Card:
    return CARDS[min(target.generations, default=80)] if target.gpu or target.generations else CPU


def seconds(op: Op, target: Target) -> float:
    """Returns an op's time. That of a GEMM's own arithmetic is left out, as fusing keeps it."""
    card = card_of(target)
    moved = bytes_moved(op, target.batch) + _prologue_bytes(op, target) + _staged_bytes(op, target)
    return card.launch + moved / card.bandwidth


def _prologue_bytes(op: Op, target: Target) -> float:
    """Returns the bytes that could be moved in the time of a GEMM's prologue."""
    gemm = next((each for each in op.members if each.name in _GEMMS), None)
    if not gemm or gemm.input not in (each.output for each in op.members):
        return 0
    width, columns = gemm.operands.get("weight", gemm.output).shape
    function = op.settings.get("x_function")
    is_cheap = "factor" not in op.operands and bool(function and function.is_rectifier)
    repeats = -(-(columns or 0) // _TILE)
    if (columns or 0) >= 2 * (width or 0):
        # A GEMM that widens is limited by its epilogue. Its wgrad takes a ReLU on one tile.
        is_relu = is_cheap and not (function and function.slope)
        is_light = gemm.name == "gemm_wgrad" and is_relu and (width or 0) <= _TILE
        repeats = 1 if is_light else _TILE
    elif is_cheap and any(getattr(each.context, "is_large", False) for each in op.members):
        repeats = 1  # since its memory is worth any number
    share = _RECTIFIER_PROLOGUE if is_cheap else _SMOOTH_PROLOGUE
    return repeats * share * bytes_of([gemm.input], target.batch)


_GEMMS = ("gemm", "folded_gemm", "gemm_wgrad")


def _staged_bytes(op: Op, target: Target) -> float:
    """Returns the same for batch norm's gradient in an implicit GEMM, which strides slow down."""
    if "y_norm" not in op.operands or max((window := op.settings["window"]).strides) == 1:
        return 0
    grad = op.operands["grad"]
    stays = not window.transposed and grad.width <= _STAGED_VECTORS * LANES[grad.dtype]
    return 0 if stays else _STRIDED_PROLOGUE * bytes_of([grad], target.batch)


def seconds_for_memory(x: Value, target: Target) -> float:
    """Returns how much time it is worth not to keep a tensor."""
    return _MOVES_FOR_MEMORY * bytes_of([x], target.batch) / card_of(target).bandwidth


def is_bound_by_launches(x: Value, target: Target) -> bool:
    """Returns whether the passes that fusing a batch norm saves take less than its launches."""
    card = card_of(target)
    return (
        _SAVED_MOVES * bytes_of([x], target.batch) / card.bandwidth < _EXTRA_LAUNCHES * card.launch
    )


def seconds_for_a_cut(target: Target) -> float:
    """Returns the time for each byte that leaves a segment, which no kernel can fuse across."""
    return _MOVES_FOR_A_CUT / card_of(target).bandwidth


def writes_again(producer: Op, readers: Sequence[Op], is_first: bool, is_shared: bool) -> bool:
    """Returns whether a backward kernel is to store a forward value again, for these readers.

    That costs one store. A block's output is worth it before a depthwise convolution without a
    prologue, and before the backend's convolution unless it `is_shared` with another forward op.
    Before any other of ours it slows an epilogue, which pays only for a wide tensor: an excited
    one, one of a dense block, or a pre-activation that `is_first` in its region.
    """
    if producer.name != "normalize":
        return True
    if [reader.name for reader in readers] == ["DepthwiseWgrad"]:
        return "x2" not in producer.operands
    if is_shared or len(readers) > 1:
        return False
    if readers[0].name == "conv_kernel_grad" or readers[0].operands.get("grad") is producer.output:
        return readers[0].context == "backend" or "x2" not in producer.operands
    return readers[0].parts[-1].name == "gemm_wgrad" and (is_first or producer.context.accumulates)


def node_seconds(node: Node, target: Target) -> float:
    """Returns the time of a node's forward pass, from its outputs and its arithmetic."""
    card, arithmetic = card_of(target), 0
    if isinstance(node, nodes.Conv):
        each = math.prod(nominal_shape(node.kernel)) // max(node.output.shape[node.axis] or 1, 1)
        arithmetic = math.prod(nominal_shape(node.output, target.batch)) * each
    elif isinstance(node, nodes.Attention):
        keys = nominal_shape(node.inputs[1])[1]
        arithmetic = 2 * keys * math.prod(nominal_shape(node.output, target.batch))
    return bytes_of(node.outputs, target.batch) / card.bandwidth + arithmetic / card.rate


def kept_by(node: Node) -> list[Value]:
    """Returns what the backend's autodiff is likely to keep of a node that is in no region."""
    match node:
        case nodes.Conv():
            return [] if node.frozen and not node.lora else [node.input]
        case nodes.Activation():
            return [node.output if node.function.rises else node.input]
        case nodes.Dropout():
            return [node.output.like(dtype="bool")]
        case nodes.Attention():
            batch, queries, heads, _ = node.input.shape
            scores = node.input.like((batch, heads, queries, node.inputs[1].shape[1]))
            is_flash = node.by_cudnn and node.input.dtype in ("float16", "bfloat16")
            return [*node.inputs[:3], *[scores] * (not is_flash)]
        case nodes.Norm() | nodes.GroupNorm() | nodes.LayerNorm() | nodes.Pool(average=False):
            return [node.input]
        case nodes.Multiply() | nodes.Scale() | nodes.Opaque():
            return [x for x in node.inputs if x.dtype in FLOATS]
    return []
