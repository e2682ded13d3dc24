"""The rules for `silu(gate) * value`, and for the `Dense` layers around it that make a gated MLP.

The MLP keeps its two projections for the backward pass, which computes their product again.
"""

import functools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Bias, Cast, Conv, Multiply, Node, Split, Value
from keras_fused.ir.plan import Left
from keras_fused.ir.settings import SILU
from keras_fused.planner.program import XLA_IS_AS_FAST, Match, Passes, Program
from keras_fused.planner.target import Target


class _Gate(NamedTuple):
    """Its inputs are the gate and the value, or one tensor whose halves along `axis` they are."""

    nodes: list[Node]
    inputs: tuple[Value, ...]
    axis: int = 0


class _Dense(NamedTuple):
    conv: Conv
    bias: Bias | None


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each gated MLP, and each SwiGLU that is in none."""
    for node in graph.nodes:
        gate = isinstance(node, Multiply) and _gate(graph, node)
        if not gate or not taken.isdisjoint(gate.nodes):
            continue
        if mlp := _mlp(graph, target, gate, taken):
            yield mlp
        elif target.xla and not target.insist:  # which runs a lone SwiGLU at memory speed too
            yield Left(tuple(gate.nodes), XLA_IS_AS_FAST)
        else:
            yield Match("SwiGLU", tuple(gate.nodes), functools.partial(_lower_gate, gate))


def _gate(graph: Graph, product: Node) -> _Gate | None:
    for activated, value in (product.inputs, product.inputs[::-1]):
        nodes = _silu_before(graph, activated)
        if not nodes or nodes[0].input is value:
            continue
        inputs = (nodes[0].input, value)
        split = graph.before(inputs[0])
        if isinstance(split, Split) and split.outputs == inputs and graph.after(value):
            return _Gate([split, *nodes, product], split.inputs, split.axis)
        return _Gate([*nodes, product], inputs)
    return None


def _silu_before(graph: Graph, x: Value) -> list[Node]:
    """Returns a SiLU, with any casts to float32 and back. The kernels take it so too."""
    last = graph.before(x)
    silu = graph.before(last.input) if isinstance(last, Cast) else last
    if not last or not isinstance(silu, Activation) or silu.function != SILU:
        return []
    if silu is last:
        return [silu]
    first = graph.before(silu.input)
    returns = isinstance(first, Cast) and (first.input.dtype, silu.input.dtype) == (x.dtype, x.wide)
    return [first, silu, last] if first and returns else []


def _lower_gate(gate: _Gate, program: Program) -> Passes:
    operands, output = dict(zip("xy", gate.inputs, strict=False)), gate.nodes[-1].output

    def backward(grad: Value) -> dict[Value, Value]:
        grads = {f"grad_{name}": x.like() for name, x in operands.items()}
        settings = {"axis": gate.axis, "want_x": True, "want_y": True}
        program.call("SwiGLUGrad", grads, grad=grad, **operands, **settings)
        return dict(zip(gate.inputs, grads.values(), strict=True))

    return Passes({output: program.call("SwiGLU", output, **operands, axis=gate.axis)}, backward)


def _dense(graph: Graph, conv: Node | None) -> _Dense | None:
    if not isinstance(conv, Conv) or conv.window.size:
        return None
    after = graph.after(conv.output)
    return _Dense(conv, after if isinstance(after, Bias) else None)


def _mlp(graph: Graph, target: Target, gate: _Gate, taken: Set[Node]) -> Match | None:
    ends = (graph.before(x) for x in gate.inputs)
    found = [_dense(graph, graph.before(n.input) if isinstance(n, Bias) else n) for n in ends]
    first, down = list(filter(None, found)), _dense(graph, graph.after(gate.nodes[-1].output))
    if not down or first != found or first[0].conv.input is not first[-1].conv.input:
        return None
    x = first[0].conv.input
    multiplies = target.multiplies_dense(x.dtype, x.shape[-1], *down.conv.kernel.shape)
    nodes = graph.ordered(*gate.nodes, *(node for dense in (*first, down) for node in dense))
    along_width = len(first) == 2 or gate.axis == len(x.shape) - 1
    gains = multiplies or target.insist or not target.xla
    if not (along_width and gains and taken.isdisjoint(nodes)):
        return None
    return Match("gated MLP", nodes, functools.partial(_lower_mlp, first, down, multiplies))


def _joined(program: Program, weights: Sequence[Value | None], dtype: str) -> Value | None:
    """Puts the gate's weight and the value's side by side. A missing one is zeros."""
    given = next(filter(None, weights), None)
    if not given:
        return None
    shape = (*given.shape[:-1], len(weights) * (given.shape[-1] or 0))
    operands = dict(zip("xy", weights, strict=False))
    return program.call("join", Value(shape, dtype), **operands, count=len(weights), dtype=dtype)


def _parted(program: Program, grad: Value, weights: Sequence[Value | None]) -> dict[Value, Value]:
    """The gradient of `_joined`."""
    return {
        w: program.call("part", w.like(), x=grad, index=index, count=len(weights), dtype=w.dtype)
        for index, w in enumerate(weights)
        if w
    }


def _lower_mlp(first: list[_Dense], down: _Dense, multiplies: bool, program: Program) -> Passes:
    x, call = first[0].conv.input, program.call
    kernels = [dense.conv.kernel for dense in first]
    biases = [dense.bias.bias if dense.bias else None for dense in first]
    matrix, bias = _joined(program, kernels, x.dtype), _joined(program, biases, x.dtype)
    assert matrix
    last, activated = program.cast(down.conv.kernel, x.dtype), down.conv.input.like()
    packed = x.like((*x.shape[:-1], matrix.shape[1]))
    if multiplies:
        call("FeedForwardGate", {"out": activated, "packed": packed}, x=x, matrix=matrix, bias=bias)
    else:
        call("matmul", packed, x=x, matrix=matrix, bias=bias)
        call("SwiGLU", activated, x=packed, axis=len(x.shape) - 1)
    output = (down.bias or down.conv).output
    call("matmul", output, x=activated, matrix=last, bias=down.bias and down.bias.bias)

    def backward(grad: Value) -> dict[Value, Value]:
        source = {"grad": grad, "matrix": last}
        if not multiplies:
            product = call("matmul", activated.like(), x=grad, matrix=last, transposed=True)
            source = {"grad": product}
        grad_packed, rebuilt = packed.like(), activated.like()
        results = {"grad_packed": grad_packed, "activated": rebuilt}
        call("FeedForwardGateGrad", results, **source, packed=packed, want_activated=True)
        found = {x: call("matmul", x.like(), x=grad_packed, matrix=matrix, transposed=True)}
        found |= _parted(program, call("outer", matrix.like(), x=x, grad=grad_packed), kernels)
        outer = call("outer", last.like(), x=rebuilt, grad=grad)
        found[down.conv.kernel] = program.cast(outer, x.wide)
        if bias:
            found |= _parted(program, call("total", bias.like(dtype=x.wide), x=grad_packed), biases)
        if down.bias:
            found[down.bias.bias] = call("total", down.bias.bias.like(), x=grad)
        return found

    return Passes({output: output}, backward)
