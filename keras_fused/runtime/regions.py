"""Runs a region's calls as one differentiable function."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from keras_fused import native
from keras_fused.ir.graph import batched_inputs_of, broadcast_inputs_of
from keras_fused.ir.nodes import Norm, Value
from keras_fused.ir.plan import Call, Region
from keras_fused.native import Tensor, search
from keras_fused.runtime import operations, reference, statistics


def run_calls(calls: Sequence[Call], given: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    """Returns the given values and the results of all calls."""
    values, backend = dict(given), native.backend()
    for call in calls:
        arguments = {name: values[x] for name, x in call.operands.items()} | call.settings
        with backend.name_scope(call.scope) if call.scope else contextlib.nullcontext():
            if call.name[0].isupper():
                found = _launch(call, arguments)
            else:
                found = getattr(operations, call.name)(**arguments)
        results = found if isinstance(found, tuple) else [found]
        values.update(zip(call.results.values(), results, strict=True))
    return values


def _launch(call: Call, arguments: dict[str, Any]) -> Any:
    arguments |= {k: native.real(v) for k, v in call.settings.items() if isinstance(v, float)}
    if window := arguments.pop("window", None):
        arguments |= window.slides()
    if arguments.get("width") and "into" not in arguments and native.backend().checks_numerics():
        # The channels that later calls write would hold whatever the memory did.
        x, sizes = arguments["x"], [arguments.get(f"size{i}") or 1 for i in range(3)]
        batch, *pixels = ops.shape(x)[:-1]
        shape = (batch, *map(operator.mul, pixels, sizes), arguments["width"])
        arguments["into"] = ops.zeros(shape, x.dtype)
    if arguments.pop("search", False):
        arguments |= search.fastest(call.name, arguments)
    found = native.call(call.name, **arguments)
    return operator.attrgetter(*call.results)(found) if isinstance(found, tuple) else found


def run(region: Region, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> dict[Value, Tensor]:
    """Returns the region's outputs, and moments that are not to be differentiated."""
    tensors = dict(zip([*region.inputs, *region.weights], [*inputs, *weights], strict=True))
    batched, terms = batched_inputs_of(region.nodes), broadcast_inputs_of(region.nodes)
    whole_batches = [x for x in batched if x not in terms]
    tensors.update(
        zip(whole_batches, _in_one_batch([tensors[x] for x in whole_batches]), strict=True)
    )
    given = [*batched, *(x for x in tensors if x not in batched)]
    side = [x for x in region.results if x not in region.outputs]

    def forward(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]], Any]:
        values = run_calls(region.forward, dict(zip(given, tensors, strict=True)))
        kept = {x: values[x] for x in region.kept}

        def backward(grads: Sequence[Tensor]) -> list[Tensor]:
            found = run_calls(
                region.backward, kept | dict(zip(region.upstream, grads, strict=True))
            )
            return [
                found[region.gradients[x]] if x in region.gradients else ops.zeros_like(tensor)
                for x, tensor in zip(given, tensors, strict=True)
            ]

        found = {x: values[place] for x, place in region.results.items()}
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
    counts = [node.moments.rows for node in region.nodes if isinstance(node, Norm) and node.moments]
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
