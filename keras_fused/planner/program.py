"""What a rule gives the planner: a match, and the calls that compute it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from keras_fused.ir.nodes import Dropout, Node, Value
from keras_fused.ir.plan import Call
from keras_fused.ir.settings import Shape
from keras_fused.planner.target import Target

Results = TypeVar("Results", Value, dict[str, Value])
# Inputs and weights, each with a term of its gradient.
Flows = list[tuple[Value, Value]]

XLA_IS_AS_FAST = "XLA runs it at least as fast; it is fused when XLA is off"


class Program:
    """A list of calls that grows. With `split`, they run on each shard of the batch.

    Attributes:
        moments: For some tensors, a table with their mean and variance. Kernels offer these as
            they write, and take them only if something reads the table.
    """

    def __init__(self, target: Target, split: bool = False) -> None:
        self.target, self.split = target, split
        self.calls: list[Call] = []
        self.scope = ""
        self.moments: dict[Value, Value] = {}
        self._newer: dict[Value, Value] = {}

    def call(self, name: str, results: Results, **arguments: Any) -> Results:
        """Adds a call, and returns its results. An argument that is `None` is left out."""
        operands = {key: self._newest(x) for key, x in arguments.items() if isinstance(x, Value)}
        settings = {k: v for k, v in arguments.items() if v is not None and k not in operands}
        named: Any = results if isinstance(results, dict) else {"out": results}
        self.calls.append(Call(name, operands, settings, named, self.scope))
        return results

    def supersede(self, old: Value, new: Value) -> None:
        """Makes later calls read a tensor that has all of an older one, so that none keeps that."""
        self._newer[old] = new

    def _newest(self, x: Value) -> Value:
        while x in self._newer:
            x = self._newer[x]
        return x

    def multiply(self, name: str, results: Results, **arguments: Any) -> Results:
        """Adds a call of a matrix kernel. Each GPU uses the best that it has of these loops."""
        loops = {"hopper": 90 in self.target.generations, "turing": self.target.generations == {75}}
        return self.call(name, results, **arguments, **loops, search=self.target.search)

    def reshape(self, x: Value, shape: Sequence[int | None]) -> Value:
        if tuple(shape) == x.shape:
            return x
        newshape = tuple(-1 if size is None else size for size in shape)
        return self.call("reshape", x.like(tuple(shape)), x=x, newshape=newshape)

    def resized(self, x: Value, shape: Shape, fill: int = 0) -> Value:
        """Lengthens some axes at their ends, or cuts some short."""
        changes = [(new or 0) - (old or 0) for new, old in zip(shape, x.shape, strict=True)]
        if not any(changes):
            return x
        if max(changes) > 0:
            return self.call("pad", x.like(shape), x=x, zeros=[(0, n) for n in changes], fill=fill)
        return self.call("trim", x.like(shape), x=x, added=changes)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.call("cast", x.like(dtype=dtype), x=x, dtype=dtype)

    def keep_mask(self, node: Dropout, like: Value, per_sample: bool = False) -> Value:
        """Draws a dropout's mask, for each element or for each channel of each sample.

        Of `like`, only the sizes before the last are read.
        """
        shape = (like.shape[0], node.input.shape[-1]) if per_sample else node.input.shape
        settings = {"seed": node.seed.pieces, "like": like, "node": node, "per_sample": per_sample}
        return self.call("keep_mask", Value(shape, "uint8"), **settings)

    def product(self, x: Value, y: Value | None) -> Value:
        """Multiplies by a value that may be missing. One of the two may lack the first axes."""
        return self._broadcast("multiply", x, y) if y else x

    def sum(self, terms: Iterable[Value | None]) -> Value | None:
        """Adds those that exist, in the same way."""
        given = list(filter(None, terms))
        return functools.reduce(functools.partial(self._broadcast, "add"), given) if given else None

    def _broadcast(self, name: str, x: Value, y: Value) -> Value:
        return self.call(name, (y if len(y.shape) > len(x.shape) else x).like(), x=x, y=y)

    def gathered(self, flows: Flows) -> dict[Value, Value]:
        """Returns each value's whole gradient."""
        found: dict[Value, Value] = {}
        for x, grad in flows:
            found[x] = self._broadcast("add", found[x], grad) if x in found else grad
        return found


class Passes(NamedTuple):
    """`Region.results`, and a function that adds the backward pass and gives `Region.gradients`."""

    results: dict[Value, Value]
    backward: Callable[..., dict[Value, Value]]


class Match(NamedTuple):
    """Nodes that a rule found, in the graph's order. They become a `Region`.

    `lower` adds their forward pass to a program. The default `anchor` is the last node.
    `passed` has the values that something outside reads, besides that node's output. `hands_on` is
    as in `Region`.
    """

    pattern: str
    nodes: tuple[Node, ...]
    lower: Callable[[Program], Passes]
    anchor: Node | None = None
    passed: tuple[Value, ...] = ()
    hands_on: bool = False
