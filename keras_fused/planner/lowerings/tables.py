"""The table of lowerings, and that of gradients."""

import functools
from collections.abc import Callable

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.planner.emitter import Emitter, Tape

# Takes an op and the gradient of its first result, and gives those of its operands to the tape.
Vjp = Callable[[Tape, Op, Value], None]
GRADIENTS: dict[str, Vjp] = {}


@functools.singledispatch
def lower(part: object, e: Emitter) -> None:
    """Emits the forward pass of one part of a match."""
    raise TypeError(f"A {type(part).__name__} has no lowering")


def gradient(*names: str) -> Callable[[Vjp], Vjp]:
    """Registers the decorated function as the gradient of some ops."""

    def register(vjp: Vjp) -> Vjp:
        GRADIENTS.update(dict.fromkeys(names, vjp))
        return vjp

    return register
