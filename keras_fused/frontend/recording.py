"""What the recorder has seen, and how to run it again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_fused import runtime
from keras_fused.frontend import hooks
from keras_fused.frontend.opaque import Sample, unwrapped_call
from keras_fused.frontend.symbols import Symbol, substitute, symbols_in
from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Dropout, Node, Opaque, Value
from keras_fused.ir.plan import Plan
from keras_fused.native import Tensor


class Invocation(NamedTuple):
    """A call of a layer, an op or an operator on symbols, and the context that it was made in."""

    op: Any
    args: Any
    kwargs: Any
    context: hooks.Context = None

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_in((self.args, self.kwargs))

    def replay(self, read: Callable[[Value], Tensor]) -> Any:
        """Makes the call again, on the tensor of each symbol."""
        args, kwargs = substitute((self.args, self.kwargs), lambda symbol: read(symbol.value))
        function = unwrapped_call(self.op) if isinstance(self.op, keras.Layer) else self.op
        with hooks.within(self.context):
            return function(*args, **kwargs)


class Mark(NamedTuple):
    nodes: int
    opened: int
    closed: int


class Recording(runtime.Computation):
    """A computation, and the call that it came from.

    Attributes:
        inputs: One value for each tensor among the arguments.
        outputs: What the call returned, with symbols in the place of tensors.
        context: What it left in Keras's context.
        opened: The layers that were looked into.
        closed: The calls that run as written, and then get graphs of their own.
        layers: The layer of each node, if it has one.
        stale: The ids of the variables that a recorded call may change.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Value] = []
        self.outputs: Any = None
        self.context: hooks.Context = None
        self.opened: list[keras.Layer] = []
        self.closed: list[Sample] = []
        self.layers: dict[Node, Any] = {}
        self.stale: set[int] = set()
        self._changes: dict[Node, set[int]] = {}

    def mark(self) -> Mark:
        return Mark(len(self.nodes), len(self.opened), len(self.closed))

    def forget(self, mark: Mark) -> None:
        """Forgets everything since a mark."""
        self.roll_back(mark.nodes)
        del self.opened[mark.opened :], self.closed[mark.closed :]

    def add_call(self, mark: Mark, call: Invocation, outputs: Any) -> None:
        """Ties the nodes since a mark to the call that they were read from."""
        leaves = tree.flatten(outputs)
        places = [i for i, x in enumerate(leaves) if isinstance(x, Symbol)]

        def run(read: Callable[[Value], Tensor]) -> list[Tensor]:
            found = tree.flatten(call.replay(read))
            return [found[i] for i in places]

        self.stock(mark.nodes, [leaves[i].value for i in places], run)
        for node in self.nodes[mark.nodes :]:
            self.layers[node] = call.op
            if layer := self.moving.get(node):
                self._change(node, [layer.moving_mean, layer.moving_variance])
            elif isinstance(node, Dropout | Activation) and node.seed:
                self._change(node, [self.sources[node.seed.pieces].state])

    def add_opaque(self, call: Invocation, outputs: Any, variables: Any, **why: str) -> None:
        """Adds a call that runs as it was written, and that may change these variables."""
        mark, inputs = self.mark(), [x.value for x in call.symbols]
        node = self.node(Opaque, inputs, [x.value for x in symbols_in(outputs)], **why)
        self.add_call(mark, call, outputs)
        self._change(node, variables)

    def _change(self, node: Node, variables: Sequence[Any]) -> None:
        self._changes[node] = set(map(id, variables))
        # Tied weights are common, and a layer that changes a trainable one in `call` is not.
        is_wrapper = isinstance(self.layers[node], keras.layers.Wrapper)
        self.stale.update(id(v) for v in variables if is_wrapper or not v.trainable)

    def graph(self) -> Graph:
        """Returns the graph, in which no node may pass another that shares changing state."""
        next_change: dict[int, int] = {}
        next_use: dict[int, int] = {}
        for position, node in reversed(list(enumerate(self.nodes))):
            reads = {id(self.sources[weight]) for weight in node.weights}
            changes = self._changes.get(node, set())
            later = [next_change[v] for v in reads if v in next_change]
            if later := later + [next_use[v] for v in changes if v in next_use]:
                self.deadlines[node] = self.nodes[min(later)]
            next_change |= dict.fromkeys(changes, position)
            next_use |= dict.fromkeys(reads | changes, position)
        return self.graph_of([x.value for x in symbols_in(self.outputs)])

    def run(self, plan: Plan, tensors: Sequence[Tensor]) -> Any:
        """Returns what the call would for these tensors, by a plan of its graph."""
        inputs = dict(zip(self.inputs, tensors, strict=True))
        found = iter(runtime.Execution(self, plan, inputs, hooks.uncast).run())
        hooks.restore(self.context)
        return substitute(self.outputs, lambda _: next(found))
