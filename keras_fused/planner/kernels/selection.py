"""Finds the kernel that computes some ops in one call."""

import functools
import itertools
from collections.abc import Container, Sequence
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.planner.kernels import KERNELS, REDUCTIONS, SUMS
from keras_fused.planner.kernels.backward import TERMS, unused
from keras_fused.planner.kernels.declaration import Kernel, Stage, Store


def _ops_of(kernel: Kernel) -> frozenset[str]:
    stages = itertools.chain(kernel.stages, *kernel.prologues.values())
    return frozenset(stage.op for stage in stages if isinstance(stage, Stage))


FUSIBLE = frozenset().union(*map(_ops_of, KERNELS))


@functools.cache
def _candidates(names: frozenset[str]) -> list[Kernel]:
    return [k for k in KERNELS if names.issuperset(k.requires) and names <= _ops_of(k)]


def end_of(ops: Sequence[Op]) -> Value:
    """Returns the value that has been through all of some fused ops."""
    return ops[-1].input if ops[-1].name in REDUCTIONS else ops[-1].output


def select(ops: Sequence[Op], needed: Container[Value]) -> Op | None:
    """Returns the call that computes the ops, and writes those of their results that are needed."""
    sums = [op for op in ops if op.name in SUMS]
    for kernel in _candidates(frozenset(op.name for op in ops)):
        for count in range(len(sums) + 1):
            for swapped in itertools.combinations(sums, count):
                if call := _Binding(kernel, ops, swapped).call(needed):
                    return call
    return None


class _Binding:
    """Gives each op a stage of one kernel, going back from the last. `swapped` are some sums."""

    def __init__(self, kernel: Kernel, ops: Sequence[Op], swapped: Container[Op]) -> None:
        self.kernel, self.ops, self.swapped = kernel, ops, swapped
        self.producers = {op.output: op for op in ops if op.name not in REDUCTIONS}
        self.reductions = {(op.name, op.input): op for op in ops if op.name in REDUCTIONS}
        self.arguments: dict[str, Any] = {}
        self.results: dict[str, Value] = {}  # all that it could write
        self.stored: list[str] = []  # what it writes in any case
        self.stages: dict[tuple[str, ...], Op] = {}
        self.fits = True

    def call(self, needed: Container[Value]) -> Op | None:
        self._bind(self.kernel.input, self._follow(self.kernel.stages, end_of(self.ops)))
        if not self.fits or len(set(self.stages.values())) < len(self.ops):
            return None
        made = {x for op in self.ops for x in op.results.values()}
        offered = reversed(self.results.items())
        results = {name: x for name, x in offered if x in needed or name in self.stored}
        given, name = dict(reversed(self.arguments.items())), self.kernel.name
        operands = {key: x for key, x in given.items() if isinstance(x, Value)}
        is_whole = all(x in results.values() for x in made if x in needed)
        if not (
            is_whole and made.isdisjoint(operands.values()) and self.kernel.accepts(given, results)
        ):
            return None
        for key in unused(name, given, results):
            given.pop(key, None)
            operands.pop(key, None)
        settings = {key: x for key, x in given.items() if key not in operands}
        return Op(name, operands, settings, results, self.ops[-1].node, None, True, tuple(self.ops))

    def _follow(self, stages: Sequence[Stage | Store], x: Value | None) -> Value | None:
        """Returns the value that goes into some stages, or `None` if one of them makes it."""
        for stage in reversed(stages):
            if isinstance(stage, Store):
                self._store(stage, x)
            elif op := self._op_for(stage, x):
                start = self._take(stage, op)
                x = x if op.name in REDUCTIONS else start
        return x

    def _store(self, store: Store, x: Value | None) -> None:
        if x in self.producers and x and x not in self.results.values():
            self.results[store.result] = x
            self.stored += [] if store.is_optional else [store.result]
        else:
            self.fits &= store.is_optional

    def _op_for(self, stage: Stage, x: Value | None) -> Op | None:
        op = x and (self.reductions.get((stage.op, x)) or self.producers.get(x))
        if not op or op.name != stage.op:
            return None
        _, *further = op.arguments
        return op if all(name in stage.takes for name in further) and stage.when(op) else None

    def _take(self, stage: Stage, op: Op) -> Value | None:
        """Binds an op's arguments and results, and returns what it works on."""
        # A kernel has one set of arguments for stages that take the same ones.
        self.fits &= self.stages.setdefault((op.name, *stage.takes.values()), op) is op
        (first, x), *further = op.arguments.items()
        if op in self.swapped:
            x, further[0] = further[0][1], (further[0][0], x)
        for name, value in reversed(further):
            self._bind(stage.takes[name], value)
        self.arguments.update(stage.sets)
        for name, result in reversed(op.results.items()):
            if name in stage.gives:
                self.results.setdefault(stage.gives[name], result)
        if first == "like":
            self.arguments.setdefault("like", x)
        return None if first == "like" else x

    def _bind(self, name: str, value: Any) -> None:
        if isinstance(value, Value):
            value = self._follow(self.kernel.prologues.get(name, ()), value)
        if name and value is not None:
            self.fits &= not (name in TERMS and name in self.arguments)
            self.fits &= self.arguments.setdefault(name, value) == value
