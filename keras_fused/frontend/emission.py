"""Runs a plan into a trace: its regions as kernels, and all else as the recorded steps."""

import collections
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from keras_fused import arguments, native, runtime
from keras_fused.frontend.layer_call import DeferredCall
from keras_fused.ir.nodes import Node, Norm, Value
from keras_fused.ir.plan import Plan
from keras_fused.native import Tensor
from keras_fused.native.recording import Recorder, Step, Var
from keras_fused.runtime.computation import StockCall


class Tie(NamedTuple):
    """Nodes that run as some steps, unless a region takes any."""

    nodes: Sequence[Node]
    steps: Sequence[Step]
    outputs: Sequence[Var]


class Traced(runtime.Computation):
    """A computation whose values and nodes stand for the vars and the steps of a trace.

    Attributes:
        places: Where each node runs.
    """

    def __init__(self, recorder: Recorder, deferred: Mapping[Step, DeferredCall]) -> None:
        super().__init__()
        self.recorder, self.deferred = recorder, deferred
        self.values: dict[Var, Value] = {}
        self.vars: dict[Value, list[Var]] = collections.defaultdict(list)
        self.ties: list[Tie] = []
        self.places: dict[Node, Any] = {}

    def bind(self, x: Var, value: Value) -> None:
        self.values[x] = value
        self.vars[value].append(x)

    def tie(self, tie: Tie) -> None:
        # The functions must not hold `self`, since that cycle would keep tensors past their step.
        (nodes, steps, outputs), values = tie, self.values
        deferred, define = self.deferred, self.recorder.define

        def run(read: Any) -> list[Tensor]:
            made: dict[Var, Tensor] = {}

            def tensor(x: Var) -> Tensor:
                if x in made or not x.is_tracked:
                    return made.get(x, x.tensor)
                return read(values[x])

            for step in steps:
                made.update(zip(step.outputs, step.run([*map(tensor, step.inputs)]), strict=True))
                if step in deferred and step is not steps[-1]:  # whose readers wait for it
                    made.update({x: define(x, made[x]) for x in step.outputs})
            return [made[x] for x in outputs]

        def repeat(read: Any, swap: Any) -> list[Tensor]:
            made = {x: read(values[x]) if x.is_tracked else swap(x.tensor) for x in outer}
            for step in steps:
                assert step.repeat
                found = step.repeat([*map(made.get, step.inputs), *map(swap, step.weights)])
                made.update(zip(step.outputs, found, strict=False))
            return [made[x] for x in outputs]

        own = set(steps)
        outer = [x for step in steps for x in step.inputs if x.producer not in own]
        captures = [x.tensor for x in outer if not x.is_tracked]
        call = StockCall(
            nodes,
            [values[x] for x in outputs],
            run,
            repeat=repeat if all(step.repeat for step in steps) else None,
            inputs=[values[x] for x in outer if x.is_tracked and x in values],
            captures=[*captures, *(weight for step in steps for weight in step.weights)],
        )
        self.calls.update(dict.fromkeys(nodes, call))
        self.ties.append(tie)


class Emission(runtime.SegmentedExecution):
    """Defines each var of the trace as its value is computed."""

    def __init__(self, traced: Traced, plan: Plan) -> None:
        super().__init__(traced, plan, {})
        self.traced, self.recorder, self._undefined = traced, traced.recorder, dict(traced.vars)
        norms = (node for node in plan.graph.nodes if isinstance(node, Norm))
        counts = (node.moments.rows for node in norms if node.moments)
        self._counts = {
            x for x in counts if x in plan.graph.readers or not native.is_eager_backend()
        }
        self.store(dict(self.values))

    def placed(self, node: Node) -> AbstractContextManager[Any]:
        place = self.traced.places.get(node)
        return self.recorder.placed(place) if place else super().placed(node)

    def store(self, tensors: Mapping[Value, Tensor]) -> None:
        for value, tensor in tensors.items():
            if value in self._counts:  # which a region gives as an integer
                tensor = arguments.cast(tensor, value.dtype)
            for x in self._undefined.pop(value, ()):
                tensor = self.recorder.define(x, tensor)
            self.values[value] = tensor
