"""Each kernel of a model's step, timed alone on a GPU and set against its limit."""

import argparse
import collections
import json
import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fused import native
from keras_fused.bench import kits, networks
from keras_fused.bench.convolutions import Convolution, multiply_adds_per_ms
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


class _Timing(NamedTuple):
    """One call's figures. Without a convolution, the last two are zero."""

    ms: float
    searched_ms: float
    moved: int
    arithmetic_ms: float = 0
    backend_ms: float = 0


def _measure(kernel: str, operands: search.Operands, attributes: dict[str, int]) -> _Timing:
    convolution = Convolution.of(kernel, operands, attributes)
    tilings = search.candidates_for(attributes) if convolution or kernel == "FoldStatistics" else []
    times = search.time_candidates(kernel, operands, attributes, [{}, *tilings])
    inputs = {name: native.backend().scratch(*operand) for name, operand in operands.items()}
    moved = operands | native.load().module.Call(kernel, inputs, attributes).outputs()
    # Workspace is the kernel's own overhead, and two kernels take only the shape of x.
    unmoved = ("workspace", "x") if kernel in ("FoldGrad", "ConvDgrad") else ("workspace",)
    sizes = (math.prod(s) * tf.as_dtype(d).size for n, (s, d) in moved.items() if n not in unmoved)
    timing = _Timing(times[0], min(times), sum(sizes))
    if not convolution:
        return timing
    arithmetic_ms = convolution.multiply_adds / multiply_adds_per_ms(convolution.dtype)
    return timing._replace(arithmetic_ms=arithmetic_ms, backend_ms=convolution.backend_ms())


def table(name: str, arguments: argparse.Namespace) -> list[str]:
    """Returns the lines of a table with a row for each kind of kernel and each limit.

    A call's limit is the longer of two times: that of copying its bytes, and that of its
    multiply-adds at the rate of a large GEMM.
    """
    copy = _measure("Clip", {"x": ([1 << 26], "float32")}, {"gradient_at_bounds": 0})
    rows: dict[tuple[str, str], list[tuple[float, ...]]] = collections.defaultdict(list)
    for call, count in _calls(name, arguments).items():
        kernel, operands, attributes = json.loads(call)
        multiplies = "weight" in operands and kernel in (
            "Statistics",
            "NormalizeSums",
            "RectifierGrad",
        )
        t = _measure(kernel, operands, attributes)
        least, limit = max(
            (t.moved / copy.moved * copy.ms, "bytes"), (t.arithmetic_ms, "arithmetic")
        )
        label = kernel + " in a GEMM" * multiplies
        rows[label, limit] += [(t.ms, least, t.searched_ms, t.backend_ms)] * count
    lines = [f"{name:28}calls      ms       limit  share  searched ms  backend's ms"]
    for (label, limit), calls in sorted(rows.items(), key=lambda row: -sum(c[0] for c in row[1])):
        ms, least, searched, backend = map(sum, zip(*calls, strict=True))
        line = f"{label:28}{len(calls):5}{ms:8.2f}{limit:>12}{least / ms:7.0%}{searched:13.2f}"
        lines.append(line + (f"{backend:14.2f}" if backend else ""))
    return lines
