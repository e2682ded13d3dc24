"""Walks a model, and records each part that `fuse` can reach."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_fused.layers.norm_layer import NormLayer
from keras_fused.rewrite.calls import FusedCall, LayerCall, ModelCall, has_graph, installed
from keras_fused.rewrite.graph import Graph, sublayers
from keras_fused.rewrite.spellings import from_keras


class Part(NamedTuple):
    """A layer that holds or calls others. `call` is set if `fuse` takes it over."""

    layer: keras.Layer
    prefix: str
    call: FusedCall | None
    graph: Graph | None


def nested_layers(model: keras.Model) -> list[keras.Layer]:
    """Returns the model and every layer within it, each once."""
    found, pending = {}, [model]
    while pending:
        layer = pending.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            pending += sublayers(layer)
    return list(found.values())


def survey(model: keras.Model, inside: tuple[type, ...]) -> Iterator[Part]:
    """Yields the parts of a model, outermost first, and changes none of them."""
    seen: set[int] = set()
    pending: list[tuple[keras.Layer, str, Any]] = [(model, "", None)]
    while pending:
        layer, prefix, sample = pending.pop()
        if id(layer) in seen or isinstance(layer, NormLayer):
            continue
        seen.add(id(layer))
        call, graph = installed(layer) or _new_call(layer, inside), None
        if call:
            graph = call.graph() if isinstance(call, ModelCall) else call.graph(sample)
        children = sublayers(layer)
        if call or children:
            yield Part(layer, prefix, call, graph)
        samples = {id(node.op): (node.args, node.kwargs) for node in graph.nodes} if graph else {}
        pending += [(c, f"{prefix}{c.name}/", samples.get(id(c))) for c in reversed(children)]


def _new_call(layer: keras.Layer, inside: tuple[type, ...]) -> Any:
    if has_graph(layer):
        return ModelCall(layer)
    if isinstance(layer, inside) and not from_keras(type(layer)) and "call" not in vars(layer):
        return LayerCall(layer)
    return None
