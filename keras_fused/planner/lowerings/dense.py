"""`Dense` layers that read one tensor, as one GEMM in each direction."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from keras_fused.ir.nodes import Lora, Value
from keras_fused.ir.ops import Op
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings.tables import gradient
from keras_fused.planner.patterns.dense import Dense


class Linear(NamedTuple):
    """The context of a `matmul` op.

    Attributes:
        loras: LoRA's factors, by the first column of their layer.
        has_epilogue: Whether it is to be our GEMM, with an MLP's gate as its epilogue.
        frozen: Whether its matrix is unlikely to need a gradient.
    """

    matrix: Value
    bias: Value | None
    loras: dict[int, Lora]
    has_epilogue: bool = False
    frozen: bool = False


def matrix_of(e: Emitter, layer: Dense) -> Value:
    """Returns a layer's kernel in two axes, with LoRA's term."""
    kernel, lora = layer.conv.kernel, layer.conv.lora
    if lora:
        return e.op("adapted", kernel.like(), kernel=kernel, **lora._asdict())
    return e.reshape(kernel, kernel.shape[-2:])


@gradient("adapted")
def _adapted_grad(t: Tape, op: Op, grad: Value) -> None:
    """The factors get theirs from thin GEMMs, so a compiler prunes a frozen kernel's large one."""
    t.give(op.input, grad)


def starts(layers: Sequence[Dense]) -> list[int]:
    """Returns where each layer's columns start, and where the last one's end."""
    return [0, *itertools.accumulate(layer.width for layer in layers)]


def multiply(e: Emitter, layers: Sequence[Dense], has_epilogue: bool = False) -> Value:
    """Returns the layers' outputs side by side."""
    x, widths = e[layers[0].conv.input], [layer.width for layer in layers]

    def joined(weights: list[Value | None], *rows: int) -> Value:
        parts = {f"part{i}": weight for i, weight in enumerate(weights)}
        return e.op("join", x.like((*rows, sum(widths))), **parts, widths=widths, dtype=x.dtype)

    matrix = joined([matrix_of(e, layer) for layer in layers], x.width)
    biases = [layer.offsets for layer in layers]
    bias = joined(biases) if any(biases) else None
    pairs = zip(starts(layers), layers, strict=False)
    loras = {start: layer.conv.lora for start, layer in pairs if layer.conv.lora}
    linear = Linear(matrix, bias, loras, has_epilogue)
    return e.op("matmul", x.with_width(sum(widths)), linear, x=x, matrix=matrix, bias=bias)


@gradient("join")
def _join_grad(t: Tape, op: Op, grad: Value) -> None:
    bounds = [0, *itertools.accumulate(op.settings["widths"])]
    for i, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if weight := op.operands.get(f"part{i}"):
            t.give(weight, t.cast(t.columns(grad, range(start, stop)), weight.dtype))


@gradient("matmul", "Gemm")
def _matmul_grad(t: Tape, op: Op, grad: Value) -> None:
    x, linear = op.input, op.context
    t.give(op.operands.get("x2"), grad)
    t.give(x, t.op("matmul", x.like(), linear, x=grad, matrix=linear.matrix, transposed=True))
    if linear.bias:  # a gate's kernel gives the sum in 16 bits, which a joined bias has too
        t.give(linear.bias, t.op("bias_grad", linear.bias.like(), x=grad))
    if linear.frozen and (gate := t.made_by(x, "gate")):
        # A call of its own is pruned along with the matrix's gradient.
        x = t.op("gate", x.like(), **gate.arguments)
    t.give(linear.matrix, t.op("matmul_wgrad", linear.matrix.like(), x=x, grad=grad))
    loras = enumerate(linear.loras.values())
    if factors := {f"{name}{i}": getattr(lora, name) for i, lora in loras for name in "ab"}:
        places = [(start, lora.scale) for start, lora in linear.loras.items()]
        results = {name: factor.like() for name, factor in factors.items()}
        t.op("adapted_grad", results, x=x, grad=grad, places=places, **factors)
        for name, factor in factors.items():
            t.give(factor, results[name])
