"""Edits of a graph that is still being traced."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from keras_fused.native.adapter import Tensor


def can_repeat(op: tf.Operation) -> bool:
    """Returns whether `repeat` gives the same results and gradients, and changes nothing else."""
    holds_code = any("func" in attr.type or attr.name == "token" for attr in op.op_def.attr)
    has_own_gradient = op._gradient_function or "_gradient_op_type" in op.node_def.attr
    return not (op._is_stateful or op.control_inputs or holds_code or has_own_gradient)


def repeat(op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Makes an op again, on other inputs, in the graph that is being traced."""
    attrs = {name: x for name, x in op.node_def.attr.items() if not name.startswith("_")}
    given = [tf.convert_to_tensor(x) for x in inputs[: len(op.inputs)]]
    again = tf.compat.v1.get_default_graph()._create_op_internal(op.type, given, attrs=attrs)
    flat = tuple(each for name in attrs for each in (name, again.get_attr(name)))
    tf.__internal__.record_gradient(op.type, again.inputs, flat, again.outputs)
    return list(again.outputs)


def replace(old: Tensor, new: Tensor) -> None:
    """Makes every op that reads one tensor read another."""
    for op in old.consumers():
        for index in [i for i, x in enumerate(op.inputs) if x is old]:
            op._update_input(index, new)


def hide(graph: tf.Graph, dead: Iterable[tf.Operation], late: Iterable[tf.Operation]) -> None:
    """Keeps dead ops out of the function that the graph becomes. TensorFlow cannot delete an op.

    It also orders stateful ops as they were made. So if one of those that were made `late` is
    stateful, as an all-reduce is, each is listed before its readers.
    """
    if not isinstance(listing := graph.get_operations, _Listing):
        listing = graph.get_operations = _Listing(graph)
    listing.dead.update(dead)
    listing.sorts |= any(op._is_stateful for op in late)


class _Listing:
    def __init__(self, graph: tf.Graph) -> None:
        self.ops, self.dead, self.sorts = graph.operations, set[tf.Operation](), False

    def __call__(self) -> list[tf.Operation]:
        live = [op for op in self.ops if op not in self.dead]
        if not self.sorts:
            return live
        listed: dict[tf.Operation, None] = {}
        opened, pending = set(), live[::-1]
        while pending:
            if (op := pending[-1]) in opened:
                listed[pending.pop()] = None
            else:
                opened.add(op)
                pending += [x._op for x in reversed(op.inputs) if x._op not in opened]
        return list(listed)
