"""The terms in which a kernel is declared."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from keras_fused.ir.ops import Op

Arguments = dict[str, Any]


class Stage(NamedTuple):
    """An op that a kernel can compute on the value that is passing through.

    Attributes:
        takes: The kernel's name for each further argument that the op may have. That of an argument
            which the kernel does without is empty.
        gives: The same for its further results. All of a reduction's count as such.
        sets: Arguments that tell the kernel of this stage.
    """

    op: str
    takes: Mapping[str, str] = {}
    when: Callable[[Op], bool] = lambda _: True
    gives: Mapping[str, str] = {}
    sets: Mapping[str, Any] = {}


class Store(NamedTuple):
    """A place where a kernel writes the value. Unless that `is_optional`, it always does."""

    result: str
    is_optional: bool = False


class Kernel(NamedTuple):
    """`input` is the operand that the value comes from.

    Attributes:
        prologues: The stages that any other operand can go through as it is loaded.
        accepts: Whether it takes some arguments and results together, as its `infer` says.
    """

    name: str
    input: str
    stages: Sequence[Stage | Store]
    requires: Sequence[str] = ()
    prologues: Mapping[str, Sequence[Stage]] = {}
    accepts: Callable[[Arguments, Container[str]], bool] = lambda *_: True


def named(names: str, prefix: str = "") -> dict[str, str]:
    """Returns some arguments that a kernel calls as the op does, but for a prefix."""
    return {name: prefix + name for name in names.split()}


def is_basic(op: Op) -> bool:
    return bool(op.settings["function"].is_basic)


def sliced(operand: str) -> Stage:
    return Stage("slice", {"channels": f"{operand}_channels"})
