"""How large values are, and how many bytes an op moves."""

import itertools
import math
from collections.abc import Iterable, Iterator

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op

# Stand-ins for sizes that are unknown while tracing, wherever a cost must be estimated.
NOMINAL_BATCH = 128
NOMINAL_SIDE = 32

_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float64": 8, "int64": 8}
FREE_OPS = ("reshape", "regroup", "lengths", "outline")


def nominal_shape(x: Value, batch: int = NOMINAL_BATCH) -> list[int]:
    """Returns a shape with the stand-ins filled in."""
    guesses = [batch, *[NOMINAL_SIDE] * len(x.shape)]
    return [guess if size is None else size for size, guess in zip(x.shape, guesses, strict=False)]


def channels_of(parts: Iterable[Value], first: int = 0, axis: int = -1) -> Iterator[range]:
    """Returns the channels that each part takes when they lie side by side."""
    bounds = itertools.accumulate((part.shape[axis] or 0 for part in parts), initial=first)
    return itertools.starmap(range, itertools.pairwise(bounds))


def bytes_of(values: Iterable[Value], batch: int = NOMINAL_BATCH) -> int:
    return sum(math.prod(nominal_shape(x, batch)) * _BYTES.get(x.dtype, 4) for x in set(values))


def bytes_moved(op: Op, batch: int = NOMINAL_BATCH) -> int:
    """Counts each operand and result once, and of a slice only its channels."""
    if op.name in FREE_OPS:
        return 0
    if op.name == "columns":
        return 2 * bytes_of(op.results.values(), batch)
    # `Activate` leaves the rest of the tensor that it writes into alone.
    unread = ("like", "into") if op.name in ("Activate", "insert") else ("like",)
    tensors = {
        (x, op.settings.get(f"{name}_channels"))
        for name, x in op.operands.items()
        if name not in unread
    }
    for name, x in op.results.items():
        tensors.add((x, op.settings.get("into_channels") if name in ("out", "total") else None))
    return bytes_of((x.with_width(len(part)) if part else x for x, part in tensors), batch)
