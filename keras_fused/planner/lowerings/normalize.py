"""The direct lowering's `activation(norm(x) + norm2(x2))`, with any max-pool after it."""

from typing import Any, NamedTuple

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import LINEAR, Window
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings import batch_norm
from keras_fused.planner.lowerings.batch_norm import BatchNorm
from keras_fused.planner.lowerings.convolution import biased_grad
from keras_fused.planner.lowerings.tables import gradient


class Normalization(NamedTuple):
    """The context of a `normalize` op.

    Attributes:
        norms: One for each branch.
        alpha: That of a PReLU.
        by_output: Whether the backward pass reads its output, and not its input.
        accumulates: Whether it is one of a dense block's, which all read one growing tensor.
        is_large: Whether its input is among the widest tensors of its kind of network.
    """

    norms: list[BatchNorm]
    alpha: Value | None = None
    by_output: bool = False
    accumulates: bool = False
    is_large: bool = False

    @property
    def bias(self) -> Value | None:
        return self.norms[0].bias


def view_of(e: Emitter, x: Value) -> Op | None:
    """Returns the op that gives `x`, if a kernel can take its operands in the place of `x`."""
    op = e.made_by(x, "normalize")
    is_plain = op and op.operands.keys() <= {"x", "norm"} and op.context
    return op if op and is_plain and not op.context.by_output else None


def normalize_and_pool(e: Emitter, own: Normalization, window: Window, **arguments: Any) -> Value:
    """The kernel keeps the input that won each window, and its place there."""
    y = arguments["x"]
    out = y.like(window.output_shape(y.shape, y.width))
    results = {"out": out, "winners": out.like(), "taps": out.like(dtype="uint8")}
    e.kernel("NormalizePool", results, own, **arguments, window=window)
    if not (arguments["function"].slope and window.has_zeros):
        return out
    # The kernel skips the padding, whose zeros can win where the activation goes below zero.
    results = {"out": out.like(), "floor": out.like((*out.shape[1:3], 1))}
    return e.op("floor", results, x=out, like=y, window=window)["out"]


@gradient("floor")
def _floor_grad(t: Tape, op: Op, grad: Value) -> None:
    t.give(op.input, t.op("above", grad.like(), grad=grad, x=op.output, floor=op.results["floor"]))


@gradient("NormalizePool")
def _pooled_grad(t: Tape, op: Op, grad: Value) -> None:
    """The sums are taken over the winners."""
    (norm,), winners = op.context.norms, {op.input: op.results["winners"]}
    grad, sums = _sums(t, op.reading(winners), grad)
    shared = batch_norm.shared_sums(t, norm, sums["grad_gamma"], sums["grad_beta"])
    operands = {"grad_z": grad, "taps": op.results["taps"], **op.operands, **shared}
    window = op.settings["window"]
    t.give(op.input, t.kernel("NormalizePoolGrad", op.input.like(), **operands, window=window))
    batch_norm.give_gradients(t, norm, sums["grad_gamma"], sums["grad_beta"])


@gradient("normalize", "backend_normalize")
def _normalize_grad(t: Tape, op: Op, grad: Value) -> None:
    own = op.context
    if own.by_output or own.accumulates:
        return biased_grad(t, op, grad) if own.by_output else _accumulate(t, op, grad)
    grad, sums = _sums(t, op, grad)
    for norm, suffix in zip(own.norms, ("", "2"), strict=False):
        x, grad_x = op.operands[f"x{suffix}"], grad
        grad_gamma, grad_beta = sums.get(f"grad_gamma{suffix}", grad), sums["grad_beta"]
        if norm.gamma:
            shared = batch_norm.shared_sums(t, norm, grad_gamma, grad_beta)
            coefficients = op.operands[f"norm{suffix}"]
            grad_x = t.op("norm_grad", x.like(), grad=grad, x=x, norm=coefficients, **shared)
        t.give(x, grad_x)
        batch_norm.give_gradients(t, norm, grad_gamma, grad_beta)
    return None


def _sums(t: Tape, op: Op, grad: Value) -> tuple[Value, dict[str, Value]]:
    """Returns the gradient before the activation, and the sums that give gamma's and beta's."""
    (main, *others), function = op.context.norms, op.settings["function"]
    operands = dict(op.operands)
    again, upstream = {"activated": t.copy_of(op.output)}, grad
    if function != LINEAR:
        results = {"out": grad.like(), **again}
        grad = t.op("activation_grad", results, grad=grad, **operands, function=function)["out"]
    sums = {"grad_beta": grad.per_channel(), "grad_gamma": grad.per_channel()}
    if alpha := op.context.alpha:
        sums["grad_alpha"] = grad.per_channel()
        t.op("prelu_sums", sums, grad=upstream, **operands, function=function)
        t.give(alpha, t.reshape(sums["grad_alpha"], alpha.shape))
    elif main.gamma:
        names = ["x", "norm"]
        if others and others[0].gamma:
            names, sums["grad_gamma2"] = list(operands), grad.per_channel()
        # Without an activation, this is the op that has all the operands, if any does.
        results = sums | (again if function == LINEAR and len(names) == len(operands) else {})
        t.op("norm_sums", results, grad=grad, **{name: operands[name] for name in names})
    else:
        t.op("bias_grad", sums["grad_beta"], x=grad)
    return grad, sums


def _accumulate(t: Tape, op: Op, grad: Value) -> None:
    """Adds to the input's gradient in place. See `cc/kernels/memory_bound/accumulate.cc`."""
    x, (norm,) = op.input, op.context.norms
    results = {"total": x.like(), "activated": t.copy_of(op.output)}
    results |= {"grad_gamma": x.per_channel(), "grad_beta": x.per_channel()}
    results |= {"correction": x.per_channel(6)} if norm.measures else {}
    t.op("accumulate", results, grad=grad, **op.arguments, into=t.take(x))
    total = results["total"]
    if norm.measures:
        total = t.op("corrected", x.like(), x=x, norm=results["correction"], x2=total)
    t.give(x, total)
    batch_norm.give_gradients(t, norm, results["grad_gamma"], results["grad_beta"])
