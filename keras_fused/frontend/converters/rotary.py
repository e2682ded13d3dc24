"""Finds the rotary embedding `x * cos + concatenate([-x2, x1]) * sin`, of a head's two halves."""

from collections.abc import Iterator

from keras_fused.ir.nodes import Rotary, Value
from keras_fused.native.recording import Step, Var, made_by
from keras_fused.runtime import Computation


def rotaries(last: Step) -> Iterator[tuple[list[Step], list[Var]]]:
    """Yields the ops, and `x`, `cos` and `sin`, of one that ends with an op."""
    y = last.outputs[0]
    if last.kind != "add" or len(last.operands) != 2 or len(y.shape) != 4 or not all(y.shape[2:]):
        return
    for straight, crossed in ([made_by(x, "mul") for x in order] for order in last.orders):
        for rotated, sin in crossed.orders if straight and crossed else ():
            steps, x = _rotation(rotated)
            for cos in (other for own, other in straight.orders if own is x) if straight else ():
                if x and crossed and straight and x.shape == y.shape and _are_angles(cos, sin, x):
                    yield list(dict.fromkeys([last, straight, crossed, *steps])), [x, cos, sin]


def convert(c: Computation, inputs: list[Value]) -> Value:
    x, *angles = inputs
    return c.node(
        Rotary, [x, *(c.with_rank(each, 4) for each in angles)], [c.resized(x, {})]
    ).output


def _are_angles(cos: Var, sin: Var, x: Var) -> bool:
    """All heads share them."""
    is_alike = cos.shape == sin.shape and cos.dtype == sin.dtype == x.dtype
    return is_alike and (1, *cos.shape)[-2:] == (1, x.shape[3])


def _rotation(y: Var) -> tuple[list[Step], Var | None]:
    """Returns the ops by which a var is `[-x2, x1]`, and that `x`."""
    steps, parts = _joined(y)
    if len(parts) != 2 or not (negation := made_by(parts[0], "neg")):
        return [], None
    second, first = _half(negation.operands[0], 1), _half(parts[1], 0)
    if not (first and second) or first.operands[0] is not second.operands[0]:
        return [], None
    return [*steps, negation, first, second], first.operands[0]


def _joined(y: Var) -> tuple[list[Step], list[Var]]:
    """Returns the ops that put two halves side by side, directly or by way of a stack."""
    if (concat := made_by(y, "concat")) and concat.settings["axis"] == 3:
        return [concat], list(concat.operands)
    merge = made_by(y, "reshape")
    stacked = merge.operands[0] if merge else y
    stack = made_by(stacked, "stack") or made_by(stacked, "concat")
    if not (merge and stack) or stack.settings["axis"] != 3 or stacked.shape[:3] != y.shape[:3]:
        return [], []
    if stack.kind == "stack":
        return [merge, stack], list(stack.operands)
    widened = [*filter(None, (made_by(x, "reshape") for x in stack.operands))]
    fits = len(widened) == len(stack.operands) and all(
        step.operands[0].shape[:3] == y.shape[:3] for step in widened
    )
    return [merge, stack, *widened], [step.operands[0] for step in widened] * fits


def _half(y: Var, index: int) -> Step | None:
    """Returns the op that gives a var as one half of its input's last axis."""
    step = made_by(y, "split") or made_by(y, "columns")
    if not step or step.operands[0].shape != (*y.shape[:3], 2 * (half := y.shape[-1] or 0)):
        return None
    if step.kind == "split":
        return step if step.outputs[index : index + 1] == [y] and len(step.outputs) == 2 else None
    return step if step.settings["start"] == index * half else None
