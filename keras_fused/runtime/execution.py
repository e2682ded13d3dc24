"""Runs a plan: each region at its anchor's turn, and every other node as it was written."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_fused import arguments, native
from keras_fused.ir.nodes import Cast, Node, Norm, Value
from keras_fused.ir.plan import Plan, Region
from keras_fused.ir.sizes import NOMINAL_BATCH
from keras_fused.native import Tensor, matrix, settings
from keras_fused.planner import Target
from keras_fused.runtime import autotune, draws, plan_cache, reference, regions
from keras_fused.runtime.computation import Computation, StockCall
from keras_fused.runtime.liveness import last_reads
from keras_fused.runtime.statistics import move_averages


def current_target(
    training: bool, rows: Sequence[Tensor] = (), compiling: bool | None = None, **wishes: Any
) -> Target:
    """Returns the target of a call on these tensors now, or of one that XLA is `compiling`."""
    backend, gpu = native.backend(), bool(native.load().gpus)
    is_unknown = any(len(x.shape) > 1 and x.shape[0] is None for x in rows)
    return Target(
        gpu=gpu,
        generations=matrix.generations(),
        xla=gpu
        and not native.is_eager_backend()
        and bool(backend.compiling() if compiling is None else compiling),
        onednn=not gpu and keras.backend.backend() == "tensorflow",
        torch=keras.backend.backend() == "torch",
        tf32=backend.allows_tf32() and not settings.tf32_is_overridden(),
        training=training,
        lean=not (training or backend.differentiating()),
        batch=(is_unknown and backend.running_batch()) or NOMINAL_BATCH,
        shards=backend.shards(rows, ()) or 1,
        **wishes,
    )


@native.without_autograph
def compute(
    computation: Computation, *outputs: Value, search: bool = False, training: bool = True
) -> list[Tensor]:
    """Plans and runs what one of this package's own layers or ops has built."""
    plan = Plan(computation.graph_of(outputs))
    if native.enabled(*(rows := list(computation.constants.values()))):
        target = current_target(training, rows, insist=True, search=search)
        plan = (autotune.fastest_plan if search else plan_cache.plan)(plan.graph, target)
    return Execution(computation, plan, {}).run()


class Execution:
    """One run of a plan. `uncast` calls a function where Keras does not cast variables."""

    def __init__(
        self,
        computation: Computation,
        plan: Plan,
        inputs: Mapping[Value, Tensor],
        uncast: Callable[[Callable[[], Any]], Any] = lambda function: function(),
    ) -> None:
        self.computation, self.plan, self.uncast = computation, plan, uncast
        self.owners, self.done = dict(plan.owners), set[Node]()
        self.values = reference.Values({**computation.constants, **inputs})
        self._last_reads = last_reads(computation, plan) if native.is_eager_backend() else {}

    def run(self) -> list[Tensor]:
        """Returns the outputs of the graph."""
        self.run_nodes(self.plan.graph.nodes)
        return [self.read(x) for x in self.plan.graph.outputs]

    def run_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            with self.placed(node):
                if node not in self.owners:
                    self._run_alone(node)
                elif node is self.owners[node].anchor:
                    self._run_region(self.owners[node])
            self.release(node)

    def release(self, node: Node) -> None:
        """Lets go of the values that nothing reads after a node's turn."""
        for x in self._last_reads.get(node, ()):
            self.values.pop(x, None)
            self.values.unrounded.pop(x, None)

    def placed(self, node: Node) -> contextlib.AbstractContextManager[Any]:
        """Returns the scope in which a node runs."""
        return contextlib.nullcontext()

    def store(self, tensors: Mapping[Value, Tensor]) -> None:
        """Takes what a node or a region has computed."""
        self.values.update(tensors)

    def read(self, x: Value) -> Tensor:
        """A cast runs when it is first needed, since a stock layer casts its inputs by itself."""
        if x not in self.values:
            self.store({x: ops.cast(self.read(self.computation.casts[x].input), x.dtype)})
        return self.values[x]

    def _run_alone(self, node: Node) -> None:
        if isinstance(node, Cast) or node in self.done:
            return
        call = self.computation.calls.get(node)
        is_whole = call and not any(each in self.owners for each in call.nodes)
        if call and is_whole and (found := self.call_stock(call)) is not None:
            self.store(dict(zip(call.outputs, found, strict=True)))
            self.done.update(call.nodes)
            return
        self.values.update({x: self.read(x) for x in node.inputs} | self.weights(node.weights))
        reference.compute(node, self.values)
        moments = node.moments if isinstance(node, Norm) and node.moments else ()
        self.store({x: self.values[x] for x in (*node.outputs, *moments)})
        self.done.add(node)
        self.move_statistics([node])

    def call_stock(self, call: StockCall) -> Sequence[Tensor] | None:
        """Returns a call's outputs, or `None` if the reference of its nodes is to run."""
        return call.run(self.read)

    def _run_region(self, region: Region) -> None:
        inputs = [self.read(x) for x in region.inputs]
        # Reading a seed advances it, so it must wait until the region is sure to run.
        steady = [x for x in region.weights if not self._is_seed(x)]
        weights = self.weights(steady)
        rows = [self.values[x] for x in region.batched_inputs]
        shards = native.backend().shards(rows, list(weights.values()))
        is_split_as_planned = shards and (shards > 1) == region.split
        if not (is_split_as_planned and all(map(_is_as_planned, inputs, region.inputs))):
            for node in region.nodes:
                del self.owners[node]
            for node in region.nodes:
                self._run_alone(node)
            return
        weights |= self.weights([x for x in region.weights if x not in weights])
        is_read = any(map(self.has_read_moments, region.nodes))
        self.store(regions.run(region, inputs, [weights[x] for x in region.weights], is_read))
        self.move_statistics(region.nodes)

    def has_read_moments(self, node: Node) -> bool:
        """In a stateless call, a gradient passes through new statistics that later code reads."""
        return node in self.computation.deadlines

    def _is_seed(self, weight: Value) -> bool:
        return isinstance(self.computation.sources[weight], keras.random.SeedGenerator)

    def weights(self, weights: Sequence[Value]) -> dict[Value, Tensor]:
        """Reads some weights, and advances any generator among them."""

        def read(weight: Value) -> Tensor:
            source = self.computation.sources[weight]
            if isinstance(source, float):
                return ops.full(weight.shape, source, weight.dtype)
            if self._is_seed(weight):
                return draws.next_seed(source, weight.dtype)
            tensor = arguments.cast(source, weight.dtype)
            return view(tensor) if (view := self.computation.views.get(weight)) else tensor

        return self.uncast(lambda: {weight: read(weight) for weight in weights}) if weights else {}

    def move_statistics(self, nodes: Sequence[Node]) -> None:
        layers = self.computation.moving
        norms = (node for node in nodes if isinstance(node, Norm) and node in layers)
        if found := [(layers[x], [self.values[y] for y in x.moments or ()]) for x in norms]:
            move_averages(found)


def _is_as_planned(tensor: Tensor, x: Value) -> bool:
    """A shape or a dtype that Keras inferred for some layer need not be the one that it gives."""
    if not ops.is_tensor(tensor) or arguments.dtype_of(tensor) != x.dtype:
        return False
    shape = tuple(tensor.shape)
    sizes = zip(shape, x.shape if shape[:1] != (None,) else (None, *x.shape[1:]), strict=False)
    return len(shape) == len(x.shape) and all(planned in (None, size) for size, planned in sizes)
