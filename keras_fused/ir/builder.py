"""Makes a graph one node at a time, and works out each node's output."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import (
    Attention,
    Cast,
    Conv,
    Moments,
    Node,
    Norm,
    Pad,
    Pool,
    Rearrange,
    Reshape,
    Value,
)
from keras_fused.ir.settings import Window

N = TypeVar("N", bound=Node)
_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}


@dataclasses.dataclass(frozen=True)
class _Unknown:
    """A size that is unknown while tracing: `(origin + offset) // divisor`."""

    origin: object
    offset: int = 0
    divisor: int = 1

    def __add__(self, count: int) -> "_Unknown":
        return _Unknown(self.origin, self.offset + count * self.divisor, self.divisor)

    def __mul__(self, factor: int) -> "_Unknown":
        return _Unknown((self, factor))

    def __floordiv__(self, stride: int) -> "_Unknown":
        return _Unknown(self.origin, self.offset, self.divisor * stride)


class Builder:
    """Each method adds a node under the current `name`, and returns its output."""

    def __init__(self) -> None:
        self.name = ""
        self.nodes: list[Node] = []
        self.deadlines: dict[Node, Node] = {}
        self.casts: dict[Value, Cast] = {}
        self._converted: dict[tuple[Value, str], Value] = {}
        self._sizes: dict[Value, list[Any]] = {}

    def graph_of(self, outputs: Sequence[Value]) -> Graph:
        """Returns the graph, without the casts that nothing reads."""
        readers = collections.Counter([*outputs, *(x for node in self.nodes for x in node.inputs)])
        nodes = []
        for node in reversed(self.nodes):
            if isinstance(node, Cast) and not readers[node.output]:
                readers[node.input] -= 1
            else:
                nodes.append(node)
        return Graph(nodes[::-1], outputs, self.deadlines)

    def roll_back(self, count: int) -> None:
        """Keeps only the first nodes."""
        for node in self.nodes[count:]:
            if isinstance(node, Cast):
                del self.casts[node.output], self._converted[node.input, node.output.dtype]
        del self.nodes[count:]

    def node(
        self, kind: type[N], inputs: Sequence[Value], outputs: Sequence[Value], /, **s: Any
    ) -> N:
        """Adds a node whose outputs the caller has made, with the settings `s`."""
        self.nodes.append(node := kind(self.name, tuple(inputs), tuple(outputs), **s))
        return node

    def sizes(self, x: Value) -> list[Any]:
        """Returns a shape whose unknown sizes are equal only if they are sure to be."""
        if x not in self._sizes:
            self._sizes[x] = [_Unknown(object()) if size is None else size for size in x.shape]
        return self._sizes[x]

    def same_shape(self, x: Value, y: Value) -> bool:
        """Returns whether neither is broadcast to the other, except along an unknown batch."""
        start = min(1, len(x.shape) - 1)
        return x.shape == y.shape and self.sizes(x)[start:] == self.sizes(y)[start:]

    def resized(self, x: Value, changes: dict[int, Any], dtype: str | None = None) -> Value:
        """Returns a new value with the sizes of `x`, but for those of some axes."""
        sizes = [changes.get(axis, size) for axis, size in enumerate(self.sizes(x))]
        return self.shaped(sizes, dtype or x.dtype)

    def shaped(self, sizes: list[Any], dtype: str) -> Value:
        """Returns a new value with these sizes."""
        shape = tuple(None if isinstance(size, _Unknown) else size for size in sizes)
        self._sizes[x := Value(shape, dtype)] = sizes
        return x

    def pointwise(self, kind: type[Node], *inputs: Value, **settings: Any) -> Value:
        """Adds a node whose output has the shape and dtype of its first input."""
        x = inputs[0]
        one_batch = x.shape[:1] != (None,) or len({self.sizes(y)[0] for y in inputs}) == 1
        y = self.resized(x, {} if one_batch else {0: _Unknown(object())})
        return self.node(kind, inputs, [y], **settings).output

    def cast(self, x: Value, dtype: str) -> Value:
        """Converts a value once, however many ask. A widening that is undone costs nothing."""
        if x in self.casts and (origin := self.casts[x].input).dtype == dtype:
            x = origin if _BITS.get(dtype, 64) < _BITS.get(x.dtype, 0) else x
        if x.dtype != dtype and (x, dtype) not in self._converted:
            self._converted[x, dtype] = y = self.resized(x, {}, dtype)
            self.casts[y] = self.node(Cast, [x], [y])
        return self._converted.get((x, dtype), x)

    def conv(
        self, x: Value, axis: int, kernel: Value, window: Window, depthwise: bool = False, **s: Any
    ) -> Value:
        y = self._slid(x, axis, window, window.output_width(kernel.shape, depthwise))
        settings = {"kernel": kernel, "window": window, "depthwise": depthwise}
        return self.node(Conv, [x], [y], axis=axis, **settings, **s).output

    def pool(self, x: Value, axis: int, window: Window, average: bool = False) -> Value:
        y = self._slid(x, axis, window)
        return self.node(Pool, [x], [y], axis=axis, window=window, average=average).output

    def upsample(self, x: Value, axis: int, sizes: tuple[int, ...], kind: type[Node]) -> Value:
        spatial = zip(x.spatial_axes(axis), sizes, strict=True)
        lengths = {i: self.sizes(x)[i] * size for i, size in spatial}
        return self.node(kind, [x], [self.resized(x, lengths)], axis=axis, sizes=sizes).output

    def pad(self, x: Value, axis: int, zeros: Sequence[tuple[int, int]]) -> Value:
        y = self._slid(x, axis, Window.of([1] * len(zeros), 1, tuple(zeros)))
        return self.node(Pad, [x], [y], axis=axis, zeros=tuple(zeros)).output

    def norm(self, x: Value, axis: int, mode: str, gamma: Value, **settings: Any) -> Norm:
        """Returns the node itself, since the caller may need its moments."""
        if mode in ("batch", "measure"):
            settings["moments"] = Moments(gamma.like(), gamma.like(), gamma.like(()))
        y = self.resized(x, {})
        return self.node(Norm, [x], [y], axis=axis, mode=mode, gamma=gamma, **settings)

    def reshape(self, x: Value, kept: int, sizes: Sequence[int | None]) -> Value:
        """Keeps some leading axes, and gives the rest these sizes."""
        if x.shape[kept:] == tuple(sizes):
            return x
        y = self.shaped([*self.sizes(x)[:kept], *sizes], x.dtype)
        return self.node(Reshape, [x], [y]).output

    def with_rank(self, x: Value, rank: int) -> Value:
        """Puts axes of size 1 in front."""
        if not (added := rank - len(x.shape)):
            return x
        source = tuple((axis,) for axis in range(len(x.shape)))
        y = self.shaped([*[1] * added, *self.sizes(x)], x.dtype)
        return self.node(
            Rearrange, [x], [y], source=source, target=((),) * added + source, sizes=x.shape
        ).output

    def attention(self, inputs: Sequence[Value], **settings: Any) -> Value:
        y = self.resized(inputs[0], {3: inputs[2].shape[3]})
        return self.node(Attention, inputs, [y], **settings).output

    def _slid(self, x: Value, axis: int, window: Window, width: int | None = None) -> Value:
        sizes = self.sizes(x)
        spatial = x.spatial_axes(axis)[: len(window.size)]
        counts = {i: window.positions(number, sizes[i]) for number, i in enumerate(spatial)}
        return self.resized(x, counts | {axis: width or sizes[axis]})
