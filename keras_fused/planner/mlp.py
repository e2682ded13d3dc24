"""The rule for MLPs with a gate or a GELU, and for a gate that is in none.

An MLP keeps only what goes into its activation. The backward pass activates that again.
"""

import functools
import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Bias, Conv, Node, Value
from keras_fused.ir.plan import Left
from keras_fused.planner import gated
from keras_fused.planner.gated import Gate
from keras_fused.planner.program import XLA_IS_AS_FAST, Match, Passes, Program
from keras_fused.planner.sources import Source
from keras_fused.planner.target import Target

_NAMES = ("SwiGLU", "GeGLU", "GeGLU", "ReGLU")  # of `GATES`
_CACHED_WIDTH = 256  # the kernels of a narrower MLP fit in a cache


class _Dense(NamedTuple):
    conv: Conv
    bias: Bias | None


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each MLP, and each gate that is in none."""
    for node in graph.nodes:
        gate = gated.gate_at(graph, node)
        if not gate or not taken.isdisjoint(gate.nodes):
            continue
        if mlp := _mlp(graph, target, gate, taken):
            yield mlp
        elif gate.plain:
            continue
        elif target.xla and not target.insist:  # which runs a lone gate at memory speed too
            yield Left(tuple(gate.nodes), XLA_IS_AS_FAST)
        else:
            yield Match(
                _NAMES[gate.number], tuple(gate.nodes), functools.partial(gated.lower, gate)
            )


def _dense(graph: Graph, conv: Node | None) -> _Dense | None:
    """Takes a `Dense`, or a 1x1 convolution that is one."""
    if not isinstance(conv, Conv) or conv.depthwise or conv.axis != len(conv.input.shape) - 1:
        return None
    is_plain = conv.window.is_pointwise and set(conv.window.strides) == {1}
    if conv.window.size and not (is_plain and conv.kernel.shape[-2] == conv.input.shape[-1]):
        return None
    after = graph.after(conv.output)
    return _Dense(conv, after if isinstance(after, Bias) else None)


def _mlp(graph: Graph, target: Target, gate: Gate, taken: Set[Node]) -> Match | None:
    ends = (graph.before(x) for x in gate.inputs)
    found = [_dense(graph, graph.before(n.input) if isinstance(n, Bias) else n) for n in ends]
    first, down = list(filter(None, found)), _dense(graph, graph.after(gate.nodes[-1].output))
    if not down or first != found or first[0].conv.input is not first[-1].conv.input:
        return None
    x = first[0].conv.input
    hidden, width = down.conv.kernel.shape[-2:]
    # The kernel takes a plain MLP's hidden tensor in two halves as well.
    widths = x.shape[-1], (hidden or 0) // (1 + gate.plain), hidden, width
    multiplies = target.multiplies_dense(x.dtype, *widths)
    nodes = graph.ordered(*gate.nodes, *(node for dense in (*first, down) for node in dense))
    along_width = len(first) == 2 or gate.plain or gate.axis == len(x.shape) - 1
    saves_a_pass = not (target.xla or (gate.plain and target.infers_with_onednn))
    gains = target.insist or ((multiplies or saves_a_pass) and _repays_joining(first))
    if not (along_width and gains and taken.isdisjoint(nodes)):
        return None
    lower = functools.partial(_lower_mlp, first, gate, down, multiplies)
    return Match("MLP" if gate.plain else "gated MLP", nodes, lower)


def _repays_joining(first: Sequence[_Dense]) -> bool:
    """Two kernels are copied side by side, which few rows do not repay, as in generating text."""
    *rows, width = first[0].conv.input.shape
    if len(first) == 1 or None in rows or not width or width < _CACHED_WIDTH:
        return True
    return math.prod(size or 0 for size in rows) >= 2 * width


def _joined(program: Program, weights: Sequence[Value | None], dtype: str) -> Value | None:
    """Puts the gate's weight and the value's side by side. A missing one is zeros."""
    given = next(filter(None, weights), None)
    if not given:
        return None
    shape = (*given.shape[-2:-1], len(weights) * (given.shape[-1] or 0))
    flat = (w and program.reshape(w, w.shape[-2:]) for w in weights)
    operands = dict(zip("xy", flat, strict=False))
    return program.call("join", Value(shape, dtype), **operands, count=len(weights), dtype=dtype)


def _parted(program: Program, grad: Value, weights: Sequence[Value | None]) -> dict[Value, Value]:
    """The gradient of `_joined`."""
    found = {}
    for index, w in enumerate(weights):
        if w:
            settings = {"index": index, "count": len(weights), "dtype": w.dtype}
            part = program.call("part", w.like(w.shape[-2:]), x=grad, **settings)
            found[w] = program.reshape(part, w.shape)
    return found


def _lower_mlp(
    first: list[_Dense], gate: Gate, down: _Dense, multiplies: bool, program: Program
) -> Passes:
    x, call = first[0].conv.input, program.call
    kernels = [dense.conv.kernel for dense in first]
    biases = [dense.bias.bias if dense.bias else None for dense in first]
    matrix, bias = _joined(program, kernels, x.dtype), _joined(program, biases, x.dtype)
    last, activated = _joined(program, [down.conv.kernel], x.dtype), down.conv.input.like()
    assert matrix
    assert last
    settings = {"gate": gate.number, "plain": gate.plain}
    packed = x.like((*x.shape[:-1], matrix.shape[1]))
    if multiplies:
        results = {"out": activated, "packed": packed}
        call("FeedForwardGate", results, x=x, matrix=matrix, bias=bias, **settings)
    else:
        call("matmul", packed, x=x, matrix=matrix, bias=bias)
        if gate.plain:
            activated = Source(packed, function=gate.function, pending=True).written(program)
        else:
            call("SwiGLU", activated, x=packed, axis=len(x.shape) - 1, gate=gate.number)
    output = (down.bias or down.conv).output
    call("matmul", output, x=activated, matrix=last, bias=down.bias and down.bias.bias)

    def backward(grad: Value) -> dict[Value, Value]:
        source = {"grad": grad, "matrix": last}
        if not multiplies:
            product = call("matmul", activated.like(), x=grad, matrix=last, transposed=True)
            source = {"grad": product}
        grad_packed, rebuilt = packed.like(), activated.like()
        results = {"grad_packed": grad_packed, "activated": rebuilt}
        call(
            "FeedForwardGateGrad", results, **source, packed=packed, **settings, want_activated=True
        )
        found = {x: call("matmul", x.like(), x=grad_packed, matrix=matrix, transposed=True)}
        found |= _parted(program, call("outer", matrix.like(), x=x, grad=grad_packed), kernels)
        found |= _parted(
            program, call("outer", last.like(), x=rebuilt, grad=grad), [down.conv.kernel]
        )
        if bias:
            found |= _parted(program, call("total", bias.like(dtype=x.wide), x=grad_packed), biases)
        if down.bias:
            found[down.bias.bias] = call("total", down.bias.bias.like(), x=grad)
        return found

    return Passes({output: output}, backward)
