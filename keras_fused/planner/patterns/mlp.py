"""Finds MLPs with a gate or one of its activations, and a gate that is in none."""

from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import (
    Activation,
    Add,
    Bias,
    Cast,
    Conv,
    Dropout,
    Multiply,
    Node,
    Opaque,
    Rescale,
    Value,
)
from keras_fused.ir.plan import Left
from keras_fused.ir.settings import GATES
from keras_fused.planner.cost import transformers as cost
from keras_fused.planner.patterns import XLA_IS_AS_FAST, Match, Reader, dense, gates
from keras_fused.planner.patterns.dense import Dense
from keras_fused.planner.patterns.gates import Gate
from keras_fused.planner.target import Target

_NAMES = ("SwiGLU", "GeGLU", "GeGLU", "ReGLU")  # of `GATES`


class Mlp(NamedTuple):
    """`output = down(dropout(gate(first(x)))) * scale + residual`."""

    first: list[Dense]
    gate: Gate
    dropout: Dropout | None
    down: Dense
    scale: Value | None
    residual: Value | None
    output: Value


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each MLP, and each gate that is in none."""
    yield from (each.match for each in readers(graph, target, taken))
    for gate in _gates(graph, taken):
        if gate.plain:
            continue
        if target.xla and not target.insist:  # which runs a lone gate at memory speed too
            yield Left(tuple(gate.nodes), XLA_IS_AS_FAST)
        else:
            yield Match(_NAMES[GATES.index(gate.function)], tuple(gate.nodes), (gate,))


def readers(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Reader]:
    """Yields each MLP that gains."""
    return filter(None, (_mlp(graph, target, gate, taken) for gate in _gates(graph, taken)))


def why_left(graph: Graph, product: Conv) -> str | None:
    """Says why a `Dense` is in no region. One with a row for each sample is too light for that."""
    if len(product.input.shape) < 3:
        return None
    later = _elementwise(graph.after(product.output), lambda node: graph.after(node.output))
    earlier = _elementwise(graph.before(product.input), lambda node: graph.before(node.input))
    for *between, other in (later, earlier):
        kinds = {type(node) for node in between}
        if not isinstance(other, Conv) or kinds <= {Bias, Cast}:
            continue
        functions = (node.function for node in between if isinstance(node, Activation))
        if Multiply in kinds or any(each in GATES for each in functions):
            return "its MLP is as fast in the backend's ops"
        return "the kernels take an MLP only with ReLU, SiLU, GELU or a gate"
    return "it is a lone matrix product, which the backend computes as fast"


def _elementwise(node: Node | None, step: Callable[[Node], Node | None]) -> list[Node | None]:
    """Returns a run of elementwise nodes, and the node at which it ends."""
    found = [node]
    while isinstance(node, Activation | Bias | Cast | Dropout | Multiply) or (
        isinstance(node, Opaque) and node.kind == "activation" and node.inputs and node.outputs
    ):
        found.append(node := step(node))
    return found


def _gates(graph: Graph, taken: Set[Node]) -> Iterator[Gate]:
    found = (gates.gate_at(graph, node) for node in graph.nodes)
    return (gate for gate in found if gate and taken.isdisjoint(gate.nodes))


def _mlp(graph: Graph, target: Target, gate: Gate, taken: Set[Node]) -> Reader | None:
    ends = [graph.before(x) for x in gate.inputs]
    convs = (graph.before(node.input) if isinstance(node, Bias) else node for node in ends)
    found = [dense.at(graph, conv, set()) for conv in convs]
    first = list(filter(None, found))
    after = graph.after(gate.nodes[-1].output)
    dropout = after if isinstance(after, Dropout) and target.shards == 1 else None
    down = dense.at(graph, graph.after(dropout.output) if dropout else after, taken)
    if not down or first != found or first[0].conv.input is not first[-1].conv.input:
        return None
    x, scale = first[0].conv.input, _scale_after(graph, down, taken)
    y = (scale or down).output
    add = graph.after(y)
    if not isinstance(add, Add) or add in taken or not cost.adds_residual(target, down):
        add = None
    elif dropout and not all(graph.covers_batch(y, each) for each in add.inputs):
        add = None  # since the mask is drawn before any broadcast
    layers = (node for layer in (*first, down) for node in layer)
    nodes = graph.ordered(*gate.nodes, dropout, *layers, scale, add)
    along_width = len(first) == 2 or gate.plain or gate.axis == len(x.shape) - 1
    gains = target.insist or cost.mlp_gains(target, first, gate, down, bool(dropout))
    if not (along_width and gains and taken.isdisjoint(nodes)):
        return None
    residual = next(each for each in add.inputs if each is not y) if add else None
    factor = scale.factor if scale else None
    mlp = Mlp(first, gate, dropout, down, factor, residual, nodes[-1].output)
    words: dict[str, object] = {"MLP" if gate.plain else "gated MLP": gate, "dropout": dropout}
    words |= {"scale": scale, "sum": add}
    match = Match(", ".join(filter(words.get, words)), nodes, (mlp,))
    return Reader(match, x, keeps_input=not all(layer.conv.frozen for layer in first))


def _scale_after(graph: Graph, down: Dense, taken: Set[Node]) -> Rescale | None:
    """Takes a layer scale. One starts so small that its products with weights underflow float16."""
    y, node = down.output, graph.after(down.output)
    if not isinstance(node, Rescale) or node in taken or down.conv.lora or y.dtype == "float16":
        return None
    return node if node.factor.shape == (*[1] * len(y.shape[1:]), y.shape[-1]) else None
