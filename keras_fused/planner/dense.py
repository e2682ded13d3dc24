"""The weights of `Dense` layers that read one tensor, side by side, and their gradients."""

import itertools
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Bias, Conv, Node, Value
from keras_fused.planner.program import Flows, Program

_CACHED_WIDTH = 256  # the kernels of narrower layers fit in a cache


class Dense(NamedTuple):
    """A `Dense`, or a 1x1 convolution that is one."""

    conv: Conv
    bias: Bias | None

    @property
    def output(self) -> Value:
        return (self.bias or self.conv).output

    @property
    def width(self) -> int:
        return self.conv.output.shape[-1] or 0

    @property
    def offsets(self) -> Value | None:
        return self.bias.bias if self.bias else None

    def matrix(self, program: Program) -> Value:
        """Returns its kernel in two axes, with LoRA's term."""
        kernel, lora = self.conv.kernel, self.conv.lora
        if lora:
            return program.call("adapted", kernel.like(), kernel=kernel, **lora._asdict())
        return program.reshape(kernel, kernel.shape[-2:])


def at(graph: Graph, conv: Node | None, taken: Set[Node]) -> Dense | None:
    """Returns the layer that a node is, with its bias unless that is taken."""
    if not isinstance(conv, Conv) or conv.depthwise or conv.axis != len(conv.input.shape) - 1:
        return None
    is_plain = conv.window.is_pointwise and set(conv.window.strides) == {1}
    if conv.window.size and not (is_plain and conv.kernel.shape[-2] == conv.input.shape[-1]):
        return None
    after = graph.after(conv.output)
    return Dense(conv, after if isinstance(after, Bias) and after not in taken else None)


def repays_joining(layers: Sequence[Dense]) -> bool:
    """Their kernels are copied side by side, which few rows do not repay, as in generating text."""
    *rows, width = layers[0].conv.input.shape
    if len(layers) == 1 or None in rows or not width or width < _CACHED_WIDTH:
        return True
    return math.prod(size or 0 for size in rows) >= 2 * width


def bounds(layers: Sequence[Dense]) -> list[int]:
    """Returns where each layer's columns start, and where the last one's end."""
    return [0, *itertools.accumulate(layer.width for layer in layers)]


def joined(
    program: Program, layers: Sequence[Dense], weights: Sequence[Value | None]
) -> Value | None:
    """Casts the layers' matrices or vectors, and puts them side by side. `None` is zeros."""
    given = next(filter(None, weights), None)
    if not given:
        return None
    whole = layers[0].conv.input.like((*given.shape[:-1], bounds(layers)[-1]))
    parts = {f"part{i}": weight for i, weight in enumerate(weights)}
    return program.call("join", whole, **parts, widths=[x.width for x in layers], dtype=whole.dtype)


def parted(
    program: Program, layers: Sequence[Dense], grad: Value, weights: Sequence[Value | None]
) -> Flows:
    """The gradient of `joined`."""
    flows = []
    for w, (start, stop) in zip(weights, itertools.pairwise(bounds(layers)), strict=True):
        if w:
            part = program.call(
                "part", w.like(w.shape[-2:]), x=grad, start=start, stop=stop, dtype=w.dtype
            )
            flows.append((w, program.reshape(part, w.shape)))
    return flows


def to_kernels(program: Program, layers: Sequence[Dense], x: Value, grad: Value) -> Flows:
    """Returns the gradients of the kernels and of LoRA's factors.

    The factors' take only thin products, so the compiler prunes a frozen kernel's large one.
    """
    whole = program.call("outer", x.like((x.shape[-1], grad.shape[-1])), x=x, grad=grad)
    flows = parted(program, layers, whole, [layer.conv.kernel for layer in layers])
    loras = {i: lora for i, layer in enumerate(layers) if (lora := layer.conv.lora)}
    if not loras:
        return flows
    factors = {f"{name}{i}": getattr(lora, name) for i, lora in loras.items() for name in "ab"}
    places = [(bounds(layers)[index], lora.scale) for index, lora in loras.items()]
    results = {name: factor.like() for name, factor in factors.items()}
    program.call("adapted_grad", results, x=x, grad=grad, places=places, **factors)
    return flows + list(zip(factors.values(), results.values(), strict=True))
