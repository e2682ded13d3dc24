"""The calls of attention. It keeps its operands, its output, and two numbers for each query."""

from collections.abc import Callable
from typing import Any

from keras_fused.ir.nodes import Attention, Value
from keras_fused.planner.program import Flows, Passes, Program
from keras_fused.planner.target import MULTIPLE, Target

_TILE, _TILE_BYTES = 64, 1024  # of cc/kernels/attention/tile_mask.h

# Takes the output's gradient. It gives those of the operands by name, and those of the biases.
Backward = Callable[[Value], tuple[dict[str, Value], Flows]]


def _dtype(x: Value, target: Target) -> str:
    """A T4 has no bfloat16."""
    return (
        "float32"
        if x.dtype == "bfloat16" and target.gpu and not target.multiplies(x.dtype)
        else x.dtype
    )


def takes_as_is(x: Value, target: Target) -> bool:
    """Returns whether an operand needs neither padding nor a cast."""
    return (x.shape[3] or 0) % MULTIPLE == 0 and _dtype(x, target) == x.dtype


def lower_alone(node: Attention, program: Program) -> Passes:
    """Adds the calls of a node whose queries, keys and values are three tensors."""

    def fitted(x: Value) -> Value:
        depth = -(-(x.shape[3] or 0) // MULTIPLE) * MULTIPLE
        return program.cast(program.resized(x, (*x.shape[:3], depth)), _dtype(x, program.target))

    def restored(x: Value, like: Value) -> Value:
        return program.cast(program.resized(x, (*x.shape[:3], like.shape[3])), like.dtype)

    given = dict(zip(("query", "key", "value"), node.inputs, strict=False))
    out, to_operands = lower(node, {name: fitted(x) for name, x in given.items()}, program)

    def backward(grad: Value) -> dict[Value, Value]:
        grads, flows = to_operands(fitted(grad))
        return program.gathered(
            [*((x, restored(grads[name], x)) for name, x in given.items()), *flows]
        )

    return Passes({node.output: restored(out, node.output)}, backward)


def lower(node: Attention, operands: dict[str, Value], program: Program) -> tuple[Value, Backward]:
    """Adds the forward pass. A lone `query` holds the heads of the keys and values too."""
    query, (_, keys, key_heads, _) = operands["query"], node.inputs[1].shape
    batch, queries, heads, _ = node.input.shape
    shared: dict[str, Any] = {**operands, **node.scoring._asdict(), "key_heads": key_heads}
    shared |= _tiles(node, query, operands.get("key", query), program)
    shared["tf32"] = program.target.multiplies("float32")
    shared["bias"] = program.sum(program.cast(each, query.wide) for each in node.biases)
    if node.seed:
        settings = {"pieces": node.seed.pieces, "dtype": node.seed.dtype, "split": program.split}
        shared["seed"] = program.call("seed_operand", Value((2,), "int64"), **settings)
    out = query.like((batch, queries, heads, operands.get("value", query).shape[3]))
    results = {"out": out, "statistics": Value((batch, heads, queries, 2), query.wide)}
    program.call("Attention", results, **shared)

    def backward(grad: Value) -> tuple[dict[str, Value], Flows]:
        grads, given = (
            {name: x.like() for name, x in operands.items()},
            shared | results | {"grad": grad},
        )
        program.call("AttentionGrad", {f"grad_{name}": x for name, x in grads.items()}, **given)
        if not node.biases:
            return grads, []
        scores = program.call(
            "AttentionBiasGrad", Value((batch, heads, queries, keys), query.wide), **given
        )
        return grads, [(x, program.call("sum_to", x.like(), x=scores, like=x)) for x in node.biases]

    return out, backward


def _tiles(node: Attention, query: Value, key: Value, program: Program) -> dict[str, Value]:
    """Packs the masks. A window needs that too if it may leave a query without a key."""
    scoring, (queries, keys) = node.scoring, (x.shape[1] for x in (query, key))
    if not node.masks and not (
        scoring.left and key is not query and not (queries and keys and queries <= keys)
    ):
        return {}
    sizes = zip((1, 1, 1, 1), *(mask.shape for mask in node.masks), strict=True)
    shape = tuple(None if None in each else max(size or 0 for size in each) for each in sizes)
    masks = {f"mask{i}": mask for i, mask in enumerate(node.masks)}
    visible = program.call("visible", Value(shape, "uint8"), hides=node.hides, **masks)
    like = program.call("lengths", Value((queries, keys, 0), "float32"), query=query, key=key)
    tiles = (*shape[:2], *(length and -(-length // _TILE) for length in (queries, keys)))
    results = {"states": Value(tiles, "uint8"), "bits": Value((*tiles, _TILE_BYTES), "uint8")}
    band = {"left": scoring.left, "right": scoring.right, "empty_row": scoring.empty_row}
    return program.call("AttentionMask", results, like=like, mask=visible, **band)
