"""The rule for MLPs with a gate or one of its activations, and for a gate that is in none."""

import functools
from collections.abc import Callable, Iterator, Set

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
from keras_fused.ir.settings import GATES, RELU
from keras_fused.planner import dense, feed_forward, gated
from keras_fused.planner.dense import Dense
from keras_fused.planner.gated import Gate
from keras_fused.planner.program import XLA_IS_AS_FAST, Match
from keras_fused.planner.readers import Reader
from keras_fused.planner.target import Target

_NAMES = ("SwiGLU", "GeGLU", "GeGLU", "ReGLU")  # of `GATES`
# Multiply-adds for each element moved. Below this, our last product with the residual sum as its
# epilogue beats the backend's and a pass after it.
_MOST_ARITHMETIC = 200


def find(graph: Graph, target: Target, taken: Set[Node]) -> Iterator[Match | Left]:
    """Yields each MLP, and each gate that is in none."""
    yield from (each.alone() for each in readers(graph, target, taken))
    for gate in _gates(graph, taken):
        if gate.plain:
            continue
        if target.xla and not target.insist:  # which runs a lone gate at memory speed too
            yield Left(tuple(gate.nodes), XLA_IS_AS_FAST)
        else:
            lower = functools.partial(gated.lower, gate)
            yield Match(_NAMES[gate.number], tuple(gate.nodes), lower)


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
    found = (gated.gate_at(graph, node) for node in graph.nodes)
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
    x = first[0].conv.input
    hidden, width = down.conv.kernel.shape[-2:]
    # The kernel takes a plain MLP's hidden tensor in two halves as well.
    widths = x.shape[-1], (hidden or 0) // (1 + gate.plain), hidden, width
    multiplies = target.multiplies_dense(x.dtype, *widths)
    scale = _scale_after(graph, down, taken)
    y = (scale or down).output
    add = _sum_after(graph, target, down, y, taken)
    if add and dropout and not all(graph.covers_batch(y, each) for each in add.inputs):
        add = None  # since the mask is drawn before any broadcast
    layers = (node for layer in (*first, down) for node in layer)
    nodes = graph.ordered(*gate.nodes, dropout, *layers, scale, add)
    along_width = len(first) == 2 or gate.plain or gate.axis == len(x.shape) - 1
    saves_a_pass = not (target.xla or (gate.plain and target.infers_with_onednn))
    saves_memory = target.training and not down.conv.frozen
    gains = (multiplies or saves_a_pass or saves_memory) and dense.repays_joining(first)
    if gate.plain and gate.function == RELU and not dropout:  # which stock keeps no more of
        gains &= multiplies
    if gate.plain and not gate.function.kind.endswith("gelu"):  # a convolution's is a chain's
        gains &= not (first[0].conv.window.size or down.conv.window.size)
    if not (along_width and (gains or target.insist) and taken.isdisjoint(nodes)):
        return None
    residual = next(each for each in add.inputs if each is not y) if add else None
    mlp = feed_forward.Mlp(
        first, gate, dropout, down, scale.factor if scale else None, residual, multiplies
    )
    parts = {
        "MLP" if gate.plain else "gated MLP": gate,
        "dropout": dropout,
        "scale": scale,
        "sum": add,
    }
    words = [word for word, part in parts.items() if part]
    trains = not all(layer.conv.frozen for layer in first)
    return Reader(", ".join(words), nodes, x, functools.partial(feed_forward.lower, mlp), trains)


def _scale_after(graph: Graph, down: Dense, taken: Set[Node]) -> Rescale | None:
    """Takes a layer scale. One starts so small that its products with weights underflow float16."""
    y, node = down.output, graph.after(down.output)
    if not isinstance(node, Rescale) or node in taken or down.conv.lora or y.dtype == "float16":
        return None
    return node if node.factor.shape == (*[1] * len(y.shape[1:]), y.shape[-1]) else None


def _sum_after(graph: Graph, target: Target, down: Dense, y: Value, taken: Set[Node]) -> Add | None:
    node, (hidden, width) = graph.after(y), (n or 0 for n in down.conv.kernel.shape[-2:])
    is_narrow = hidden * width < _MOST_ARITHMETIC * (hidden + width)
    gains = is_narrow and len(y.shape) > 2 and target.multiplies(y.dtype, hidden, width)
    return node if gains and isinstance(node, Add) and node not in taken else None
