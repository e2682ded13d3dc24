"""The graph of a model, or of a subclassed layer's `call`, recorded through Keras's public API."""

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import KerasTensor, tree


def symbols_in(structure: Any) -> list[KerasTensor]:
    """Returns the symbolic tensors in a nested structure."""
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, KerasTensor)]


def substitute(structure: Any, values: dict[KerasTensor, Any]) -> Any:
    """Returns the structure with a value in the place of each symbolic tensor."""
    return tree.map_structure(lambda x: values[x] if isinstance(x, KerasTensor) else x, structure)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that a layer holds. Keras offers this property on models alone."""
    return keras.Model.layers.fget(layer)


@dataclasses.dataclass(eq=False)
class Node:
    """One call of a layer or an operation. `position` counts the calls before it."""

    position: int
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[KerasTensor]

    @functools.cached_property
    def inputs(self) -> list[KerasTensor]:
        return symbols_in((self.args, self.kwargs))

    @property
    def input(self) -> KerasTensor:
        return self.inputs[0]

    @property
    def output(self) -> KerasTensor:
        return self.outputs[0]


class Graph:
    """The nodes between `inputs` and the structure `outputs`, in the order that Keras runs them."""

    def __init__(self, inputs: Sequence[KerasTensor], outputs: Any) -> None:
        self.inputs = list(inputs)
        self.nodes: list[Node] = []
        flat = symbols_in(outputs)
        with _room_to_recurse():
            clone = keras.models.clone_model(
                keras.Model(self.inputs, flat, name="graph"),
                input_tensors=self.inputs,
                clone_function=lambda op: op,
                call_function=self._record,
            )
        self.outputs = substitute(outputs, dict(zip(flat, clone.outputs, strict=True)))
        self.producers = {x: node for node in self.nodes for x in node.outputs}
        # `None` stands for the caller, who reads the outputs.
        self.readers: dict[KerasTensor, list[Node | None]] = collections.defaultdict(list)
        for node in self.nodes:
            for x in node.inputs:
                self.readers[x].append(node)
        for x in clone.outputs:
            self.readers[x].append(None)
        self.uses = collections.Counter(id(node.op) for node in self.nodes)

    def _record(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = op(*args, **kwargs)
        self.nodes.append(Node(len(self.nodes), op, args, kwargs, tree.flatten(outputs)))
        return outputs

    def after(self, x: KerasTensor) -> Node | None:
        """Returns the node that reads `x`, if nothing else does."""
        return self.readers[x][0] if len(self.readers[x]) == 1 else None

    def before(self, x: KerasTensor) -> Node | None:
        """Returns the node that computes `x`, if just one node reads it."""
        return self.producers.get(x) if self.after(x) else None


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    """Keras walks a graph recursively, and we are deeper in the stack than whoever built it."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(2 * limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def trace(layer: keras.Layer, call: Callable[..., Any], arguments: Any) -> Graph:
    """Records `call` on `(args, kwargs)`, whose tensors are symbolic inputs.

    Raises:
        Exception: If the call fails on symbolic tensors, or does something that no node replays.
    """
    args, kwargs = arguments
    with _watched(layer) as called:
        outputs = call(*args, **kwargs)
    graph = Graph(symbols_in(arguments), outputs)
    leaves = tree.flatten([graph.outputs, [(node.args, node.kwargs) for node in graph.nodes]])
    if any(keras.ops.is_tensor(x) and not isinstance(x, keras.Variable) for x in leaves):
        raise ValueError("it computes a tensor that does not stem from its inputs")
    if unused := [each.name for each in called if not graph.uses[id(each)]]:
        raise ValueError(f"it calls `{unused[0]}` and drops the result")
    return graph


@contextlib.contextmanager
def _watched(layer: keras.Layer) -> Iterator[list[keras.Layer]]:
    """Lists the sublayers that are called, and refuses and undoes any change to the layer."""
    called, children, before = [], sublayers(layer), dict(vars(layer))

    def note(child: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        called.append(child)
        return type(child).compute_output_spec(child, *args, **kwargs)

    for child in children:
        vars(child)["compute_output_spec"] = functools.partial(note, child)
    try:
        with keras.StatelessScope(collect_losses=True) as scope:
            yield called
        changed = [name for name, value in vars(layer).items() if before.get(name) is not value]
        changed += [v.name for v in layer.variables if scope.get_current_value(v) is not None]
        if changed or scope.losses:
            raise ValueError(f"it changes `{[*changed, 'losses'][0]}`")
    finally:
        for child in children:
            del vars(child)["compute_output_spec"]
        vars(layer).clear()
        vars(layer).update(before)
