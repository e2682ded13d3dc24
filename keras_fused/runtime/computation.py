"""A graph as it is built, with what its values and nodes stand for outside it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fused.ir.builder import Builder
from keras_fused.ir.nodes import Node, Opaque, Seed, Value
from keras_fused.native import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class StockCall:
    """The call that some nodes were read from. It runs if the kernels take none of them.

    `run` takes a function that gives the tensor of a value, and returns those of `outputs`.
    """

    nodes: Sequence[Node]
    outputs: Sequence[Value]
    run: Callable[[Callable[[Value], Tensor]], Sequence[Tensor]]


class Computation(Builder):
    """Everything that it takes to run a plan of its graph, but for the inputs.

    Attributes:
        sources: For each weight, a variable, a tensor, the number that fills it, or a generator.
        views: For some weights, what turns the source into that shape.
        constants: The tensors that stem from no input.
        moving: The layer whose moving statistics a batch norm updates.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[Value, Any] = {}
        self.views: dict[Value, Callable[[Tensor], Tensor]] = {}
        self.constants: dict[Value, Tensor] = {}
        self.moving: dict[Node, keras.Layer] = {}
        self.calls: dict[Node, StockCall] = {}

    def tensor(self, tensor: Tensor) -> Value:
        """Returns a value that stands for a tensor."""
        x = Value(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))
        self.constants[x] = tensor
        return x

    def weight(self, name: str, source: Any, x: Value, shape: Sequence[int | None] = ()) -> Value:
        """Returns a weight of a node that reads `x`. It is read when the node runs."""
        weight = Value(tuple(shape or source.shape), x.wide, f"{self.name}.{name}")
        self.sources[weight] = source
        return weight

    def seed(self, generator: keras.random.SeedGenerator, x: Value) -> Seed:
        """Returns the seed that a node which reads `x` draws when it runs."""
        dtype = keras.backend.standardize_dtype(generator.state.dtype)
        return Seed(self.weight("seed", generator, x, (4, 2)), dtype)

    def stock(self, start: int, outputs: Sequence[Value], run: Callable[..., Any]) -> None:
        """Says which call the nodes from number `start` on were read from. Casts belong to none."""
        nodes = [node for node in self.nodes[start:] if self.casts.keys().isdisjoint(node.outputs)]
        self.calls.update(dict.fromkeys(nodes, StockCall(nodes, outputs, run)))

    def apply(self, function: Callable[[Tensor], Tensor], x: Value) -> Value:
        """Adds any function that keeps the shape and dtype."""
        start, y = len(self.nodes), self.pointwise(Opaque, x)
        self.stock(start, [y], lambda read: [function(read(x))])
        return y
