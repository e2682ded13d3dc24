"""A channel shuffle, by itself or with the concatenation before it."""

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings.tables import gradient, lower
from keras_fused.planner.patterns.shuffles import ChannelShuffle


@lower.register
def _shuffle(shuffle: ChannelShuffle, e: Emitter) -> None:
    (x, *others), output, groups, axis = shuffle
    if others:
        e.kernel("ConcatShuffle", output, x=x, y=others[0])
    else:
        e.kernel("ShuffleChannel", output, x=x, groups=groups, axis=axis)


@gradient("ShuffleChannel")
def _shuffle_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.kernel("ShuffleChannelGrad", grad.like(), x=grad, **op.settings))


@gradient("ConcatShuffle")
def _concat_shuffle_grad(t: Tape, op: Op, grad: Value) -> None:
    grads = {f"grad_{name}": x.like() for name, x in op.operands.items()}
    t.kernel("ConcatShuffleGrad", grads, grad=grad)
    for name, x in op.operands.items():
        t.give(x, grads[f"grad_{name}"])
