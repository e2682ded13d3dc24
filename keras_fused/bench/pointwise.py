"""Lone pointwise ops, forward and backward.

The passes are compiled apart, as a model keeps them apart. Together, XLA would merge stock's two
into one kernel that no training step contains.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_fused as kf
from keras_fused.arguments import cast
from keras_fused.bench import kits, measure
from keras_fused.native import Tensor, backend

_SIDE, _CHANNELS = 16, 512
# One call works on this many tensors, so that launching it costs little, and none stays in cache.
_COPIES = 4


class _Op(NamedTuple):
    """Both sides take the input and a seed generator."""

    stock: Callable[[Tensor, Any], Tensor]
    fused: Callable[[Tensor, Any], Tensor]
    tensors_moved: float  # forward and backward, in units of the input's size


OPS = {
    "swiglu": _Op(lambda x, _: kits.stock_swiglu(x), lambda x, _: kf.ops.swiglu(x), 4),
    "rrelu": _Op(
        lambda x, seed: ops.where(x < 0, x * kits.stock_slopes(x, seed), x),
        lambda x, seed: kf.ops.rrelu(x, training=True, seed=seed),
        5,
    ),
    "shuffle_channel": _Op(
        lambda x, _: kits.stock_shuffle(x, 4), lambda x, _: kf.ops.shuffle_channel(x, 4, "NHWC"), 4
    ),
    "clip": _Op(lambda x, _: ops.clip(x, -1, 1), lambda x, _: kf.ops.clip(x, -1, 1), 5),
}


def _both_passes(
    op: Callable[[Tensor, Any], Tensor], xs: list[Tensor], grads: list[Tensor], jit: bool
) -> Callable[[], Any]:
    seed = keras.random.SeedGenerator(0)
    compiled = measure.driver().compiled

    def run(x: Tensor, words: Tensor) -> Tensor:
        with keras.StatelessScope([(seed.state, words)]):
            return op(x, seed)

    # The backward pass draws the same noise again, which costs stock less than storing it.
    def forward(xs: list[Tensor], s: Tensor) -> list[Tensor]:
        return [run(x, s + i) for i, x in enumerate(xs)]

    def backward(xs: list[Tensor], grads: list[Tensor], s: Tensor) -> list[Tensor]:
        pairs = enumerate(zip(xs, grads, strict=True))
        return [backend().vjp(lambda x, i=i: run(x, s + i), [x], g)[0] for i, (x, g) in pairs]

    words = cast(seed.state)
    passes = [compiled(forward, jit), compiled(backward, jit)]
    return lambda: (passes[0](xs, words), passes[1](xs, grads, words))


def _check_rrelu(x: Tensor, grad: Tensor, out: Tensor, grad_x: Tensor) -> None:
    """The sides draw different slopes, so ours are checked by their mean and their second use."""
    x, grad, out, grad_x = (ops.cast(each, "float32") for each in (x, grad, out, grad_x))
    measure.check("rrelu", ops.mean(out), ops.mean(ops.leaky_relu(x, (1 / 8 + 1 / 3) / 2)), 0.02)
    measure.check("rrelu", grad_x * x, grad * out, 0.02)


def compare(name: str, arguments: argparse.Namespace) -> measure.Result:
    """Checks and times one op on inputs of `arguments.mib` MiB."""
    op, dtype = OPS[name], keras.DTypePolicy(arguments.policy).compute_dtype
    batch = (arguments.mib << 20) // (_SIDE * _SIDE * _CHANNELS * np.dtype(dtype).itemsize)
    shape = (batch, _SIDE, _SIDE, _CHANNELS)
    xs = [keras.random.normal(shape, dtype=dtype) for _ in range(_COPIES)]
    grads = [keras.random.normal(op.fused(x, 0).shape, dtype=dtype) for x in xs]
    steps = {
        "stock": _both_passes(op.stock, xs, grads, arguments.jit),
        "fused": _both_passes(op.fused, xs, grads, arguments.jit),
    }
    outs, grad_xs = steps["fused"]()
    if name == "rrelu":
        _check_rrelu(xs[0], grads[0], outs[0], grad_xs[0])
    else:
        measure.check(name, (outs, grad_xs), steps["stock"](), 0.02)
    del outs, grad_xs
    copy = measure.driver().compiled(lambda xs: [-x for x in xs], True)
    ms = measure.milliseconds(steps | {"copy": lambda: copy(xs)})
    share = op.tensors_moved / ms["fused"] / (2 / ms["copy"])
    setting = f"{dtype}, {arguments.mib} MiB, XLA {'on' if arguments.jit else 'off'}"
    stock_ms, fused_ms = ms["stock"] / _COPIES, ms["fused"] / _COPIES
    return measure.Result(name, setting, stock_ms, fused_ms, share_of_copy=share)
