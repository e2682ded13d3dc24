"""Tells whether the settings of some layers or ops have changed, cheaply enough for each step."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any


def _attributes(ops: Sequence[Any]) -> list[Any]:
    return [*map(type, ops), *itertools.chain.from_iterable(vars(op).values() for op in ops)]


def identity(op: Any) -> tuple[int, ...]:
    """Is the same for two ops with the very same attributes, while a snapshot holds those."""
    return tuple(map(id, _attributes([op])))


class Snapshot:
    """Holds the attributes of some ops, and a copy of each public list among them."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._attributes = _attributes(ops)
        public = (x for op in ops for name, x in vars(op).items() if name[0] != "_")
        self._lists = [(x, list(x)) for x in public if isinstance(x, list)]

    def describes(self, ops: Sequence[Any]) -> bool:
        pairs = [(_attributes(ops), self._attributes), *self._lists]
        return all(len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in pairs)
