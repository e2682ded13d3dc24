"""Runs the backward pass of a region by itself, for a caller who has run the forward pass."""

from collections.abc import Mapping, Sequence

from keras_fused import native, planner
from keras_fused.ir.nodes import Value
from keras_fused.native import Tensor
from keras_fused.runtime import reference
from keras_fused.runtime.calls import Schedule
from keras_fused.runtime.computation import Computation
from keras_fused.runtime.execution import current_target


@native.without_autograph
def compute_gradients(
    computation: Computation,
    upstream: Mapping[Value, Tensor],
    known: Mapping[Value, Tensor],
    wanted: Sequence[Value],
    search: bool,
) -> list[Tensor]:
    """Returns the gradients of some inputs and weights, given the `upstream` ones of the outputs.

    What is `known` from the forward pass is not computed again.
    """
    graph, grads = computation.graph_of(list(upstream)), {x: x.like() for x in upstream}
    tensors = {**computation.constants, **computation.sources, **known}
    tensors |= {grads[x]: grad for x, grad in upstream.items()}

    def by_reference(*flat: Tensor) -> list[Tensor]:
        given = dict(zip(tensors, flat, strict=True))

        def forward(*varied: Tensor) -> list[Tensor]:
            values = reference.Values(given | dict(zip(wanted, varied, strict=True)))
            for node in graph.nodes:
                reference.compute(node, values)
            return [values[x] for x in upstream]

        primals = [given[x] for x in wanted]
        return list(native.backend().vjp(forward, primals, [given[x] for x in grads.values()]))

    def by_kernels(*flat: Tensor) -> list[Tensor]:
        target = current_target(True, search=search)
        joint = planner.plan_gradients(graph, target, list(upstream), known)
        places = {**joint.results, **dict(zip(grads.values(), joint.cotangents, strict=True))}
        given = {places.get(x, x): tensor for x, tensor in zip(tensors, flat, strict=True)}
        gradients = [joint.gradients[x] for x in wanted]
        return list(map(Schedule(joint.backward, gradients).run(given).get, gradients))

    # The batch norm's sums are not exchanged between shards here.
    if not native.enabled(*upstream.values(), mixes_rows=True):
        return by_reference(*tensors.values())
    return native.backend().with_gradient_of(by_reference, list(tensors.values()), by_kernels)
