"""Finds the backend's ops that nodes can stand for, whether `keras.ops` made them or the user."""

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_fused.frontend import stock
from keras_fused.frontend.converters import CONVERTERS, Use, examples, formulas, refuse, rotary
from keras_fused.ir.nodes import FLOATS, Value
from keras_fused.ir.settings import Function
from keras_fused.native.recording import Step, Var, is_open, made_by
from keras_fused.runtime import Computation

Convert = Callable[[Computation, list[Value]], Any]
Readers = Mapping[Var, Sequence[Step | None]]  # in which `None` is Python


class Match(NamedTuple):
    """Some ops, of which the first gives the result, and what adds their nodes given `inputs`."""

    steps: list[Step]
    inputs: list[Var]
    convert: Convert
    name: str = ""  # for the report, in place of the last op's kind


def find(steps: Sequence[Step], readers: Readers, earlier: Sequence[Match]) -> list[Match]:
    """Adds the matches that overlap no other, and whose inner tensors nothing else reads."""
    found, taken = list(earlier), {step for match in earlier for step in match.steps}
    for last in reversed(steps):
        if last in taken or not (last.is_replaceable and is_open(last)):
            continue
        for match in _candidates(last):
            inner = {x for step in match.steps[1:] for x in step.outputs}
            is_alone = all(each in match.steps for x in inner for each in readers.get(x, ()))
            is_whole = all(is_open(step) and step.place == last.place for step in match.steps)
            is_float = all(x.dtype in FLOATS and x.is_plain for x in match.inputs + last.outputs)
            if is_alone and is_whole and is_float and taken.isdisjoint(match.steps):
                found.append(match)
                taken.update(match.steps)
                break
    return found


def scaling(step: Step) -> tuple[Var, float] | None:
    """Returns what a step multiplies by a number, and that number."""
    for x, other in _orders(step) if step.kind in ("mul", "div") and is_open(step) else ():
        if other.number and math.isfinite(other.number) and x.shape == step.outputs[0].shape:
            return x, other.number if step.kind == "mul" else 1 / other.number
    return None


def _candidates(last: Step) -> Iterator[Match]:
    """Yields the longest first."""
    if last.kind == "cast" and (inner := last.operands[0].producer) and is_open(inner):
        # Reductions widen their input and narrow their result, as the kernels do.
        for match in _reductions(inner):
            first = made_by(x := match.inputs[0], "cast")
            dtypes = {first.operands[0].dtype, last.outputs[0].dtype} if first else set()
            if first and x.dtype == "float32" and dtypes in ({"float16"}, {"bfloat16"}):
                yield Match([last, *match.steps, first], [first.operands[0]], *match[2:])
    yield from _reductions(last)
    for steps, x, function in itertools.chain(examples.activations(last), formulas.gelus(last)):
        name = "relu" if function.is_rectifier else function.kind
        yield Match(steps, [x], functools.partial(_activate, function), name)
    for steps, inputs in rotary.rotaries(last):
        yield Match(steps, inputs, rotary.convert, "rotary")
    yield from _single(last)


def _activate(function: Function, c: Computation, inputs: list[Value]) -> Value:
    return stock.activate(c, function, inputs[0])


def _as(name: str, constants: Any = (), shape: Any = (), **settings: Any) -> Convert:
    """Returns what converts a call of one of `keras.ops`."""

    def convert(c: Computation, inputs: list[Value]) -> Any:
        given = constants() if callable(constants) else constants
        op = types.SimpleNamespace(**settings)
        return CONVERTERS[name][0](c, Use(name, op, inputs, False, lambda: shape, given))

    return convert


def _single(step: Step) -> Iterator[Match]:
    tracked, y = [x for x in step.operands if x.is_tracked], step.outputs[0]
    fixed = [x.tensor if x.number is None else x.number for x in step.operands if x not in tracked]
    if not tracked or any(x.dtype != y.dtype for x in step.operands if step.kind != "cast"):
        return
    match step.kind:
        case "add" if len(step.operands) == 2 or not fixed:
            yield Match([step], tracked, _as("ops.Add", fixed))
        case "mul":
            yield Match([step], tracked, _as("ops.Multiply", fixed))
        case "div" if tracked == step.operands[:1]:
            yield Match([step], tracked, _as("ops.Divide", fixed))
        case "cast":
            yield Match([step], tracked, _as("ops.Cast", dtype=y.dtype))
        case "reshape":
            yield Match([step], tracked, _as("ops.Reshape", shape=y.shape))
        case "transpose":
            yield Match([step], tracked, _as("ops.Transpose", axes=step.settings["order"]))
        case "concat" if not fixed:
            yield Match([step], tracked, _as("ops.Concatenate", **step.settings))
        case "split":
            count = len(step.outputs)
            yield Match(
                [step], tracked, _as("ops.Split", indices_or_sections=count, **step.settings)
            )


