"""A plan: which nodes run as regions of kernel calls, and why the others do not."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Node, Value


class Call(NamedTuple):
    """A call of a kernel, whose name has a capital, or of one of `runtime.operations`.

    Of an operand named `like`, only the shape is read. `scope` is a name for profilers.
    """

    name: str
    operands: dict[str, Value]
    settings: dict[str, Any]
    results: dict[str, Value]
    scope: str = ""


def pruned(
    calls: Sequence[Call], wanted: Iterable[Value], known: Collection[Value] = ()
) -> list[Call]:
    """Returns the calls that it takes to get from the known values to the wanted ones.

    A result that a kernel gives only if its `want_` setting asks is dropped where nothing reads it.
    """
    needed, kept = set(wanted), []
    for call in reversed(calls):
        if any(x in needed and x not in known for x in call.results.values()):
            unread = (name for name, x in call.results.items() if x not in needed)
            off = {f"want_{name}": False for name in unread if f"want_{name}" in call.settings}
            results = {name: x for name, x in call.results.items() if f"want_{name}" not in off}
            kept.append(call._replace(settings=call.settings | off, results=results))
            needed.update(call.operands.values())
    return kept[::-1]


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Nodes that the kernels compute together, and that are differentiated as a whole.

    Attributes:
        anchor: The node at whose turn the region runs.
        outputs: All that anything outside reads. The first is that of its last node.
        results: Where `forward` leaves those, and the moments of each batch norm. Their
            `rows` are there only if they were counted over several replicas.
        upstream: Where `backward` finds the gradient of each output.
        gradients: Where it leaves that of each input and weight, unless that is zero.
        split: Whether it runs on each shard of the batch, with its statistics taken over all.
        hands_on: Whether its last output is a residual stream, with no weight of its own.
    """

    pattern: str
    nodes: tuple[Node, ...]
    anchor: Node
    inputs: list[Value]
    outputs: tuple[Value, ...]
    forward: list[Call]
    results: dict[Value, Value]
    backward: list[Call]
    upstream: tuple[Value, ...]
    gradients: dict[Value, Value]
    split: bool = False
    hands_on: bool = False

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @functools.cached_property
    def weights(self) -> list[Value]:
        return [weight for node in self.nodes for weight in node.weights]

    @functools.cached_property
    def kept(self) -> list[Value]:
        """What the forward pass must leave for the backward pass."""
        made = {*self.upstream, *(x for call in self.backward for x in call.results.values())}
        read = [*(x for c in self.backward for x in c.operands.values()), *self.gradients.values()]
        return [x for x in dict.fromkeys(read) if x not in made]


class Left(NamedTuple):
    """Nodes that a rule knows and does not take."""

    nodes: tuple[Node, ...]
    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Every node that is in no region runs as in the stock model."""

    graph: Graph
    regions: list[Region]
    left: list[Left]

    @functools.cached_property
    def owners(self) -> dict[Node, Region]:
        return {node: region for region in self.regions for node in region.nodes}
