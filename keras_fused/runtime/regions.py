"""Runs a region's calls as one differentiable function."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_fused import native
from keras_fused.ir.graph import batched_inputs_of, broadcast_inputs_of
from keras_fused.ir.nodes import Norm, Value
from keras_fused.ir.plan import Region
from keras_fused.native import Tensor
from keras_fused.runtime import calls, reference, statistics


def run(region: Region, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> dict[Value, Tensor]:
    """Returns the region's outputs, and moments that are not to be differentiated."""
    tensors = dict(zip([*region.inputs, *region.weights], [*inputs, *weights], strict=True))
    batched, terms = batched_inputs_of(region.nodes), broadcast_inputs_of(region.nodes)
    whole_batches = [x for x in batched if x not in terms]
    tensors.update(
        zip(whole_batches, _in_one_batch([tensors[x] for x in whole_batches]), strict=True)
    )
    given = [*batched, *(x for x in tensors if x not in batched)]
    graph, norms = region.calls, [node for node in region.nodes if isinstance(node, Norm)]
    side = [x for x in graph.results if x not in region.outputs]

    def forward(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]], Any]:
        values = calls.run_calls(graph.forward, dict(zip(given, tensors, strict=True)))
        kept = {x: values[x] for x in graph.kept}

        def backward(grads: Sequence[Tensor]) -> list[Tensor]:
            # A profile shows the backward pass of batch norms under the name of PaddlePaddle's op.
            scope = native.backend().name_scope("fused_dconv_drelu_dbn")
            with scope if norms else contextlib.nullcontext():
                known = kept | dict(zip(graph.cotangents, grads, strict=True))
                found = calls.run_calls(graph.backward, known)
            return [
                found[graph.gradients[x]] if x in graph.gradients else ops.zeros_like(tensor)
                for x, tensor in zip(given, tensors, strict=True)
            ]

        found = {x: values[place] for x, place in graph.results.items()}
        return [found[x] for x in region.outputs], backward, [found[x] for x in side]

    def by_reference(*tensors: Tensor) -> tuple[list[Tensor], Any]:
        values = reference.Values(zip(given, tensors, strict=True))
        for node in region.nodes:
            reference.compute(node, values, region.split)
        return [values[x] for x in region.outputs], [values[x] for x in side]

    def whole(rows: Sequence[Tensor], rest: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        return native.backend().custom_gradient(
            forward, by_reference, [*rows, *rest], region.hands_on
        )

    ordered = [tensors[x] for x in given]
    outputs, moments = native.backend().per_shard(
        whole, ordered[: len(batched)], ordered[len(batched) :]
    )
    counts = [node.moments.rows for node in norms if node.moments]
    found = dict.fromkeys(counts, statistics.smallest_size(outputs[0])) if counts else {}
    return found | dict(zip([*region.outputs, *side], [*outputs, *moments], strict=True))


def _in_one_batch(inputs: Sequence[Tensor]) -> list[Tensor]:
    """A sum may broadcast a batch that turns out to be 1. Where none does, this copies nothing."""
    have_batches = len(inputs) > 1 and all(len(x.shape) > 1 for x in inputs)
    if not have_batches or None not in [x.shape[0] for x in inputs]:
        return list(inputs)
    batch = ops.shape(inputs[0])[0]
    for x in inputs[1:]:
        batch = ops.where(ops.equal(batch, 1), ops.shape(x)[0], batch)
    return [ops.broadcast_to(x, (batch, *ops.shape(x)[1:])) for x in inputs]
