"""Lists of ops that grow: one for a forward pass, and one that collects gradients too."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from keras_fused.ir.nodes import Dropout, Node, Seed, Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import Shape
from keras_fused.planner.target import Target

Results = TypeVar("Results", Value, dict[str, Value])


class Emitter:
    """With `split`, its ops run on each shard of the batch.

    Attributes:
        node: The one that is being lowered.
        values: What stands for a value of the graph, unless that stands for itself.
    """

    def __init__(self, target: Target, split: bool = False) -> None:
        self.target, self.split = target, split
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.node: Node | None = None
        self.values: dict[Value, Value] = {}
        self.subsamples: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def __getitem__(self, x: Value) -> Value:
        return self.values.get(x, x)

    def append(self, op: Op) -> None:
        self.ops.append(op)
        self.producers.update(dict.fromkeys(op.results.values(), op))

    def op(self, name: str, results: Results, context: Any = None, /, **given: Any) -> Results:
        """Adds an op, and returns its results. An argument that is `None` is left out."""
        self._emit(name, results, context, given, is_kernel=False)
        return results

    def kernel(self, name: str, results: Results, context: Any = None, /, **given: Any) -> Results:
        """Adds the call of a kernel that nothing is fused into."""
        self._emit(name, results, context, given, is_kernel=True)
        return results

    def _emit(self, name: str, results: Any, context: Any, given: Any, is_kernel: bool) -> None:
        operands = {key: x for key, x in given.items() if isinstance(x, Value)}
        settings = {key: x for key, x in given.items() if x is not None and key not in operands}
        named = results if isinstance(results, dict) else {"out": results}
        self.append(Op(name, operands, settings, named, self.node, context, is_kernel))

    def made_by(self, x: Value | None, *names: str) -> Op | None:
        """Returns the op that gives a value, if it has one of these names."""
        op = self.producers.get(x) if x else None
        return op if op and op.name in names and op.output is x else None

    def reshape(self, x: Value, shape: Sequence[int | None]) -> Value:
        if tuple(shape) == x.shape:
            return x
        newshape = tuple(-1 if size is None else size for size in shape)
        return self.op("reshape", x.like(tuple(shape)), x=x, newshape=newshape)

    def regroup(self, x: Value, rows: int, sizes: Sequence[int | None]) -> Value:
        """Reshapes all but some leading axes, of which several may be unknown."""
        if x.shape[rows:] == tuple(sizes):
            return x
        out = x.like((*x.shape[:rows], *sizes))
        return self.op("regroup", out, x=x, axes=len(x.shape) - rows, sizes=sizes)

    def resize(self, x: Value, shape: Shape, fill: int = 0) -> Value:
        """Lengthens some axes at their ends, or cuts some short."""
        changes = [(new or 0) - (old or 0) for new, old in zip(shape, x.shape, strict=True)]
        if not any(changes):
            return x
        if max(changes) > 0:
            return self.op("pad", x.like(shape), x=x, zeros=[(0, n) for n in changes], fill=fill)
        return self.op("trim", x.like(shape), x=x, added=changes)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(len(x.shape)))
        order.insert(destination % len(x.shape), order.pop(source))
        if order == sorted(order):
            return x
        return self.op("transpose", x.like(tuple(x.shape[i] for i in order)), x=x, axes=order)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("cast", x.like(dtype=dtype), x=x, dtype=dtype)

    def columns(self, x: Value, channels: range) -> Value:
        """Has the backend cut some channels out of a tensor."""
        if len(channels) == x.width:
            return x
        out = x.with_width(len(channels))
        return self.op("columns", out, x=x, start=channels.start, stop=channels.stop)

    def keep_mask(self, node: Dropout, rows: Value, per_sample: bool = False) -> Value:
        """Draws a dropout's mask, for each element or for each channel of each sample."""
        shape = (rows.shape[0], node.input.width) if per_sample else node.input.shape
        given = {"like": rows, "seed": node.seed.pieces, "node": node, "per_sample": per_sample}
        return self.op("keep_mask", Value(shape, "uint8"), **given)

    def seed(self, seed: Seed, split: bool = False) -> Value:
        """Returns a seed as the kernels take it. With `split`, each shard gets its own."""
        return self.op("seed_operand", Value((2,), "int64"), **seed._asdict(), split=split)

    def multiply(self, x: Value, y: Value | None) -> Value:
        """Multiplies by a value that may be missing. One of the two may lack the first axis."""
        return self._broadcast("multiply", x, y) if y else x

    def add(self, terms: Iterable[Value | None]) -> Value | None:
        """Adds those that exist, in the same way."""
        given = list(filter(None, terms))
        return functools.reduce(functools.partial(self._broadcast, "add"), given) if given else None

    def _broadcast(self, name: str, x: Value, y: Value) -> Value:
        return self.op(name, (y if len(y.shape) > len(x.shape) else x).like(), x=x, y=y)


class Tape(Emitter):
    """Emits a backward pass. It knows the producers of the forward pass too.

    Attributes:
        copies: As in `JointGraph`.
    """

    def __init__(self, forward: Sequence[Op], target: Target) -> None:
        super().__init__(target)
        self.producers = {x: op for op in forward for x in op.results.values()}
        self.copies: dict[Value, Value] = {}
        self._terms: dict[Value, list[Value]] = collections.defaultdict(list)

    def give(self, x: Value | None, grad: Value) -> None:
        """Adds a term to the gradient of a value, which may be missing."""
        if x:
            self._terms[x].append(grad)

    def take(self, x: Value) -> Value | None:
        """Returns the sum of the terms that a value has been given, and starts again from none."""
        terms = self._terms.pop(x, [])
        if len(terms) < 2:
            return next(iter(terms), None)
        return self.op("sum", terms[0].like(), **{f"x{i}": term for i, term in enumerate(terms)})

    def copy_of(self, x: Value) -> Value:
        """Returns a new result, through which an op can write a forward value again."""
        return self.copies.setdefault(x, x.like())
