"""The calls of an MLP. It keeps only what goes into its activation, and activates that again.

A layer scale `s` costs no pass, since `(h @ w + b) * s` is `h @ (w * s) + b * s`. Nor does a
dropout keep a mask: it sets the kept tensor to `DROPPED`, and its factor goes into `w`.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_fused.ir.nodes import Dropout, Value
from keras_fused.ir.settings import LINEAR
from keras_fused.planner import dense
from keras_fused.planner.dense import Dense
from keras_fused.planner.gated import Gate
from keras_fused.planner.program import Flows, Program
from keras_fused.planner.readers import Read
from keras_fused.planner.sources import Source, bias_table, vector_for


class Mlp(NamedTuple):
    """`down(dropout(gate(first(x)))) * scale + residual`.

    With `multiplies`, the gate is an epilogue.
    """

    first: list[Dense]
    gate: Gate
    dropout: Dropout | None
    down: Dense
    scale: Value | None
    residual: Value | None
    multiplies: bool


def lower(mlp: Mlp, program: Program) -> Read:
    """Adds the forward pass."""
    (first, gate, dropout, down, *_), call = mlp, program.call
    x, hidden, out = first[0].conv.input, down.conv.input, down.output.like()
    biases = [layer.offsets for layer in first]
    matrix = dense.joined(program, first, [layer.matrix(program) for layer in first])
    assert matrix
    product = {"x": x, "matrix": matrix, "bias": dense.joined(program, first, biases)}
    settings = {"gate": gate.number, "plain": gate.plain}
    packed = x.like((*x.shape[:-1], matrix.shape[1]))
    keep = dropout and program.keep_mask(dropout, x)

    def multiplied(result: Value) -> Value:
        if not keep:
            return call("matmul", result, **product)
        return call("drop_gates", result, x=call("matmul", result.like(), **product), keep=keep)

    if mlp.multiplies:
        results = {"out": (activated := hidden.like()), "packed": packed}
        call("FeedForwardGate", results, **product, **settings, keep=keep, want_packed=True)
    else:
        activated = _activated(program, gate, multiplied(packed), hidden)
    scale = mlp.scale and program.reshape(mlp.scale, out.shape[-1:])
    weight = _boosted(program, program.product(down.matrix(program), scale), dropout)
    offsets = down.offsets and program.product(down.offsets, scale)
    last = program.cast(weight, x.dtype)
    if mlp.residual:
        operands = {"x": activated, "weight": weight, "x2": mlp.residual}
        operands |= {"norm": bias_table(program, out, offsets)} if offsets else {}
        program.multiply("Project", {"out": out}, **operands, **LINEAR.rectifier_attributes())
    else:
        call("matmul", out, x=activated, matrix=last, bias=offsets)

    def backward(grad: Value, _: Value) -> tuple[Flows, Callable[[Value], Flows]]:
        kept = multiplied(packed.like()) if program.target.lean else packed
        source = {"grad": grad, "matrix": last}
        if not mlp.multiplies:
            source = {"grad": call("matmul", hidden.like(), x=grad, matrix=last, transposed=True)}
        found = {"grad_packed": (to_packed := packed.like()), "activated": hidden.like()}
        found |= {"grad_bias": packed.like(packed.shape[-1:])} if gate.plain else {}
        wants = {"want_activated": True, "want_grad_bias": gate.plain}
        call("FeedForwardGateGrad", found, **source, packed=kept, **settings, **wants)
        # A call of its own is pruned along with a frozen weight's gradient.
        is_unneeded = down.conv.frozen and not scale
        rebuilt = _activated(program, gate, kept, hidden) if is_unneeded else found["activated"]
        flows = [(x, call("matmul", x.like(), x=to_packed, matrix=matrix, transposed=True))]
        flows += _unwind_down(mlp, scale, rebuilt, grad, program)
        if any(biases):
            total = found.get("grad_bias") or call("total", vector_for(packed), x=to_packed)
            flows += dense.parted(program, first, total, biases)
        return flows, lambda x: dense.to_kernels(program, first, x, to_packed)

    return Read(out, backward)


def _boosted(program: Program, x: Value, dropout: Dropout | None) -> Value:
    return program.call("times", x.like(), x=x, factor=dropout.boost) if dropout else x


def _activated(program: Program, gate: Gate, packed: Value, like: Value) -> Value:
    if gate.plain:
        return Source(packed, function=gate.function, pending=True).written(program)
    return program.call("SwiGLU", like.like(), x=packed, axis=len(like.shape) - 1, gate=gate.number)


def _unwind_down(mlp: Mlp, scale: Value | None, x: Value, grad: Value, program: Program) -> Flows:
    """Returns the gradients of the last layer's weights, of the scale and of the residual."""
    flows, bias = dense.to_kernels(program, [mlp.down], x, grad), mlp.down.offsets
    flows = [(w, _boosted(program, g, mlp.dropout)) for w, g in flows]
    flows += [(bias, program.call("total", bias.like(), x=grad))] if bias else []
    if mlp.scale and scale:
        terms = [program.call("total", scale.like(), x=program.product(w, g)) for w, g in flows]
        flows = [(w, program.product(g, scale)) for w, g in flows]
        flows += [(mlp.scale, program.reshape(term, mlp.scale.shape)) for term in terms]
    return flows + ([(mlp.residual, grad)] if mlp.residual else [])
