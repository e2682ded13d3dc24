"""An MLP. It keeps only what goes into its activation, and activates that again.

A layer scale `s` costs no pass, since `(h @ w + b) * s` is `h @ (w * s) + b * s`. Nor does a
dropout keep a mask: it sets the kept tensor to `DROPPED`, and its factor goes into `w`.
"""

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.planner.cost import transformers as cost
from keras_fused.planner.emitter import Emitter, Tape
from keras_fused.planner.lowerings import batch_norm, dense
from keras_fused.planner.lowerings.tables import gradient, lower
from keras_fused.planner.patterns.gates import Gate
from keras_fused.planner.patterns.mlp import Mlp


@lower.register
def _mlp(mlp: Mlp, e: Emitter) -> None:
    first, gate, dropout, down, scale, residual, output = mlp
    has_epilogue = cost.has_gate_epilogue(e.target, first, gate, down)
    keep = dropout and e.keep_mask(dropout, e[first[0].conv.input])
    packed = dense.multiply(e, first, has_epilogue)
    if keep:
        packed = e.op("drop_gates", packed.like(), x=packed, keep=keep)
    settings = {"function": gate.function, "plain": gate.plain, "axis": len(packed.shape) - 1}
    x = e.op("gate", down.conv.input.like(), x=packed, **settings)

    scale = scale and e.reshape(scale, output.shape[-1:])
    weight, lora = e.multiply(dense.matrix_of(e, down), scale), down.conv.lora
    if dropout:
        weight = e.op("times", weight.like(), x=weight, factor=dropout.boost)
        lora = lora and lora._replace(scale=lora.scale * dropout.boost)
    matrix, bias = e.cast(weight, x.dtype), down.offsets and e.multiply(down.offsets, scale)
    frozen = down.conv.frozen and not scale
    linear = dense.Linear(matrix, bias, {0: lora} if lora else {}, has_epilogue, frozen)
    if residual:
        norm = bias and batch_norm.identity(e, output.width, output, bias)
        e.kernel("Gemm", output, linear, x=x, weight=weight, x2=e[residual], norm=norm)
    else:
        e.op("matmul", output, linear, x=x, matrix=matrix, bias=bias)


@gradient("drop_gates")
def _dropped_grad(t: Tape, op: Op, grad: Value) -> None:
    """The activation's slope is zero where it has dropped."""
    t.give(op.input, grad)


@gradient("gate")
def _gate_grad(t: Tape, op: Op, grad: Value) -> None:
    results = {"out": op.input.like(), "activated": t.copy_of(op.output)}
    t.give(op.input, t.op("gate_grad", results, grad=grad, packed=op.input, **op.settings)["out"])


@lower.register
def _lone_gate(gate: Gate, e: Emitter) -> None:
    operands = dict(zip("xy", gate.inputs, strict=False))
    e.kernel("SwiGLU", gate.nodes[-1].output, **operands, axis=gate.axis, function=gate.function)


@gradient("SwiGLU")
def _lone_gate_grad(t: Tape, op: Op, grad: Value) -> None:
    grads = {f"grad_{name}": x.like() for name, x in op.operands.items()}
    t.kernel("SwiGLUGrad", grads, grad=grad, **op.arguments)
    for name, x in op.operands.items():
        t.give(x, grads[f"grad_{name}"])
