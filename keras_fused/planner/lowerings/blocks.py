"""Lowers a convolutional region, with its channels last and its widths rounded up.

The matrix kernels need widths that are a multiple of 8, so ShuffleNetV2's 58 channels become 64.
A zero channel has zero weights, so it stays zero.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from keras_fused.ir.graph import inputs_of
from keras_fused.ir.nodes import Activation, Concat, Value
from keras_fused.ir.settings import LINEAR, Function
from keras_fused.planner.cost import convolution as cost
from keras_fused.planner.emitter import Emitter
from keras_fused.planner.lowerings import batch_norm, folded, memory_bound
from keras_fused.planner.lowerings.batch_norm import BatchNorm
from keras_fused.planner.lowerings.convolution import add_bias, convolve
from keras_fused.planner.lowerings.normalize import Normalization, normalize_and_pool, view_of
from keras_fused.planner.lowerings.tables import lower
from keras_fused.planner.lowerings.terms import convolve_term
from keras_fused.planner.patterns.blocks import Block, Branch
from keras_fused.planner.patterns.convolution import Network
from keras_fused.planner.patterns.memory_bound import Group, MemoryBound
from keras_fused.planner.patterns.terms import find_terms
from keras_fused.planner.target import MULTIPLE, Target

_SMALLEST_EPSILON = 1e-12  # a zero channel's variance is zero


@lower.register
def _network(network: Network, e: Emitter) -> None:
    groups = _nested(network.groups)
    blocks = [group for group in groups if isinstance(group, Block)]
    # A global pool's output may have fewer axes.
    axis = -1 if groups[0].axis == len(groups[0].inputs[0].shape) - 1 else groups[0].axis
    widens = _can_widen(blocks) and _widening_pays(blocks, e.target)
    norms = (branch.norm for block in blocks for branch in block.branches)
    variances = {norm.statistics[1] for norm in norms if norm and norm.statistics}

    def widened(x: Value, axes: int) -> Value:
        return e.resize(x, _rounded(x, axes).shape, fill=int(x in variances)) if widens else x

    for x in inputs_of([node for group in groups for node in group.nodes]):
        e.values[x] = widened(e.move_axis(x, axis, -1), 1)
    for weight in (weight for block in blocks for node in block.nodes for weight in node.weights):
        e.values[weight] = widened(weight, min(len(weight.shape), 2))
    lowering = _Blocks(e, groups, widens)
    for group in groups:
        e.node = group.anchor
        if isinstance(group, Block):
            e.values[group.output] = lowering.lower(group)
        elif not lowering.hands_on_activation(group):
            memory_bound.LOWERINGS[group.kind](e, group)
    (output,) = groups[-1].outputs
    trimmed = e.resize(e[output], (*e[output].shape[:-1], output.shape[axis]))
    e.values[output] = e.move_axis(trimmed, -1, axis)


def _nested(groups: Sequence[Group]) -> list[Group]:
    """Rewrites a concatenation of a list that has grown, as one of the earlier one and the rest."""
    outputs: dict[tuple[Value, ...], Value] = {}
    found = []
    for group in groups:
        if isinstance(group, MemoryBound) and isinstance(group.nodes[0], Concat):
            parts = group.inputs
            if count := next((n for n in range(len(parts) - 1, 1, -1) if parts[:n] in outputs), 0):
                group = dataclasses.replace(group, inputs=(outputs[parts[:count]], *parts[count:]))
            outputs[parts] = group.outputs[0]
        found.append(group)
    return found


def _rounded(x: Value, axes: int) -> Value:
    """Gives the last axes their zero channels. The few channels of an image get none."""
    last = [
        n if not n or n < 2 * MULTIPLE else -(-n // MULTIPLE) * MULTIPLE for n in x.shape[-axes:]
    ]
    return x.like((*x.shape[:-axes], *last))


def _can_widen(blocks: Sequence[Block]) -> bool:
    def allows(branch: Branch) -> bool:
        if branch.norm and branch.measures and branch.norm.epsilon < _SMALLEST_EPSILON:
            return False
        # Zero channels would move those of some group.
        is_multiplied = branch.conv and branch.conv.depthwise and branch.widths[1] != 1
        return not (branch.conv and (branch.groups > 1 or is_multiplied))

    # An RReLU's slopes follow from each element's index.
    return all(not block.seed and all(map(allows, block.branches)) for block in blocks)


def _widening_pays(blocks: Sequence[Block], target: Target) -> bool:
    kernels = ((b, b.conv.kernel) for block in blocks for b in block.branches if b.conv)
    return any(cost.needs_widening(target, b, _rounded(kernel, 2)) for b, kernel in kernels)


class _Blocks:
    """Lowers the blocks of one region. With `widens`, its output is going to be sliced."""

    def __init__(self, e: Emitter, groups: Sequence[Group], widens: bool) -> None:
        self.e, self.widens = e, widens
        self.readers: dict[Value, list[Group]] = collections.defaultdict(list)
        for group in groups:
            for x in group.inputs:
                self.readers[x].append(group)
        concats = {g.outputs[0]: g.inputs for g in groups if isinstance(g.nodes[0], Concat)}
        # The concatenations that lie in another or hold one, as a dense block's do.
        self.growing = {
            x for y in concats for part in concats[y] if part in concats for x in (y, part)
        }
        # The activations that a depthwise convolution applies to its input.
        self.functions: dict[Value, Function] = {}
        self.terms = find_terms(groups, e.target)

    def lower(self, block: Block) -> Value:
        """Returns a block's output."""
        algorithms = [
            self._algorithm(branch) if branch.conv and branch not in self.terms else None
            for branch in block.branches
        ]
        function = LINEAR if self._leaves_activation(block) else block.function
        folds = folded.serves(self.e, block, function, algorithms) and not self._is_excited(block)
        if not folds and block.is_biased:
            function = block.function
        if function != block.function:
            self.functions[block.output] = block.function
        if folds:
            return folded.lower(self.e, block, function)
        if block.is_biased and len(self.terms.get(block.main, ())) > 1:
            return self._biased_sum(block)
        return self._direct(block, algorithms, function)

    def hands_on_activation(self, group: MemoryBound) -> bool:
        """Leaves a lone activation to the depthwise convolution that reads it, if one does."""
        node, reader = group.nodes[0], self._only_convolution(group.outputs[0])
        if not (isinstance(node, Activation) and reader and reader.is_small_depthwise):
            return False
        self.e.values[node.output], self.functions[node.output] = self.e[node.input], node.function
        return True

    def _only_convolution(self, x: Value) -> Branch | None:
        """Returns the main branch whose convolution is all that reads a value."""
        (reader,) = self.readers[x] if len(self.readers[x]) == 1 else [None]
        is_main = isinstance(reader, Block) and reader.main.conv and reader.main.source is x
        return reader.main if isinstance(reader, Block) and is_main else None

    def _algorithm(self, branch: Branch) -> cost.Algorithm:
        assert branch.conv
        e, kernel = self.e, self.e[branch.conv.kernel]
        view = view_of(e, e[branch.source]) if len(self.readers[branch.source]) == 1 else None
        is_basic = view and view.settings["function"].is_basic and not view.context.accumulates
        # In inference, an implicit GEMM before it has applied the view already.
        is_applied = view and e.target.lean and e.made_by(view.input, "fprop")
        has_prologue = bool(is_basic and not is_applied and not branch.is_stem(kernel))
        return cost.algorithm(e.target, branch, kernel, has_prologue)

    def _leaves_activation(self, block: Block) -> bool:
        """A depthwise kernel applies the activation before it, and goes back through that too."""
        reader = self._only_convolution(block.output)
        is_plain = block.function.is_basic and not (block.shortcut or self._accumulates(block))
        return bool(reader and reader.is_small_depthwise and is_plain)

    def _is_excited(self, block: Block) -> bool:
        """Squeeze-and-excite takes in a batch norm's passes, so folding would only add algebra."""
        kinds = [each.kind for each in self.readers[block.output] if isinstance(each, MemoryBound)]
        return "squeeze-and-excite" in kinds and block.main.measures and not block.shortcut

    def _accumulates(self, block: Block) -> bool:
        """Statistics that span replicas need an exchange between the sums and the correction."""
        norm = block.main.norm
        if not norm or block.main.conv or block.shortcut or norm.input not in self.growing:
            return False
        spans_replicas = block.main.measures and (norm.synchronized or self.e.split)
        return not (block.pool or block.alpha or block.seed or spans_replicas)

    def _terms(self, branch: Branch) -> list[Value]:
        assert branch.conv
        kernel = self.e[branch.conv.kernel]
        return [convolve_term(self.e, term, kernel, self._algorithm) for term in self.terms[branch]]

    def _sum(self, total: Value, term: Value, function: Function = LINEAR) -> Value:
        return self.e.op("residual", total.like(), x=term, x2=total, function=function)

    def _biased_sum(self, block: Block) -> Value:
        """The last term takes the bias, so that one kernel adds that, the rest and a rectifier."""
        e, bias = self.e, self.e[block.main.bias.bias] if block.main.bias else None
        *others, y = self._terms(block.main)
        view = {"x": y, "norm": batch_norm.identity(e, y.width, y, bias), "function": LINEAR}
        y = e.op("normalize", y.like(), Normalization([BatchNorm(bias=bias)]), **view)
        return self._sum(functools.reduce(self._sum, others), y, block.function)

    def _branch(self, branch: Branch, algorithm: cost.Algorithm | None) -> tuple[Value, BatchNorm]:
        e, function = self.e, self.functions.get(branch.source, LINEAR)
        if branch in self.terms:
            y = functools.reduce(self._sum, self._terms(branch))
        else:
            y = convolve(e, branch, algorithm, function) if algorithm else e[branch.source]

        def measure(**norm: Any) -> Value:
            return e.op("statistics", {"norm": y.per_channel(6)}, x=y, **norm)["norm"]

        return y, batch_norm.lower(e, branch, y, y, measure)

    def _direct(
        self, block: Block, algorithms: Sequence[cost.Algorithm | None], function: Function
    ) -> Value:
        """Each convolution's output is written, measured, and then normalised."""
        e = self.e
        (y, norm), *others = branches = list(map(self._branch, block.branches, algorithms))
        if block.is_raw:
            return y
        by_output = block.is_biased and function != LINEAR
        if self._is_left_to_xla(block, y) and block.is_biased:
            return add_bias(e, y, norm, function)
        alpha, coefficients = block.alpha and e[block.alpha], norm.coefficients
        if alpha:
            coefficients = e.op("with_alphas", y.per_channel(6), norm=coefficients, alpha=alpha)
        arguments: dict[str, Any] = {"x": y, "norm": coefficients, "function": function}
        for x2, norm2 in others:
            arguments |= {"x2": x2, "norm2": norm2.coefficients}
        if block.seed:
            arguments["seed"] = e.seed(block.seed)
        accumulates = self._accumulates(block)
        is_large = block.main.is_depthwise or accumulates
        own = Normalization([n for _, n in branches], alpha, by_output, accumulates, is_large)
        if window := block.pool_window:
            return normalize_and_pool(e, own, window, **arguments)
        name = "backend_normalize" if self._is_left_to_xla(block, y) else "normalize"
        return e.op(name, y.like(), own, **arguments)

    def _is_left_to_xla(self, block: Block, y: Value) -> bool:
        """XLA merges a bias into its convolution, and a region's end into a slice or a product."""
        readers, target = self.readers[block.output], self.e.target
        has_epilogue = self.e.made_by(y, "fprop") and (block.is_biased or target.lean)
        if not target.xla or has_epilogue or block.shortcut or block.alpha or block.seed:
            return False
        if block.is_biased:
            is_loaded = readers and all(isinstance(each, MemoryBound) for each in readers)
            return not (is_loaded and block.function == LINEAR)
        merges = self.widens or not block.function.is_rectifier
        return merges and not readers and not self._accumulates(block)
