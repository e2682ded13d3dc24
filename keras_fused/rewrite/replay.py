"""Runs a graph, with the kernels in the place of each group."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor, layers, ops, tree

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import dtype_of
from keras_fused.rewrite import spellings
from keras_fused.rewrite.chains import find_chains
from keras_fused.rewrite.gated import find_gated
from keras_fused.rewrite.graph import Graph, Node, substitute
from keras_fused.rewrite.group import Conditions, Group, against_onednn
from keras_fused.rewrite.pointwise import find_shuffles, find_subsamples


def find_groups(graph: Graph, conditions: Conditions) -> list[Group]:
    """Returns the groups for the layers as they are set now, in the order that they run."""
    groups = list(find_chains(graph, conditions))
    taken = {node for group in groups for node in group.nodes}
    groups += find_subsamples(graph, taken)
    groups += find_gated(graph, conditions, taken)
    # XLA runs a shuffle at memory speed too, and can merge it with its neighbours.
    if not conditions.against_xla:
        groups += find_shuffles(graph)
    return sorted(groups, key=lambda group: group.anchor.position)


class _Context(keras.Layer):
    """Calls a function with what Keras passes to layers alone: `training` and the inputs' masks.

    Variables are read uncast meanwhile.
    """

    def __init__(self) -> None:
        super().__init__(name="fused", dtype="float32", autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: Any, function: Any, training: Any = None, mask: Any = None) -> Any:
        return function(training, mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


class Replayer:
    """Runs graphs from within a layer's `call`."""

    def __init__(self) -> None:
        self._context = _Context()

    def training(self, **given: Any) -> Any:
        """Returns the `training` that a layer called now would get. Given one, Keras keeps that."""
        return self._context(None, function=lambda training, _: training, **given)

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> Any:
        """Returns the graph's outputs.

        The groups are found anew on each call, so that they follow any change to the layers.
        """
        conditions = Conditions(bool(self.training()), native.against_xla(), against_onednn())
        groups = find_groups(graph, conditions)
        owners = {node: group for group in groups for node in group.nodes}
        values = dict(zip(graph.inputs, inputs, strict=True))
        training: set[Node] = set()
        for node in graph.nodes:
            if node not in owners:
                _run_node(node, values)
                continue
            if isinstance(node.op, layers.BatchNormalization | layers.Dropout):
                given = {name: v for name, v in node.kwargs.items() if name == "training"}
                if self.training(**substitute(given, values)):
                    training.add(node)
            if node is owners[node].anchor:
                self._run_group(owners[node], values, training)
        return substitute(graph.outputs, values)

    def _run_group(
        self, group: Group, values: dict[KerasTensor, Tensor], training: set[Node]
    ) -> None:
        def compute(_: Any, mask: Any) -> Tensor:
            masked = any(each is not None for each in tree.flatten(mask))
            operands = None if masked else _in_one_dtype(group, values)
            return operands and group.compute(operands, training)

        values[group.output] = self._context([values[x] for x in group.inputs], function=compute)
        if values[group.output] is None:
            for node in group.nodes:
                _run_node(node, values)


def _run_node(node: Node, values: dict[KerasTensor, Tensor]) -> None:
    args, kwargs = substitute((node.args, node.kwargs), values)
    values.update(zip(node.outputs, tree.flatten(node.op(*args, **kwargs)), strict=False))


def _in_one_dtype(group: Group, values: dict[KerasTensor, Tensor]) -> list[Tensor] | None:
    """Casts a group's inputs as its layers would. Returns `None` if some node would not."""
    dtype = min(spellings.dtypes(*group.nodes), default=dtype_of(values[group.inputs[0]]))
    other = {x for x in group.inputs if dtype_of(values[x]) != dtype}
    readers = (node for node in group.nodes if not other.isdisjoint(node.inputs))
    if keras.backend.is_float_dtype(dtype) and all(vars(n.op).get("autocast") for n in readers):
        return [ops.cast(values[x], dtype) for x in group.inputs]
    return None
