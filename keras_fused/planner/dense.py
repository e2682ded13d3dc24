"""The weights of `Dense` layers that read one tensor, side by side, and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_fused.ir.nodes import Bias, Conv, Value
from keras_fused.planner.program import Flows, Program


class Dense(NamedTuple):
    """A `Dense`, or a 1x1 convolution that is one."""

    conv: Conv
    bias: Bias | None

    @property
    def output(self) -> Value:
        return (self.bias or self.conv).output

    @property
    def offsets(self) -> Value | None:
        return self.bias.bias if self.bias else None

    def matrix(self, program: Program) -> Value:
        """Returns its kernel in two axes, with LoRA's term."""
        kernel, lora = self.conv.kernel, self.conv.lora
        if lora:
            return program.call("adapted", kernel.like(), kernel=kernel, **lora._asdict())
        return program.reshape(kernel, kernel.shape[-2:])


def joined(program: Program, weights: Sequence[Value | None], dtype: str) -> Value | None:
    """Puts one or two matrices or vectors side by side. A missing one is zeros."""
    given = next(filter(None, weights), None)
    if not given:
        return None
    shape = (*given.shape[:-1], len(weights) * (given.shape[-1] or 0))
    operands = dict(zip("xy", weights, strict=False))
    return program.call("join", Value(shape, dtype), **operands, count=len(weights), dtype=dtype)


def parted(program: Program, grad: Value, weights: Sequence[Value | None]) -> Flows:
    """The gradient of `joined`."""
    flows = []
    for index, w in enumerate(weights):
        if w:
            settings = {"index": index, "count": len(weights), "dtype": w.dtype}
            part = program.call("part", w.like(w.shape[-2:]), x=grad, **settings)
            flows.append((w, program.reshape(part, w.shape)))
    return flows


def to_kernels(program: Program, layers: Sequence[Dense], x: Value, grad: Value) -> Flows:
    """Returns the gradients of the kernels and of LoRA's factors.

    The factors' take only thin products, so the compiler prunes a frozen kernel's large one.
    """
    whole = program.call("outer", x.like((x.shape[-1], grad.shape[-1])), x=x, grad=grad)
    flows = parted(program, whole, [layer.conv.kernel for layer in layers])
    loras = {i: lora for i, layer in enumerate(layers) if (lora := layer.conv.lora)}
    if not loras:
        return flows
    factors = {f"{name}{i}": getattr(lora, name) for i, lora in loras.items() for name in "ab"}
    places = [(index, lora.scale) for index, lora in loras.items()]
    results = {name: factor.like() for name, factor in factors.items()}
    program.call("adapted_grad", results, x=x, grad=grad, places=places, **factors)
    return flows + list(zip(factors.values(), results.values(), strict=True))
