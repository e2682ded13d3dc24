"""Each module finds one family of regions. The module of its name in `lowerings` lowers them."""

from typing import NamedTuple

from keras_fused.ir.nodes import Node, Value

XLA_IS_AS_FAST = "XLA runs it at least as fast; it is fused when XLA is off"


class Match(NamedTuple):
    """Nodes that a pattern found, in the graph's order. They become a `Region`.

    Attributes:
        parts: What the pattern made of them, in the order in which that is to be lowered.
        anchor: As in `Region`, as is `hands_on`. The default is the last node.
        passed: The values that something outside reads, besides that node's output.
    """

    pattern: str
    nodes: tuple[Node, ...]
    parts: tuple[object, ...]
    anchor: Node | None = None
    passed: tuple[Value, ...] = ()
    hands_on: bool = False

    @property
    def turn(self) -> Node:
        """The node at whose turn it runs."""
        return self.anchor or self.nodes[-1]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.nodes[-1].output, *self.passed


class Reader(NamedTuple):
    """Layers that multiply `x` by weights, and so can join the norm that gives it.

    Training keeps `x` for their weights' gradients, unless all of those are frozen.
    """

    match: Match
    x: Value
    keeps_input: bool
