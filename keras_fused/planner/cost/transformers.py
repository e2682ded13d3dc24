"""Chooses what is fused of an MLP and of attention."""

import math
from collections.abc import Sequence

from keras_fused.ir.nodes import Attention
from keras_fused.ir.settings import RELU
from keras_fused.ir.sizes import nominal_shape
from keras_fused.planner.patterns.dense import Dense
from keras_fused.planner.patterns.gates import Gate
from keras_fused.planner.target import MULTIPLE, Target

LONG = 2048  # keys, from which on the scores' memory outweighs a slow kernel
_FEWEST_QUERIES, _FEWEST_SCORES = 16, 32 * 32
_DEEPEST_FAST = {75: 64, 80: 128, 90: 256}  # for which whole heads fit in shared memory
_CACHED_WIDTH = 256  # the kernels of narrower layers fit in a cache
# Multiply-adds for each element moved. Below this, our last GEMM with the residual sum as its
# epilogue beats the backend's and a pass after it.
_RESIDUAL_INTENSITY = 200


def joins_gemms(target: Target, layers: Sequence[Dense]) -> bool:
    """Their kernels are copied side by side, which few rows do not repay, as in generating text."""
    x = layers[0].conv.input
    if len(layers) == 1 or None in x.shape[1:] or x.width < _CACHED_WIDTH:
        return True
    return math.prod(nominal_shape(x, target.batch)[:-1]) >= 2 * x.width


def has_gate_epilogue(target: Target, first: Sequence[Dense], gate: Gate, down: Dense) -> bool:
    """Returns whether our GEMM with a gate as its epilogue beats the backend's and a pass."""
    x, hidden = first[0].conv.input, down.conv.input.width
    # The kernel takes a plain MLP's hidden tensor in two halves as well.
    widths = x.width, hidden // (1 + gate.plain), hidden, down.width
    return target.generations == {90} and x.dtype != "float32" and target.has_gemm(x.dtype, *widths)


def mlp_gains(target: Target, first: Sequence[Dense], gate: Gate, down: Dense, drops: bool) -> bool:
    """Returns whether an MLP saves a pass or a kept tensor."""
    has_epilogue = has_gate_epilogue(target, first, gate, down)
    if gate.plain and gate.function == RELU and not (drops or has_epilogue):
        return False  # since stock keeps no more
    is_convolution = first[0].conv.window.size or down.conv.window.size
    if gate.plain and is_convolution and not gate.function.kind.endswith("gelu"):
        return False  # since the convolution kernels have its activation
    saves_a_pass = not (target.xla or (gate.plain and target.infers_with_onednn))
    saves_memory = target.training and not down.conv.frozen
    return (has_epilogue or saves_a_pass or saves_memory) and joins_gemms(target, first)


def adds_residual(target: Target, down: Dense) -> bool:
    """Returns whether an MLP's last GEMM is to be ours, with the sum after it as its epilogue."""
    x = down.conv.input
    is_narrow = x.width * down.width < _RESIDUAL_INTENSITY * (x.width + down.width)
    return is_narrow and len(x.shape) > 2 and target.has_gemm(x.dtype, x.width, down.width)


def why_attention_loses(target: Target, node: Attention) -> str | None:
    """Says why the kernels would be slower than the backend, if so."""
    dtype, depth = node.input.dtype, max(node.input.width, node.output.width)
    queries, keys = (x.shape[1] for x in node.inputs[:2])
    if node.by_cudnn and _loses_to_cudnn(target, dtype, depth, keys or 0):
        return "Keras calls cuDNN's flash attention for it, which is faster"
    if queries and (queries < _FEWEST_QUERIES or (keys and queries * keys < _FEWEST_SCORES)):
        return "its attention is too short to gain"
    if target.gpu and _is_slow(target, dtype, depth) and (keys or LONG) < LONG:
        return f"in {dtype} at this depth, this GPU's kernel gains only from {LONG} keys on"
    return None


def _loses_to_cudnn(target: Target, dtype: str, depth: int, keys: int) -> bool:
    """On a Hopper, ours are as fast up to a depth of 64 and a few thousand keys."""
    runs = dtype in ("float16", "bfloat16") and depth <= 128 and depth % MULTIPLE == 0
    is_even = target.generations == {90} and depth <= 64 and keys <= LONG
    return runs and min(target.generations, default=0) >= 80 and not is_even


def _is_slow(target: Target, dtype: str, depth: int) -> bool:
    """Returns whether a kernel lacks tensor cores, or room for whole heads in shared memory."""
    if not target.has_gemm(dtype):
        return True
    return depth > (64 if dtype == "float32" else _DEEPEST_FAST[min(target.generations)])
