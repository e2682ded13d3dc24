"""Recognises the activations, the softmax and the layer norm among the backend's ops.

Each is traced once by itself, and whatever ends in the same ops is the same function. So
`tf.nn.gelu`, `keras.ops.gelu` and a lambda that calls either are one case, in any release.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from keras import activations as keras_activations
from keras import ops

from keras_fused import native
from keras_fused.frontend import stock
from keras_fused.ir.nodes import FLOATS, Value
from keras_fused.ir.settings import SILU, Function
from keras_fused.native.recording import Step, Var, is_open

_ANY = 0.3125  # stands for a function's setting, and is exact in every dtype

# Each function, and what the kernels call it, given its setting.
_ACTIVATIONS: list[tuple[Callable[[Any], Any], Callable[[Any], Function | None]]] = [
    *(
        (f, lambda _, f=f: stock.known_activation(f))
        for f in map(keras_activations.get, stock.FUNCTIONS)
    ),
    (lambda x: x * ops.sigmoid(x), lambda _: SILU),
    (lambda x: ops.gelu(x, approximate=True), lambda _: Function("tanh_gelu")),
    (lambda x: ops.elu(x, _ANY), lambda alpha: Function("elu", alpha)),
    (lambda x: ops.leaky_relu(x, _ANY), stock.leaky),
    (lambda x: keras_activations.relu(x, max_value=_ANY), lambda top: stock.rectifier(0, top, 0)),
]

Bindings = dict[Var, Var]  # from an example's vars to a trace's


def activations(last: Step) -> Iterator[tuple[list[Step], Var, Function]]:
    """Yields the ops, the input and the function of each activation that ends with an op."""
    y = last.outputs[0]
    if y.dtype not in FLOATS or last.kind in ("add", "cast", "reshape", "concat", "split"):
        return
    for x, output, known in _traced_activations(y.dtype):
        for bound in _matches(output, y, x):
            is_checked = all(each.number is not None for each in bound if not each.is_tracked)
            if is_checked and (function := known(_setting(bound))):
                yield _steps(bound, x), bound[x], function


@functools.cache
def _traced_activations(dtype: str) -> list[tuple[Var, Var, Any]]:
    """Returns the longest first."""
    found = []
    for function, known in _ACTIVATIONS:
        x, y = native.backend().Recorder.example(function, [Value((2, 3), dtype)])
        found.append((x, y, known))
    return sorted(found, key=lambda each: -_depth(each[1]))


def _depth(x: Var) -> int:
    return 1 + max(map(_depth, x.producer.inputs)) if x.producer else 0


def softmaxes(last: Step) -> Iterator[tuple[list[Step], Var]]:
    """Yields the ops and the input of a softmax over the last axis that ends with an op."""
    if not (is_open(last) and last.kind in ("Softmax", "div", "custom_jvp")):
        return
    # JAX has it written out, or as a function with a derivative of its own.
    is_possible = (
        last.kind == "Softmax" or last.settings.get("axes") or _follows(last.operands[0], "exp", 1)
    )
    if (y := last.outputs[0]).shape and is_possible:
        x, output = _traced_softmax(y.shape, y.dtype)
        yield from (
            (_steps(bound, x), bound[x]) for bound in itertools.islice(_matches(output, y, x), 1)
        )


@functools.lru_cache(64)
def _traced_softmax(shape: Any, dtype: str) -> list[Var]:
    return native.backend().Recorder.example(ops.softmax, [Value(shape, dtype)])


def layer_norms(last: Step) -> Iterator[tuple[list[Step], Var, float, list[Var | None]]]:
    """Yields the ops, input, epsilon, gamma and beta of each layer norm that ends with an op."""
    y = last.outputs[0]
    is_possible = last.kind in ("add", "mul") and y.dtype in ("float32", "float64") and y.shape
    if not (is_possible and y.shape[-1] and _follows(y, "rsqrt", 5)):
        return
    for x, output in _traced_layer_norms(y.shape, y.dtype):
        for bound in _matches(output, y, x):
            steps = _steps(bound, x)
            weights = {b for a, b in bound.items() if not a.is_tracked and a.number is None}
            found = {step.kind: w for step in steps for w in step.operands if w in weights}
            yield steps, bound[x], _setting(bound), [found.get("mul"), found.get("add")]


def _follows(x: Var, kind: str, distance: int) -> bool:
    """Returns whether an op of some kind is near enough before a var."""
    if not (distance and x.producer and x.producer.scope.is_open):
        return False
    operands = x.producer.operands[:2]
    return x.producer.kind == kind or any(_follows(y, kind, distance - 1) for y in operands)


@functools.lru_cache(64)
def _traced_layer_norms(shape: Any, dtype: str) -> list[tuple[Var, Var]]:
    def normalize(x: Any, weight: Any, scales: bool, shifts: bool) -> Any:
        weights = (weight if wanted else None for wanted in (scales, shifts))
        return ops.layer_normalization(x, *weights, epsilon=_ANY)

    found = []
    for scales, shifts in itertools.product((True, False), repeat=2):
        function = functools.partial(normalize, scales=scales, shifts=shifts)
        inputs = [Value(shape, dtype), Value(shape[-1:], dtype)]
        x, _, y = native.backend().Recorder.example(function, inputs)
        found.append((x, y))
    return found


def _matches(output: Var, y: Var, x: Var) -> Iterator[Bindings]:
    """Yields each way in which `y` is computed as an example's output is from its input `x`."""

    def unify(pairs: list[tuple[Var, Var]], bound: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield bound
            return
        (ours, theirs), *rest = pairs
        if not ours.is_tracked:
            if _is_same_constant(ours, theirs):
                # One weight of the example may stand for two.
                key = ours if ours not in bound else _copy(ours)
                yield from unify(rest, bound | {key: theirs})
        elif ours in bound:
            yield from unify(rest, bound) if bound[ours] is theirs else ()
        elif theirs.is_tracked and ours.dtype == theirs.dtype:
            if theirs.shape != (y.shape if ours.shape == x.shape else ours.shape):
                return
            a, b = ours.producer, theirs.producer
            if not a:
                yield from unify(rest, bound | {ours: theirs})
            elif b and (a.kind, a.settings) == (b.kind, b.settings):
                for order in b.orders if len(a.operands) == len(b.operands) else ():
                    operands = zip(a.operands, order, strict=True)
                    yield from unify([*operands, *rest], bound | {ours: theirs})

    for bound in unify([(output, y)], {}):
        if len({b.number for a, b in bound.items() if a.number == _ANY}) <= 1:
            yield bound


def _copy(constant: Var) -> Var:
    other = Var()
    other.number = constant.number
    return other


def _is_same_constant(ours: Var, theirs: Var) -> bool:
    """A constant of the example that is no number is a weight, and matches any other."""
    if theirs.is_tracked or ours.number is None:
        return not theirs.is_tracked
    if theirs.number is None or math.isnan(theirs.number):
        return theirs.number is not None and math.isnan(ours.number)
    return ours.number in (_ANY, theirs.number)


def _setting(bound: Bindings) -> Any:
    return next((b.number for a, b in bound.items() if a.number == _ANY), None)


def _steps(bound: Bindings, x: Var) -> list[Step]:
    """Returns the ops that were matched, the last one first."""
    made = (b.producer for a, b in bound.items() if a.is_tracked and a is not x)
    return list(dict.fromkeys(filter(None, made)))
