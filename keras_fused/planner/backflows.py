"""What waits to flow back into each value of a chain, and how those gradients are added."""

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

from keras_fused.ir.nodes import Value
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.gradient import Gradient
from keras_fused.planner.program import Program

AnyGradient = Gradient | Gathered


class Backflow(NamedTuple):
    """The backward pass of a branch's convolution, which waits for the branch's input.

    `to_input` takes any tensor of that shape. `to_kernel` takes the input itself, which may have to
    be rebuilt first, and returns the gradient by the node's kernel.
    """

    to_input: Callable[[Value], AnyGradient]
    to_kernel: Callable[[Value], dict[Value, Value]] = lambda _: {}

    @classmethod
    def of(cls, gradient: AnyGradient) -> "Backflow":
        """Returns that of a step without a convolution."""
        return cls(lambda _: gradient)

    @classmethod
    def through(cls, program: Program, grad: Value) -> "Backflow":
        return cls.of(Gradient.of(program, grad))


class Unwound(NamedTuple):
    """A step's backward pass down to its convolutions."""

    backflows: list[Backflow]  # one for each input
    gradients: dict[Value, Value]  # of the weights but the kernels
    rebuilt: Value | None = None  # the step's forward output, if that was not kept


class Backflows:
    """Collects the backflows of each value's readers."""

    def __init__(self) -> None:
        self._to_inputs: dict[Value, list[Backflow]] = collections.defaultdict(list)
        self._to_kernels: dict[Value, list[Backflow]] = collections.defaultdict(list)

    def __contains__(self, x: Value) -> bool:
        return x in self._to_inputs

    def waiting(self) -> list[Value]:
        return list(self._to_inputs)

    def add(self, x: Value, backflow: Backflow) -> None:
        """The one added last comes first, as the one whose product is worth fusing."""
        self._to_inputs[x].insert(0, backflow)
        self._to_kernels[x].insert(0, backflow)

    def take(self, x: Value, like: Value) -> AnyGradient:
        """Returns the sum of all that has flowed back into a value so far."""
        gradients = [backflow.to_input(like) for backflow in self._to_inputs.pop(x)]
        eager = [each for each in gradients if isinstance(each, Gradient)]
        gathered = [each for each in gradients if isinstance(each, Gathered)]
        if gathered and not any(each.is_product or each.strides for each in eager):
            return functools.reduce(Gathered.plus, map(Gathered.of, gradients)).simplified()
        if gathered:
            rest = functools.reduce(Gathered.plus, gathered)
            eager.append(Gradient.of(rest.program, rest.gated()))
        *others, last = sorted(eager, key=lambda each: not each.is_product)
        return functools.reduce(lambda b, a: a.plus(b, like), others[::-1], last).whole(like)

    def to_kernels(self, x: Value, tensor: Value) -> dict[Value, Value]:
        """Returns the gradients of the kernels that convolve a value, given its tensor."""
        found = (backflow.to_kernel(tensor) for backflow in self._to_kernels.pop(x))
        return {kernel: grad for each in found for kernel, grad in each.items()}
