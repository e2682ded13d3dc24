"""Ops in an order that stays valid while a pass replaces some of them."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op


class Schedule:
    """`wanted` are the values that something else reads."""

    def __init__(self, ops: Sequence[Op], wanted: Iterable[Value]) -> None:
        self.wanted = set(wanted)
        self.producers: dict[Value, Op] = {}
        self._readers: dict[Value, dict[Op, None]] = collections.defaultdict(dict)
        self._positions: dict[Op, tuple[int, ...]] = {}
        self._successors: dict[Op, Op] = {}
        self._moves = itertools.count(1)
        for position, op in enumerate(ops):
            self._add(op, (position,))

    def ops(self) -> list[Op]:
        return sorted(self._positions, key=self._positions.__getitem__)

    def readers(self, x: Value) -> list[Op]:
        return list(self._readers[x])

    def needed(self, *ops: Op) -> set[Value]:
        """Returns the results of some ops that anything else reads."""
        results = (x for op in ops for each in op.parts for x in each.results.values())
        return {
            x for x in results if x in self.wanted or any(r not in ops for r in self._readers[x])
        }

    def latest(self, op: Op) -> Op | None:
        """Returns what has taken an op's place, unless that is gone."""
        while op in self._successors:
            op = self._successors[op]
        return op if op in self._positions else None

    def replace(self, old: Op, new: Op) -> None:
        position = self._positions[old]
        self.remove(old)
        self._add(new, position)
        self._successors[old] = new

    def remove(self, op: Op) -> None:
        del self._positions[op]
        for x in op.operands.values():
            self._readers[x].pop(op, None)

    def dependents(self, first: Op, last: Op) -> list[Op]:
        """Returns the ops before `last` that depend on `first`."""
        found = [first]
        for op in found:
            readers = (each for x in op.results.values() for each in self._readers[x])
            before = (each for each in readers if self._positions[each] < self._positions[last])
            found += [each for each in dict.fromkeys(before) if each not in found]
        return found[1:]

    def can_follow(self, ops: Sequence[Op], last: Op) -> bool:
        return not any(last in self._readers[x] for op in ops for x in op.results.values())

    def move_after(self, ops: Sequence[Op], last: Op) -> None:
        """Puts some earlier ops right after one that they `can_follow`."""
        move = -next(self._moves)
        for rank, op in enumerate(sorted(ops, key=self._positions.__getitem__)):
            self._positions[op] = (*self._positions[last], move, rank)

    def precedes(self, first: Op, second: Op) -> bool:
        return self._positions[first] < self._positions[second]

    def _add(self, op: Op, position: tuple[int, ...]) -> None:
        self._positions[op] = position
        self.producers.update(dict.fromkeys(op.results.values(), op))
        for x in op.operands.values():
            self._readers[x][op] = None
