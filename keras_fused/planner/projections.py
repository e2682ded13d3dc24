"""The calls of several `Dense` layers that read one tensor, as one GEMM in each direction."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_fused.ir.nodes import Attention, Node, Rotary, Value
from keras_fused.planner import dense, flash
from keras_fused.planner.dense import Dense
from keras_fused.planner.program import Flows, Program
from keras_fused.planner.readers import Read
from keras_fused.planner.sources import vector_for


class Projection(NamedTuple):
    """A `Dense`, and the reshapes that split its output into heads."""

    layer: Dense
    reshapes: tuple[Node, ...]

    @property
    def nodes(self) -> list[Node]:
        return [*filter(None, self.layer), *self.reshapes]

    @property
    def output(self) -> Value:
        return self.nodes[-1].output


def _regrouped(program: Program, x: Value, rows: int, sizes: Sequence[int | None]) -> Value:
    """Keeps the axes of the rows, which may be unknown."""
    if x.shape[rows:] == tuple(sizes):
        return x
    return program.call(
        "regroup", x.like((*x.shape[:rows], *sizes)), x=x, axes=len(x.shape) - rows, sizes=sizes
    )


def _multiply(layers: Sequence[Dense], program: Program) -> Read:
    """Returns the layers' outputs side by side."""
    x, biases = layers[0].conv.input, [layer.offsets for layer in layers]
    matrix = dense.joined(program, layers, [layer.matrix(program) for layer in layers])
    assert matrix
    packed = x.like((*x.shape[:-1], matrix.shape[1]))
    program.call("matmul", packed, x=x, matrix=matrix, bias=dense.joined(program, layers, biases))

    def backward(grad: Value, _: Value) -> tuple[Flows, Callable[[Value], Flows]]:
        flows = [(x, program.call("matmul", x.like(), x=grad, matrix=matrix, transposed=True))]
        flows += dense.parted(
            program, layers, program.call("total", vector_for(packed), x=grad), biases
        )
        return flows, lambda x: dense.to_kernels(program, layers, x, grad)

    return Read(packed, backward)


def lower(group: Sequence[Projection], program: Program) -> Read:
    """Hands on a slice for each. XLA merges that with what follows."""
    layers = [each.layer for each in group]
    product, outputs = _multiply(layers, program), []
    rows, dtype = len(product.out.shape) - 1, product.out.dtype
    for each, (start, stop) in zip(group, itertools.pairwise(dense.bounds(layers)), strict=True):
        part = program.call(
            "columns", each.layer.output.like(), x=product.out, start=start, stop=stop
        )
        outputs.append(_regrouped(program, part, rows, each.output.shape[rows:]))

    def backward(
        grad: Value, like: Value, *others: Value
    ) -> tuple[Flows, Callable[[Value], Flows]]:
        pairs = zip((grad, *others), layers, strict=True)
        parts = {
            f"part{i}": _regrouped(program, x, rows, [layer.width])
            for i, (x, layer) in enumerate(pairs)
        }
        return product.backward(
            program.call("side_by_side", product.out.like(dtype=dtype), **parts), like
        )

    return Read(outputs[0], backward, tuple(outputs[1:]))


def lower_with_attention(
    group: Sequence[Projection],
    rotaries: Sequence[Rotary | None],
    node: Attention,
    program: Program,
) -> Read:
    """The attention kernels read the GEMM's output as it is, and write its gradient whole.

    `rotaries` has any rotary embedding of each projection. That works in place, both ways.
    """
    layers = [each.layer for each in group]
    product, depth = _multiply(layers, program), node.input.shape[3] or 0
    starts = [column // depth for column in dense.bounds(layers)]
    packed = unrotated = _regrouped(program, product.out, 2, (starts[-1], depth))
    turns = [
        (rotary.inputs[1:], {"first_head": start, "heads": stop - start})
        for rotary, (start, stop) in zip(rotaries, itertools.pairwise(starts), strict=True)
        if rotary
    ]
    for (cos, sin), heads in turns:
        packed = program.call("Rotary", packed.like(), x=packed, cos=cos, sin=sin, **heads)
    out, to_operands = flash.lower(node, {"query": packed}, program)

    def backward(upstream: Value, like: Value) -> tuple[Flows, Callable[[Value], Flows]]:
        grads, flows = to_operands(upstream)
        grad = grads["query"]
        for (cos, sin), heads in turns:
            results = {"cos": cos.like(), "sin": sin.like()}
            program.call(
                "angle_grads", results, grad=grads["query"], x=unrotated, like=cos, **heads
            )
            flows += zip((cos, sin), results.values(), strict=True)
            grad = program.call(
                "Rotary", grad.like(), x=grad, cos=cos, sin=sin, **heads, transposed=True
            )
        to_input, to_weights = product.backward(
            _regrouped(program, grad, 2, product.out.shape[2:]), like
        )
        return to_input + flows, to_weights

    return Read(out, backward)
