"""Layers that need their input only for their weights' gradients, and so can be given it late."""

import functools
from collections.abc import Callable, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Bias, Conv, Node, Value
from keras_fused.ir.settings import LINEAR
from keras_fused.planner import windowed
from keras_fused.planner.convolvers import BackendConvolver, convolves_again
from keras_fused.planner.program import Flows, Match, Passes, Program
from keras_fused.planner.sources import Source
from keras_fused.planner.target import Target
from keras_fused.planner.units import Branch, pad_before


class Read(NamedTuple):
    """A reader's output, and its backward pass.

    That takes the output's gradient and any tensor of the input's shape. It gives the gradients
    that need no more, and a function that takes the input itself and gives the others. If there
    are `others` outputs, it takes their gradients last.
    """

    out: Value
    backward: Callable[..., tuple[Flows, Callable[[Value], Flows]]]
    others: tuple[Value, ...] = ()


class Reader(NamedTuple):
    """Nodes that multiply `x` by weights.

    Attributes:
        keeps_input: Whether training would keep `x` for them, which it does not for frozen ones.
        gains_alone: Whether they are worth fusing without a norm before them.
        others: Their outputs besides the last node's. They must then run at the turn of `anchor`.
    """

    pattern: str
    nodes: tuple[Node, ...]
    x: Value
    lower: Callable[[Program], Read]
    keeps_input: bool
    gains_alone: bool = True
    others: tuple[Value, ...] = ()
    anchor: Node | None = None

    def results(self, read: Read) -> dict[Value, Value]:
        return dict(
            zip((self.nodes[-1].output, *self.others), (read.out, *read.others), strict=True)
        )

    def alone(self) -> Match:
        def lower(program: Program) -> Passes:
            read = self.lower(program)

            def backward(grad: Value, *others: Value) -> dict[Value, Value]:
                flows, to_weights = read.backward(grad, self.x, *others)
                return program.gathered(flows + to_weights(self.x))

            return Passes(self.results(read), backward)

        return Match(self.pattern, self.nodes, lower, self.anchor, self.others)


def convolution(graph: Graph, target: Target, conv: Node | None, taken: Set[Node]) -> Reader | None:
    """Returns a convolution with its padding, and with its bias unless a norm adds that."""
    if not isinstance(conv, Conv) or not conv.window.size or conv.depthwise:
        return None
    pad, after = pad_before(graph, conv), graph.after(conv.output)
    bias = after if isinstance(after, Bias) and after not in taken else None
    branch = Branch((pad or conv).input, pad, conv, bias)
    if conv.axis != len(conv.input.shape) - 1 or not taken.isdisjoint(branch.nodes):
        return None
    if convolves_again(target, branch.window, branch.source):
        return None
    is_ours = windowed.outruns(target, branch, branch.source.shape[-1] or 0, conv.kernel)
    lower = functools.partial(_lower, branch, conv.kernel, is_ours)
    return Reader(
        "convolution", tuple(branch.nodes), branch.source, lower, not conv.frozen, is_ours
    )


def _lower(branch: Branch, kernel: Value, is_ours: bool, program: Program) -> Read:
    kind = windowed.WindowConvolver if is_ours else BackendConvolver
    convolver = kind(program, Source(branch.source), branch, kernel)
    convolver.forward()
    out, bias = convolver.y, branch.bias.bias if branch.bias else None
    if bias:
        out = program.call("biased", out.like(), x=out, bias=bias, function=LINEAR)

    def backward(grad: Value, like: Value) -> tuple[Flows, Callable[[Value], Flows]]:
        backflow = convolver.backward(grad)
        flows = [(branch.source, backflow.to_input(like).gated())]
        flows += [(bias, program.call("total", bias.like(), x=grad))] if bias else []
        return flows, lambda x: list(backflow.to_kernel(x).items())

    return Read(out, backward)
