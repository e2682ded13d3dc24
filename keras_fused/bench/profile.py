"""Each kernel of a model's step, timed alone on a GPU and set against the memory limit."""

import argparse
import collections
import json
import math
from typing import Any

import keras
import tensorflow as tf

from keras_fused import native
from keras_fused.bench import kits, networks
from keras_fused.native import search
from keras_fused.native.tensorflow import arguments_of


def _calls(name: str, arguments: argparse.Namespace) -> collections.Counter[str]:
    """Traces a step, and counts each distinct kernel call in it."""
    keras.config.set_dtype_policy(arguments.policy)
    shape = networks.input_shape(name, arguments.size)
    model = kits.twins(networks.NETWORKS[name], shape)["fused"]

    def step(x: Any) -> Any:
        with tf.GradientTape() as tape:
            out = model(x, training=not arguments.predict)
        return out if arguments.predict else tape.gradient(out, model.trainable_weights)

    spec = tf.TensorSpec((arguments.batch, *shape), model.compute_dtype)
    kernels, calls = native.load().module.kernels(), collections.Counter[str]()
    for op in tf.function(step).get_concrete_function(spec).graph.get_operations():
        if (kernel := op.type.removeprefix("KerasFused>")) in kernels:
            given = vars(arguments_of(kernel, op))
            calls[json.dumps([kernel, *search.problem_of(kernel, given)])] += 1
    return calls


def _measure(kernel: str, operands: search.Operands, attributes: dict[str, int]) -> list[float]:
    """Returns a call's bytes, its milliseconds, and those of its best tiling."""
    multiplies = ("weight" in operands and "tile" in attributes) or kernel == "WeightGrad"
    tilings = search.candidates_for(attributes) if multiplies else []
    times = search.time_candidates(kernel, operands, attributes, [{}, *tilings])
    inputs = {name: native.backend().scratch(*operand) for name, operand in operands.items()}
    moved = operands | native.load().module.Call(kernel, inputs, attributes).outputs()
    # Workspace is the kernel's own overhead, and FoldGrad takes only the shape of x.
    unmoved = ("workspace", "x") if kernel == "FoldGrad" else ("workspace",)
    sizes = (math.prod(s) * tf.as_dtype(d).size for n, (s, d) in moved.items() if n not in unmoved)
    return [sum(sizes), times[0], min(times)]


def table(name: str, arguments: argparse.Namespace) -> list[str]:
    """Returns the lines of a table with a row for each kind of kernel."""
    copy = _measure("Clip", {"x": ([1 << 26], "float32")}, {"gradient_at_bounds": 0})
    rows: dict[str, list[list[float]]] = collections.defaultdict(list)
    for call, count in _calls(name, arguments).items():
        kernel, operands, attributes = json.loads(call)
        multiplies = "weight" in operands and kernel in ("Statistics", "NormalizeSums", "Gate")
        label = kernel + " in a product" * multiplies
        rows[label] += [_measure(kernel, operands, attributes)] * count
    lines = [f"{name:28}calls      ms  of a copy's speed  searched ms  worst call"]
    for label, calls in sorted(rows.items(), key=lambda row: -sum(call[1] for call in row[1])):
        moved, ms, best = map(sum, zip(*calls, strict=True))
        share, worst = moved / ms / (copy[0] / copy[1]), max(c[1] / c[2] for c in calls)
        lines += [f"{label:28}{len(calls):5}{ms:8.2f}{share:19.0%}{best:13.2f}{worst - 1:+12.0%}"]
    return lines
