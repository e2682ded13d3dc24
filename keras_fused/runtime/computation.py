"""A graph as it is built, with what its values and nodes stand for outside it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_fused import native
from keras_fused.ir.builder import Builder
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Dropout, Node, Opaque, Seed, Value
from keras_fused.native import Tensor
from keras_fused.planner import Budget


@dataclasses.dataclass(frozen=True, eq=False)
class StockCall:
    """The call that some nodes were read from. It runs if the kernels take none of them.

    Attributes:
        run: Takes a function that gives the tensor of a value, and returns those of `outputs`.
        repeat: The same as a pure function, if it can be one. It also takes a function that gives
            what stands for each of its `captures`, the tensors that it reads besides `inputs`.
    """

    nodes: Sequence[Node]
    outputs: Sequence[Value]
    run: Callable[[Callable[[Value], Tensor]], Sequence[Tensor]]
    repeat: Callable[..., Sequence[Tensor]] | None = None
    inputs: Sequence[Value] = ()
    captures: Sequence[Tensor] = ()


class Computation(Builder):
    """Everything that it takes to run a plan of its graph, but for the inputs.

    Attributes:
        sources: For each weight, a variable, a tensor, the number that fills it, or a generator.
        views: For some weights, what turns the source into that shape.
        constants: The tensors that stem from no input.
        moving: The layer whose moving statistics a batch norm updates.
        rematerialized: The nodes of the layers that were built in a `RematScope`.
        once: As in `Budget`, as is `bound`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[Value, Any] = {}
        self.views: dict[Value, Callable[[Tensor], Tensor]] = {}
        self.constants: dict[Value, Tensor] = {}
        self.moving: dict[Node, keras.Layer] = {}
        self.calls: dict[Node, StockCall] = {}
        self.rematerialized: set[Node] = set()
        self.once: set[Node] = set()
        self.bound: set[Value] = set()

    def tensor(self, tensor: Tensor) -> Value:
        """Returns a value that stands for a tensor."""
        x = Value(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))
        self.constants[x] = tensor
        return x

    def weight(self, name: str, source: Any, x: Value, shape: Sequence[int | None] = ()) -> Value:
        """Returns a weight of a node that reads `x`. It is read, and reshaped, when that runs."""
        weight = Value(tuple(shape or source.shape), x.wide, f"{self.name}.{name}")
        self.sources[weight] = source
        if tuple(getattr(source, "shape", weight.shape)) != weight.shape:
            self.views[weight] = lambda tensor: ops.reshape(tensor, [n or -1 for n in shape])
        return weight

    def seed(self, generator: keras.random.SeedGenerator, x: Value) -> Seed:
        """Returns the seed that a node which reads `x` draws when it runs."""
        dtype = keras.backend.standardize_dtype(generator.state.dtype)
        return Seed(self.weight("seed", generator, x, (4, 2)), dtype)

    def draws_globally(self, start: int = 0) -> bool:
        """Returns whether stock draws for a node from number `start` on with PyTorch's generator.

        Only in its own turn does such a dropout get stock's mask.
        """
        seeds = (
            x for node in self.nodes[start:] if isinstance(node, Dropout) for x in node.weights
        )
        return native.is_eager_backend() and any(
            self.sources[x]._initial_seed is None for x in seeds
        )

    def nodes_from(self, start: int) -> list[Node]:
        """Returns the nodes of the call that began with number `start`. Casts belong to none."""
        return [node for node in self.nodes[start:] if self.casts.keys().isdisjoint(node.outputs)]

    def stock(self, start: int, outputs: Sequence[Value], run: Callable[..., Any]) -> None:
        """Says which call the nodes from number `start` on were read from."""
        nodes = self.nodes_from(start)
        self.calls.update(dict.fromkeys(nodes, StockCall(nodes, outputs, run)))

    def apply(self, function: Callable[[Tensor], Tensor], x: Value) -> Value:
        """Adds any function that keeps the shape and dtype."""
        start, y = len(self.nodes), self.pointwise(Opaque, x)
        self.stock(start, [y], lambda read: [function(read(x))])
        return y

    def budget(self, graph: Graph, share: float) -> Budget | None:
        """Returns what a plan may recompute. At a share of 1, that is what is `rematerialized`."""
        if share == 1 and not self.rematerialized:
            return None
        calls = dict.fromkeys(self.calls[node] for node in graph.nodes if node in self.calls)
        given = {x for call in calls for x in call.outputs}

        def uncast(x: Value) -> Value:
            return uncast(self.casts[x].input) if x in self.casts and x not in given else x

        def with_casts(call: StockCall) -> list[Node]:
            casts = (self.casts.get(x) for x in call.outputs)
            return [*call.nodes, *(cast for cast in casts if cast and cast in graph.positions)]

        reads, once = {}, set(self.once)
        for node in graph.nodes:
            call = self.calls.get(node)
            reads[node] = [*map(uncast, [*node.inputs, *(call.inputs if call else ())])]
            is_unknown = isinstance(node, Opaque) and not (call and call.repeat)
            if is_unknown or (share == 1 and call and node not in self.rematerialized):
                once.add(node)
        outputs, runs = [*map(uncast, graph.outputs)], [*map(with_casts, calls)]
        return Budget(share if share < 1 else 0, reads, outputs, runs, once, self.bound)