def _reductions(last: Step) -> Iterator[Match]:
    yield from _rms_norms(last)
    if last.kind in ("layer_norm", "rms_norm"):
        (x,), weights = last.operands, last.settings["weights"][: 1 + (last.kind == "layer_norm")]
        name = "ops.LayerNorm" if last.kind == "layer_norm" else "ops.RMSNorm"
        if x.is_tracked and not any(each and each.is_tracked for each in weights):
            yield Match([last], [x], _norm(name, x, last.settings["epsilon"], weights))
    for steps, x, epsilon, weights in examples.layer_norms(last):
        yield Match(steps, [x], _norm("ops.LayerNorm", x, epsilon, weights), "layer_norm")
    if found := _mean(last.outputs[0]):
        steps, x, axes = found
        keeps = len(x.shape) == len(last.outputs[0].shape)
        yield Match(steps, [x], _as("ops.Mean", axis=axes, keepdims=keeps), "mean")


def _norm(name: str, x: Var, epsilon: float, weights: Sequence[Var | None]) -> Convert:
    def row(weight: Var) -> Any:
        return weight.tensor if _is_row(weight, x) else refuse()

    return _as(name, lambda: [w and row(w) for w in weights], axis=-1, epsilon=epsilon)


def _mean(y: Var) -> tuple[list[Step], Var, tuple[int, ...]] | None:
    """JAX has it as a sum that is divided."""
    if mean := made_by(y, "mean"):
        return ([mean], mean.operands[0], mean.settings["axes"]) if mean.settings["axes"] else None
    if not (quotient := made_by(y, "div")):
        return None
    total, count = quotient.operands
    reshape = made_by(total, "reshape")
    if not (step := made_by(reshape.operands[0] if reshape else total, "sum")):
        return None
    x, axes = step.operands[0], step.settings["axes"]
    kept = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    fits = y.shape == total.shape == (kept if reshape else step.outputs[0].shape)
    is_mean = fits and axes and count.number == math.prod(x.shape[i] or 0 for i in axes)
    return ([quotient, *filter(None, [reshape]), step], x, axes) if is_mean else None


def _orders(step: Step | None) -> list[Sequence[Var]]:
    """Returns the two operands in each order that gives the same result."""
    return step.orders if step and len(step.operands) == 2 else []


def _is_row(weight: Var, x: Var) -> bool:
    return weight.shape[-1:] == x.shape[-1:] and set(weight.shape[:-1]) <= {1}


def _rms_norms(last: Step) -> Iterator[Match]:
    """Finds `x * rsqrt(mean(x ** 2) + epsilon)` over the last axis, and any scale after it."""
    ends: list[tuple[list[Step], Var | None]] = [([last], None)]
    for y, gamma in _orders(last) if last.kind == "mul" else ():
        is_scale = _is_row(gamma, y) and not gamma.is_tracked
        if y.producer and is_scale and y.shape == last.outputs[0].shape:
            ends.append(([last, y.producer], gamma))
    for steps, scale in ends:
        for x, factor in _orders(steps[-1]):
            root = _root(steps[-1].kind, factor)
            shift = made_by(root[-1].operands[0], "add") if root else None
            for moment, epsilon in _orders(shift):
                mean = _mean(moment) if factor.shape == (*x.shape[:-1], 1) else None
                square = _square(mean[1], x) if mean and mean[2] == (len(x.shape) - 1,) else None
                if shift and mean and square and epsilon.number is not None:
                    convert = _norm("ops.RMSNorm", x, epsilon.number, [scale])
                    yield Match([*steps, *root, shift, *mean[0], square], [x], convert, "rms_norm")


def _root(kind: str, factor: Var) -> list[Step]:
    """Returns the ops by which a product or a quotient divides by a square root."""
    if kind == "mul" and (step := made_by(factor, "rsqrt")):
        return [step]
    inverse = made_by(factor, "reciprocal") or made_by(factor, "div")
    if kind == "mul" and inverse and all(x.number == 1 for x in inverse.operands[:-1]):
        return [inverse, *root] if (root := _root("div", inverse.operands[-1])) else []
    return [step] if kind == "div" and (step := made_by(factor, "sqrt")) else []


def _square(y: Var, x: Var) -> Step | None:
    step = made_by(y, "square") or made_by(y, "mul") or made_by(y, "pow")
    if not step or step.operands[0] is not x or y.shape != x.shape:
        return None
    other = step.operands[-1]
    return step if (other.number == 2 if step.kind == "pow" else other is x) else None
