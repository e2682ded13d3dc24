"""Recognises GELU where it is written out, in whatever order and grouping.

A formula of one tensor and some numbers is evaluated in NumPy, and compared with the definition.
Both are analytic, so they agree everywhere if they do on a grid.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_fused.frontend.converters import NotUnderstood, refuse
from keras_fused.ir.settings import Function
from keras_fused.native.recording import Step, Var

_erf = np.vectorize(math.erf)
_OPS: dict[str, Callable[..., Any]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_OPS |= {"div": np.divide, "pow": np.power, "square": np.square, "neg": np.negative}
_OPS |= {"tanh": np.tanh, "erf": _erf, "erfc": lambda x: 1 - _erf(x), "integer_pow": np.power}

_GRID = np.concatenate([np.linspace(-6, 6, 50), [-100, -20, 20, 100]])
_BY_TANH = np.tanh(math.sqrt(2 / math.pi) * (_GRID + 0.044715 * _GRID**3))
_GELUS = {
    "gelu": _GRID * (1 + _erf(_GRID / math.sqrt(2))) / 2,
    "tanh_gelu": _GRID * (1 + _BY_TANH) / 2,
}
# A formula's constants are rounded to its dtype, and are often typed with few digits.
_TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-21}
_MOST_STEPS = 14


def gelus(last: Step) -> Iterator[tuple[list[Step], Var, Function]]:
    """Yields the ops, the input and the function of a GELU that ends with an op."""
    y = last.outputs[0]
    if last.kind not in ("mul", "div", "add") or y.dtype not in _TOLERANCES:
        return
    near = _operands_behind(y)
    curves = {x.producer.kind for x in near if x.producer} & {"tanh", "erf", "erfc"}
    for x in near if curves else ():
        steps: dict[Step, None] = {}
        try:
            with np.errstate(all="ignore"):
                values = _evaluate(y, x, steps)
        except NotUnderstood:
            continue
        kind = "tanh_gelu" if any(step.kind == "tanh" for step in steps) else "gelu"
        if np.allclose(values, _GELUS[kind], _TOLERANCES[y.dtype], _TOLERANCES[y.dtype]):
            yield list(steps), x, Function(kind)


def _is_formula(step: Step) -> bool:
    return step.kind in _OPS and step.scope.is_open and 0 < len(step.operands) <= 2


def _operands_behind(y: Var) -> list[Var]:
    found = [y]
    for x in found:
        if x.producer and _is_formula(x.producer) and len(found) < _MOST_STEPS:
            found += [each for each in x.producer.operands if each.is_tracked and each not in found]
    return found[1:]


def _evaluate(y: Var, x: Var, steps: dict[Step, None]) -> Any:
    """Returns `y` where `x` is the grid, and notes the steps between, the last one first."""
    if y is x or not y.is_tracked:
        return _GRID if y is x else refuse() if y.number is None else y.number
    step = y.producer
    if not (step and _is_formula(step)) or (y.shape, y.dtype) != (x.shape, x.dtype):
        refuse()
    steps[step] = None
    if len(steps) > _MOST_STEPS:
        refuse()
    operands = map(functools.partial(_evaluate, x=x, steps=steps), step.operands)
    return _OPS[step.kind](
        *operands, *[step.settings["exponent"]] if step.kind == "integer_pow" else ()
    )
