"""Attention and its projections. It keeps its operands, its output, and two numbers a query."""

import itertools
from typing import Any

from keras_fused.ir.nodes import Attention, Value
from keras_fused.ir.ops import Op
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings import dense
from keras_fused.planner.lowerings.tables import gradient, lower
from keras_fused.planner.patterns.attention import Projections, kernel_dtype
from keras_fused.planner.target import MULTIPLE

_TILE, _TILE_BYTES = 64, 1024  # of cc/kernels/attention/tile_mask.h
_OPERANDS = ("query", "key", "value")


@lower.register
def _lone_attention(node: Attention, e: Emitter) -> None:
    def fitted(x: Value) -> Value:
        depth = -(-x.width // MULTIPLE) * MULTIPLE
        return e.cast(e.resize(x, (*x.shape[:3], depth)), kernel_dtype(x, e.target))

    out = _attend(e, node, dict(zip(_OPERANDS, map(fitted, node.inputs), strict=False)))
    e.values[node.output] = e.cast(e.resize(out, node.output.shape), node.output.dtype)


@lower.register
def _projections(found: Projections, e: Emitter) -> None:
    """The attention kernels read the GEMM's output as it is, and write its gradient whole.

    A rotary embedding works in place, both ways. Any other reader gets a slice, which XLA merges.
    """
    (group, node, rotaries), layers = found, [each.layer for each in found.group]
    packed, bounds = dense.multiply(e, layers), dense.starts(layers)
    if not node:
        results = {f"x{i}": layer.output.like() for i, layer in enumerate(layers)}
        e.op("split_columns", results, x=packed, bounds=bounds[1:-1])
        rows = len(packed.shape) - 1
        for each, part in zip(group, results.values(), strict=True):
            e.values[each.output] = e.regroup(part, rows, each.output.shape[rows:])
        return
    heads = [column // node.input.width for column in bounds]
    packed = unrotated = e.regroup(packed, 2, (heads[-1], node.input.width))
    for rotary, (start, stop) in zip(rotaries, itertools.pairwise(heads), strict=True):
        if rotary:
            _, cos, sin = rotary.inputs
            angles = {"cos": cos, "sin": sin, "first_head": start, "heads": stop - start}
            packed = e.kernel("Rotary", packed.like(), unrotated, x=packed, **angles)
    e.values[node.output] = _attend(e, node, {"query": packed})


@gradient("split_columns")
def _split_grad(t: Tape, op: Op, grad: Value) -> None:
    _, *others = op.results.values()
    parts = {f"x{i}": part for i, part in enumerate([grad, *map(t.take, others)])}
    t.give(op.input, t.op("side_by_side", op.input.like(), **parts))


@gradient("Rotary")
def _rotary_grad(t: Tape, op: Op, grad: Value) -> None:
    _, cos, sin = op.operands.values()
    angles = {"cos": cos.like(), "sin": sin.like()}
    t.op("angle_grads", angles, grad=grad, x=op.context, cos=cos, **op.settings)
    t.give(cos, angles["cos"])
    t.give(sin, angles["sin"])
    t.give(op.input, t.kernel("Rotary", grad.like(), **op.arguments | {"x": grad}, transposed=True))


def _attend(e: Emitter, node: Attention, operands: dict[str, Value]) -> Value:
    """A lone `query` holds the heads of the keys and values too."""
    query, (batch, queries, heads, _) = operands["query"], node.input.shape
    given: dict[str, Any] = operands | node.scoring._asdict()
    given |= _tiles(e, node, query, operands.get("key", query))
    given |= {"key_heads": node.inputs[1].shape[2], "tf32": e.target.has_gemm("float32")}
    given["bias"] = e.add(e.cast(each, query.wide) for each in node.biases)
    given["seed"] = node.seed and e.seed(node.seed, e.split)
    out = query.like((batch, queries, heads, operands.get("value", query).width))
    results = {"out": out, "statistics": Value((batch, heads, queries, 2), query.wide)}
    return e.kernel("Attention", results, node, **given)["out"]


@gradient("Attention")
def _attention_grad(t: Tape, op: Op, grad: Value) -> None:
    node, given = op.context, op.arguments | op.results | {"grad": grad}
    grads = {f"grad_{name}": given[name].like() for name in _OPERANDS if name in given}
    for name, x in t.kernel("AttentionGrad", grads, **given).items():
        t.give(given[name.removeprefix("grad_")], x)
    if node.biases:
        statistics = op.results["statistics"]
        scores = statistics.with_width(node.inputs[1].shape[1])
        t.kernel("AttentionBiasGrad", scores, **given)
        for bias in node.biases:
            t.give(bias, t.op("sum_to", bias.like(), x=scores, small=bias))


def _tiles(e: Emitter, node: Attention, query: Value, key: Value) -> dict[str, Value]:
    """Packs the masks. A window needs that too if it may leave a query without a key."""
    scoring, (queries, keys) = node.scoring, (x.shape[1] for x in (query, key))
    has_keys = key is query or (queries and keys and queries <= keys)
    if not node.masks and (has_keys or not scoring.left):
        return {}
    sizes = zip((1, 1, 1, 1), *(mask.shape for mask in node.masks), strict=True)
    shape = tuple(None if None in each else max(size or 0 for size in each) for each in sizes)
    masks = {f"mask{i}": mask for i, mask in enumerate(node.masks)}
    visible = e.op("visible", Value(shape, "uint8"), hides=node.hides, **masks)
    like = e.op("lengths", Value((queries, keys, 0), "float32"), query=query, key=key)
    tiles = (*shape[:2], *(length and -(-length // _TILE) for length in (queries, keys)))
    results = {"states": Value(tiles, "uint8"), "bits": Value((*tiles, _TILE_BYTES), "uint8")}
    band = {"left": scoring.left, "right": scoring.right, "empty_row": scoring.empty_row}
    return e.kernel("AttentionMask", results, like=like, mask=visible, **band)
