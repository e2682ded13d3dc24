"""Runs a region's calls as one differentiable function."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_fused import native
from keras_fused.ir.graph import broadcast_inputs_of
from keras_fused.ir.nodes import Norm, Value
from keras_fused.ir.ops import pruned
from keras_fused.ir.plan import Region
from keras_fused.native import Backward, Tensor
from keras_fused.runtime import reference, statistics
from keras_fused.runtime.calls import Schedule

_functions = weakref.WeakKeyDictionary[Region, "_Function"]()


def run(
    region: Region, inputs: Sequence[Tensor], weights: Sequence[Tensor], is_read: bool = False
) -> dict[Value, Tensor]:
    """Returns the region's outputs and moments. Those have gradients only if any `is_read`."""
    source = region.original or region
    if source not in _functions:
        _functions[source] = _Function(source)
    found = _functions[source]([*inputs, *weights], is_read)
    pairs = zip(source.results, region.results, strict=True)
    return {own: found[theirs] for theirs, own in pairs if theirs in found}


class _Function:
    """All that follows from a region alone, which an eager step need work out only once.

    Attributes:
        given: The inputs and weights, of which the first `batched` have a batch.
    """

    def __init__(self, region: Region) -> None:
        self.nodes, self.outputs, self.graph = region.nodes, region.outputs, region.calls
        self.split, self.hands_on = region.split, region.hands_on
        self.operands = [*region.inputs, *region.weights]
        batched, terms = region.batched_inputs, broadcast_inputs_of(region.nodes)
        self.batched, self.whole_batches = len(batched), [x for x in batched if x not in terms]
        self.given = list(dict.fromkeys([*batched, *self.operands]))
        self.side = [x for x in self.graph.results if x not in region.outputs]
        self.norms = [node for node in region.nodes if isinstance(node, Norm)]
        self._forward = Schedule(
            self.graph.forward, [*self.graph.results.values(), *self.graph.kept]
        )
        self._backwards: dict[tuple[bool, ...], Schedule] = {}

    def __call__(self, operands: Sequence[Tensor], is_read: bool) -> dict[Value, Tensor]:
        tensors, backend = dict(zip(self.operands, operands, strict=True)), native.backend()
        batches = _in_one_batch([tensors[x] for x in self.whole_batches])
        tensors.update(zip(self.whole_batches, batches, strict=True))

        def whole(rows: Sequence[Tensor], rest: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
            given = [*rows, *rest]
            found, side = backend.custom_gradient(
                self.forward, self.reference, given, self.hands_on
            )
            if not (is_read and side):
                return found, side
            return found, backend.with_gradient_of(self._moments, given, lambda *_: side)

        ordered = [tensors[x] for x in self.given]
        outputs, moments = backend.per_shard(
            whole, ordered[: self.batched], ordered[self.batched :]
        )
        counts = [node.moments.rows for node in self.norms if node.moments]
        found = dict.fromkeys(counts, statistics.smallest_size(outputs[0])) if counts else {}
        return found | dict(zip([*self.outputs, *self.side], [*outputs, *moments], strict=True))

    def forward(self, *tensors: Tensor) -> tuple[list[Tensor], Backward, Any]:
        values = self._forward.run(dict(zip(self.given, tensors, strict=True)))
        backward = Backward(self.backward, [values[x] for x in self.graph.kept])
        outputs, side = (
            [values[self.graph.results[x]] for x in xs] for xs in (self.outputs, self.side)
        )
        return outputs, backward, side

    def backward(
        self, kept: list[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        graph, pairs = self.graph, zip(self.given, wanted, strict=True)
        places = [graph.gradients.get(x) if is_wanted else None for x, is_wanted in pairs]
        if (key := tuple(wanted)) not in self._backwards:
            needed = list(filter(None, places))
            self._backwards[key] = Schedule(pruned(graph.backward, needed), needed)
        known = dict(zip([*graph.kept, *graph.cotangents], [*kept, *grads], strict=True))
        kept.clear()
        # A profile shows the backward pass of batch norms under the name of PaddlePaddle's op.
        scope = native.backend().name_scope("fused_dconv_drelu_dbn")
        with scope if self.norms else contextlib.nullcontext():
            found = self._backwards[key].run(known)
        return [place and found[place] for place in places]

    def reference(self, *tensors: Tensor) -> tuple[list[Tensor], Any]:
        values = reference.Values(zip(self.given, tensors, strict=True))
        for node in self.nodes:
            reference.compute(node, values, self.split)
        return [values[x] for x in self.outputs], [values[x] for x in self.side]

    def _moments(self, *tensors: Tensor) -> list[Tensor]:
        return self.reference(*tensors)[1]


def _in_one_batch(inputs: Sequence[Tensor]) -> list[Tensor]:
    """A sum may broadcast a batch that turns out to be 1. Where none does, this copies nothing."""
    have_batches = len(inputs) > 1 and all(len(x.shape) > 1 for x in inputs)
    if not have_batches or None not in [x.shape[0] for x in inputs]:
        return list(inputs)
    batch = ops.shape(inputs[0])[0]
    for x in inputs[1:]:
        batch = ops.where(ops.equal(batch, 1), ops.shape(x)[0], batch)
    return [ops.broadcast_to(x, (batch, *ops.shape(x)[1:])) for x in inputs]
