"""What the rule for layer, RMS and group norm needs of each kind."""

from collections.abc import Callable
from typing import NamedTuple

from keras_fused.ir.nodes import Node, Value
from keras_fused.planner.addends import Addends
from keras_fused.planner.program import Flows, Program


class Normed(NamedTuple):
    """A norm's output, and its backward pass.

    That takes the output's gradient and maybe a further one of the input. It gives the gradients,
    and the output again, which is written only if something reads it.
    """

    out: Value
    backward: Callable[[Value, Value | None], tuple[Flows, Value]]


class SampleNorm(NamedTuple):
    """A norm of `x`, with the nodes after it that its kernel computes too.

    Attributes:
        absorbs: The kinds of node before it that the kernel can compute.
        is_plain: Whether its channels are last, and it has no operand but `x` and weights.
        rebuilds: Whether its backward pass can stand in for keeping the output.
    """

    words: list[str]
    nodes: tuple[Node, ...]
    x: Value
    lower: Callable[[Addends, Program], Normed]
    absorbs: tuple[type[Node], ...]
    is_plain: bool = True
    rebuilds: bool = True

    @property
    def output(self) -> Value:
        return self.nodes[-1].output
