"""The table of converters, and what each one is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.runtime import Computation

UNSEEDED = "it draws from PyTorch's global generator. Give it a `seed`"


class NotUnderstood(Exception):
    """The message says why a call must run as it was written."""


class Use(NamedTuple):
    """One call. `op` has its settings, `inputs` are cast, and `shape()` is that of its output.

    `constants` are the further operands of some arithmetic or of a norm, which stem from no input.
    """

    name: str
    op: Any
    inputs: list[Value]
    training: bool
    shape: Callable[[], tuple[int | None, ...]]
    constants: Sequence[Any] = ()

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def axis(self) -> int:
        """That of the channels."""
        is_first = getattr(self.op, "data_format", None) == "channels_first"
        return 1 if is_first else len(self.x.shape) - 1


Converter = Callable[[Computation, Use], Any]
# By the name of a class: its converter, its settings, and its operands, or 0 for any list of them.
CONVERTERS: dict[str, tuple[Converter, frozenset[str], int]] = {}


def converter(
    names: str, settings: str = "", operands: int = 1
) -> Callable[[Converter], Converter]:
    """Registers classes by name, since those behind `keras.ops` are public by that alone."""

    def register(function: Converter) -> Converter:
        entry = function, frozenset(settings.split()), operands
        CONVERTERS.update(dict.fromkeys(names.split(), entry))
        return function

    return register


def refuse(reason: str = nodes.Opaque.reason) -> NoReturn:
    raise NotUnderstood(reason)


def rounded(number: float, x: Value) -> float:
    """Returns a number as the dtype of `x` holds it."""
    with np.errstate(over="ignore"):
        return float(np.array(number, x.wide).astype(x.dtype))


def is_plain_tensor(constant: Any) -> bool:
    """A variable is not, since each op has its own way to promote one."""
    return bool(keras.ops.is_tensor(constant)) and not isinstance(constant, keras.Variable)
