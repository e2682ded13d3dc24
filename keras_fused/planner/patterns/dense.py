"""Finds a `Dense` layer, for the patterns of MLPs and attention."""

from collections.abc import Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Bias, Conv, Node, Value


class Dense(NamedTuple):
    """A `Dense`, or a 1x1 convolution that is one."""

    conv: Conv
    bias: Bias | None

    @property
    def output(self) -> Value:
        return (self.bias or self.conv).output

    @property
    def width(self) -> int:
        return self.conv.output.width

    @property
    def offsets(self) -> Value | None:
        return self.bias.bias if self.bias else None


def at(graph: Graph, conv: Node | None, taken: Set[Node]) -> Dense | None:
    """Returns the layer that a node is, with its bias unless that is taken."""
    if not isinstance(conv, Conv) or conv.depthwise or conv.axis != len(conv.input.shape) - 1:
        return None
    is_plain = conv.window.is_pointwise and set(conv.window.strides) == {1}
    if conv.window.size and not (is_plain and conv.kernel.shape[-2] == conv.input.shape[-1]):
        return None
    after = graph.after(conv.output)
    return Dense(conv, after if isinstance(after, Bias) and after not in taken else None)
