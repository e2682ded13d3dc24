"""The gradients of the backend's small ops, which change a tensor's form or do arithmetic."""

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.planner.emitter import Tape
from keras_fused.planner.lowerings.tables import gradient


@gradient("reshape")
def _reshape(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.reshape(grad, op.input.shape))


@gradient("regroup")
def _regroup(t: Tape, op: Op, grad: Value) -> None:
    rows = len(op.input.shape) - op.settings["axes"]
    t.give(op.input, t.regroup(grad, rows, op.input.shape[rows:]))


@gradient("pad", "trim")
def _resize(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.resize(grad, op.input.shape))


@gradient("transpose")
def _transpose(t: Tape, op: Op, grad: Value) -> None:
    order = op.settings["axes"]
    axes = [order.index(axis) for axis in range(len(order))]
    t.give(op.input, t.op("transpose", op.input.like(), x=grad, axes=axes))


@gradient("cast")
def _cast(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.cast(grad, op.input.dtype))


@gradient("times")
def _times(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("times", grad.like(), x=grad, **op.settings))


@gradient("add")
def _add(t: Tape, op: Op, grad: Value) -> None:
    for x in op.operands.values():
        t.give(x, _summed_to(t, grad, x))


@gradient("multiply")
def _multiply(t: Tape, op: Op, grad: Value) -> None:
    x, y = op.operands.values()
    t.give(x, _summed_to(t, t.multiply(grad, y), x))
    t.give(y, _summed_to(t, t.multiply(grad, x), y))


def _summed_to(t: Tape, grad: Value, x: Value) -> Value:
    return grad if len(x.shape) == len(grad.shape) else t.op("bias_grad", x.like(), x=grad)


@gradient("subsample")
def _subsample(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("spread", op.input.like(), grad=grad, like=op.input, **op.settings))
