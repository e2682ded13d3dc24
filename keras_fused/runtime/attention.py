"""The reference of attention, and the small steps around its kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_fused import native
from keras_fused.arguments import widen
from keras_fused.ir.nodes import Attention
from keras_fused.ir.settings import EmptyRow, Scoring
from keras_fused.native import Tensor
from keras_fused.runtime import draws

_MASKED = -1e38  # as in cc/kernels/attention/problem.h


def lengths(query: Tensor, key: Tensor) -> Tensor:
    """Returns an empty tensor that tells a kernel both lengths, and is the same for every layer."""
    return ops.zeros((ops.shape(query)[1], ops.shape(key)[1], 0), "float32")


def visible(hides: Sequence[bool], **masks: Tensor) -> Tensor:
    """Returns as bytes where all masks let a key be seen. Without any, that is everywhere."""
    pairs = zip(masks.values(), hides, strict=True)
    shown = [ops.logical_not(mask) if inverted else mask for mask, inverted in pairs]
    return ops.cast(
        functools.reduce(ops.logical_and, shown, ops.ones((1, 1, 1, 1), "bool")), "uint8"
    )


def sum_to(x: Tensor, small: Tensor) -> Tensor:
    """Returns the gradient of a tensor that was broadcast, from that of the result."""
    return native.backend().vjp(lambda y: x + ops.cast(y, x.dtype), [small], x)[0]


def rotated(x: Tensor) -> Tensor:
    """Returns what a rotary embedding multiplies by the sines."""
    first, second = ops.split(x, 2, -1)
    return ops.concatenate([-second, first], -1)


def angle_grads(grad: Tensor, x: Tensor, cos: Tensor, first_head: int, heads: int) -> Any:
    """Returns the gradients of the cosines and sines of some heads. Few models ask for those."""
    grad, x = (widen(each[:, :, first_head : first_head + heads]) for each in (grad, x))
    return sum_to(grad * x, cos), sum_to(grad * rotated(x), cos)


def repeated(x: Tensor, count: int, axis: int) -> Tensor:
    """Equals `ops.repeat`, which fails on PyTorch while Keras infers shapes."""
    sizes = ops.shape(x)
    before, size, after = sizes[:axis], sizes[axis], sizes[axis:][1:]
    copies = ops.broadcast_to(ops.expand_dims(x, len(before) + 1), (*before, size, count, *after))
    return ops.reshape(copies, (*before, size * count, *after))


def attend(node: Attention, inputs: Sequence[Tensor], seed: Tensor, split: bool) -> Tensor:
    """Computes a node with all its scores in memory."""
    (query, key, value, *terms), scoring = inputs, node.scoring
    key, value = (repeated(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, key, value = (ops.transpose(widen(x), (0, 2, 1, 3)) for x in (query, key, value))
    scores = ops.matmul(query, ops.swapaxes(key, 2, 3)) * scoring.scale
    if scoring.soft_cap:
        scores = ops.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    for bias in terms[: len(node.biases)]:
        scores = scores + ops.cast(bias, scores.dtype)
    masks = {str(i): mask for i, mask in enumerate(terms[len(node.biases) :])}
    seen = ops.logical_and(visible(node.hides, **masks) > 0, _band(scoring, *ops.shape(scores)[2:]))
    fill = -math.inf if scoring.empty_row == EmptyRow.NAN else _MASKED
    weights = ops.softmax(ops.where(seen, scores, ops.cast(fill, scores.dtype)))
    if scoring.empty_row == EmptyRow.ZEROS:
        weights = weights * ops.cast(seen, weights.dtype)
    if node.seed:
        weights = _dropped(weights, scoring.rate, seed, node.seed.dtype, split)
    return ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3))


def _band(scoring: Scoring, queries: Tensor, keys: Tensor) -> Tensor:
    ahead, endless = ops.arange(keys) - ops.arange(queries)[:, None], 2**31 - 1
    return (-ahead < (scoring.left or endless)) & (ahead < (scoring.right or endless))


def _dropped(weights: Tensor, rate: float, pieces: Tensor, dtype: str, split: bool) -> Tensor:
    """Only a kernel can draw the mask of the kernels."""
    if not native.enabled():
        return keras.random.dropout(weights, rate, seed=draws.generator_of(pieces, dtype))
    like, seed = (
        ops.zeros((*ops.shape(weights), 0), "float32"),
        draws.seed_operand(pieces, dtype, split),
    )
    kept = native.call("AttentionDropoutMask", like=like, seed=seed, rate=native.real(rate))
    return weights * ops.cast(kept, weights.dtype) / (1 - rate)
