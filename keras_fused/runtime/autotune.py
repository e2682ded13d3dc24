"""For `exhaustive_search`: times a graph with our convolutions and with the backend's."""

import concurrent.futures
import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any

import keras

from keras_fused import native, planner
from keras_fused.ir.graph import Graph
from keras_fused.ir.plan import Plan, Region
from keras_fused.ir.sizes import nominal_shape
from keras_fused.native import Tensor, search
from keras_fused.runtime import plan_cache
from keras_fused.runtime.calls import Schedule

_REPEATS = 10


def fastest_plan(graph: Graph, target: planner.Target) -> Plan:
    """Returns the planner's own choice where timing is impossible or would mislead."""
    plans: dict[str, Plan] = {}
    for choice in ("if faster", "always", "never"):
        plan = plan_cache.plan(graph, dataclasses.replace(target, implicit_gemm=choice))
        plans.setdefault(_problem(plan), plan)
    candidates = list(plans.values())
    sizes = [size for node in graph.nodes for size in node.input.shape[1:]]
    is_alone = target.shards == 1 and native.replica() is None
    if len(plans) == 1 or not (is_alone and all(sizes) and search.is_possible()):
        return candidates[0]

    def timings() -> list[float]:
        # Another thread is outside whatever this one is tracing.
        with concurrent.futures.ThreadPoolExecutor(1) as outside:
            return list(outside.map(lambda plan: seconds(plan.regions, target.lean), candidates))

    winner = search.remembered(json.dumps(list(plans)), list(range(len(plans))), timings)
    return candidates[winner or 0]


def _problem(plan: Plan) -> str:
    """Describes a plan's calls without the names of its layers."""
    calls = [call for r in plan.regions for call in (*r.calls.forward, *r.calls.backward)]
    operands = [[(nominal_shape(x), x.dtype) for x in c.operands.values()] for c in calls]
    return str([[(call.name, call.settings) for call in calls], operands])


def seconds(regions: Sequence[Region], lean: bool) -> float:
    """Times the regions compiled together, on random operands."""
    given = [x for region in regions for x in (*region.inputs, *region.weights)]
    given += [x for region in regions for x in region.calls.cotangents]

    def step(*tensors: Tensor) -> list[Tensor]:
        values, results = dict(zip(given, tensors, strict=True)), list[Tensor]()
        for region in regions:
            graph = region.calls
            wanted = [graph.results[region.output], *([] if lean else graph.gradients.values())]
            calls = [*graph.forward, *([] if lean else graph.backward)]
            results += map(Schedule(calls, wanted).run(dict(values)).get, wanted)
        return results

    compiled: Any = native.backend().compiled(step)
    tensors = [keras.random.uniform(nominal_shape(x), dtype=x.dtype, seed=1) for x in given]

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            results = compiled(*tensors)
        float(keras.ops.sum(results[-1]))
        return time.perf_counter() - start

    run(1)
    return min(run(_REPEATS) for _ in range(2))
