"""A branch's batch norm as per-channel coefficients, and the gradients of its weights.

The kernels leave out a convolution's bias. Before batch statistics it moves the mean and nothing
else, and otherwise it is part of the coefficients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_fused.ir.nodes import Value
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.patterns.blocks import Branch


class BatchNorm(NamedTuple):
    """All is missing for a plain shortcut, and gamma and beta are for a bare convolution.

    Attributes:
        measures: Whether it uses the statistics of the batch.
        poison: Zero where the bias is finite, if that leaves the output alone.
        fraction: If the statistics span replicas, this one's share of the rows.
        drift: Then also the mean of its rows less that of all, in deviations.
    """

    coefficients: Value | None = None
    bias: Value | None = None
    gamma: Value | None = None
    beta: Value | None = None
    measures: bool = False
    poison: Value | None = None
    fraction: Value | None = None
    drift: Value | None = None


def identity(e: Emitter, width: int, like: Value, bias: Value | None = None) -> Value:
    """Returns the coefficients that add a bias, or without one change nothing."""
    out = like.with_width(width).per_channel(6)
    return e.op("bias_coefficients", out, bias=bias, width=width, dtype=like.wide)


def lower(
    e: Emitter, branch: Branch, y: Value, rows: Value, measure: Callable[..., Value]
) -> BatchNorm:
    """Returns the batch norm of `y`, which has the rows of the tensor `rows`.

    `measure` takes gamma, beta and epsilon, and gives the coefficients for this replica's rows.
    """
    node, bias = branch.norm, e[branch.bias.bias] if branch.bias else None
    if not node:
        return BatchNorm(identity(e, y.width, y, bias) if branch.conv else None, bias)
    norm = BatchNorm(None, bias, gamma := e[node.gamma], e[node.beta], branch.measures)
    weights: dict[str, Any] = {"gamma": gamma, "beta": norm.beta, "epsilon": node.epsilon}
    if not node.moments:
        frozen = node.mode == "frozen"
        names = ("mean", "variance") if frozen else ("mean", "inv_std", "scale", "offset")
        weights |= {name: e[x] for name, x in zip(names, node.statistics, strict=False)}
        found = e.op(f"{node.mode}_coefficients", y.per_channel(6), bias=bias, **weights)
        return norm._replace(coefficients=found)
    if bias:  # which must still spoil what it would in stock, if it is not finite
        norm = norm._replace(poison=e.op("poison", gamma.like(), x=bias))
        weights["gamma"] = e.add([gamma, norm.poison])
    found = measure(**weights)
    # Stock batch norm takes its statistics over all the shards of a JAX array.
    if node.synchronized or e.split:
        results = {"norm": found.like(), "rows": gamma.like(())}
        results |= {"fraction": gamma.like(()), "drift": gamma.like()}
        norm = norm._replace(fraction=results["fraction"], drift=results["drift"])
        e.values[node.moments.rows] = results["rows"]
        found = e.op("synchronize", results, norm=found, like=rows, **weights)["norm"]
    moments = {"mean": gamma.like(), "variance": gamma.like()}
    e.op("moments", moments, norm=found, bias=bias, poison=norm.poison)
    for x, measured in zip(node.moments, moments.values(), strict=False):
        e.values[x] = e.resize(measured, x.shape)
    return norm._replace(coefficients=found)


def shared_sums(
    t: Tape, norm: BatchNorm, grad_gamma: Value, grad_beta: Value, drifts: bool = False
) -> dict[str, Value]:
    """Returns the sums that its input's gradient needs, for a kernel that divides by its rows."""
    sums = {"grad_gamma": grad_gamma, "grad_beta": grad_beta}
    if not (norm.measures and norm.fraction):
        return sums if norm.measures else {}
    results, drift = {name: x.like() for name, x in sums.items()}, norm.drift if drifts else None
    return t.op("share", results, **sums, fraction=norm.fraction, drift=drift)


def give_gradients(t: Tape, norm: BatchNorm, grad_gamma: Value, grad_beta: Value) -> None:
    """Gives gamma, beta and the bias theirs."""
    t.give(norm.gamma, grad_gamma)
    t.give(norm.beta, grad_beta)
    if norm.bias and norm.gamma and not norm.poison:
        grad_beta = t.op("scaled", grad_beta.like(), norm=norm.coefficients, grad=grad_beta)
    t.give(norm.bias, norm.poison or grad_beta)
