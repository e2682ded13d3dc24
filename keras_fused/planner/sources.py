"""A tensor that is not written yet, so that the kernel which reads it can compute it."""

import dataclasses
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import LINEAR, Function
from keras_fused.planner.program import Program


def vector_for(x: Value) -> Value:
    """Returns a new value with a number for each of a tensor's channels."""
    return Value(x.shape[-1:], x.wide)


def table_for(x: Value) -> Value:
    """Returns a new value for the six per-channel constants that stand for a batch norm."""
    return Value((6, x.shape[-1]), x.wide)


def bias_table(program: Program, x: Value, bias: Value | None = None) -> Value:
    """Returns the table that adds a bias to a tensor, or without one changes nothing."""
    return program.call("bias_table", table_for(x), bias=bias, width=x.shape[-1], dtype=x.wide)


def batch_table(program: Program, x: Value, **norm: Any) -> Value:
    """Returns a batch norm's table for a tensor, which is measured once at most."""
    if x in program.moments:
        return program.call("rescaled", table_for(x), table=program.moments[x], **norm)
    program.moments[x] = program.call("Statistics", {"norm": table_for(x)}, x=x, **norm)["norm"]
    return program.moments[x]


def with_width(x: Value, width: int | None) -> Value:
    return x.like((*x.shape[:-1], width))


def columns_of(program: Program, x: Value, start: int, width: int) -> Value:
    """Has the backend cut some channels out of a tensor."""
    return program.call("columns", with_width(x, width), x=x, start=start, stop=start + width)


def cells(sizes: tuple[int, ...]) -> dict[str, Any]:
    """Returns the sides of a pool's window or of an upsampled pixel, as the kernels take them."""
    return {f"size{axis}": size for axis, size in enumerate(sizes)}


@dataclasses.dataclass(frozen=True)
class Source:
    """`weighting(upsampled(function(table(x[columns]))))`, where each step may be missing.

    Attributes:
        pending: Whether a reader has yet to apply `table` and `function`.
        sizes: How often each pixel is repeated along each axis.
        weighting: The operands of `Activate` for a dropout or a gate.
        seed: That of an RReLU, whose slopes follow from the index in the whole of `x`.
    """

    x: Value
    table: Value | None = None
    function: Function = LINEAR
    pending: bool = False
    columns: range | None = None
    sizes: tuple[int, ...] = ()
    weighting: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: Value | None = None

    @property
    def is_view(self) -> bool:
        """Whether every kernel between two convolutions can read it."""
        return not (self.sizes or self.weighting)

    @property
    def is_slice(self) -> bool:
        return self.is_view and not self.pending

    @property
    def is_tensor(self) -> bool:
        return self.is_slice and not self.columns

    @property
    def start(self) -> int:
        return self.columns.start if self.columns else 0

    @property
    def like(self) -> Value:
        """A value of its shape. Only that of a tensor can be an operand."""
        if self.is_tensor:
            return self.x
        *shape, width = self.x.shape
        for axis, size in enumerate(self.sizes, 1):
            shape[axis] = None if (length := shape[axis]) is None else length * size
        return self.x.like((*shape, len(self.columns) if self.columns else width))

    def named(self, name: str) -> dict[str, Any]:
        """Returns a slice as a kernel's operand."""
        return {name: self.x, f"{name}_start": self.start}

    def operands(self, program: Program) -> dict[str, Any]:
        """Returns a view as the kernels take it."""
        table = self.table or bias_table(program, self.like)
        return self.named("x") | {"norm": table, "seed": self.seed} | self.function.attributes()

    def prologue(self) -> dict[str, Any]:
        """Returns it as a convolution's input. Only a product's may be a slice, or have a gate."""
        operands = {"x": self.x, "x_norm": self.table, **self.function.attributes("x_")}
        if self.columns:
            operands |= {"x_start": self.start, "x_width": len(self.columns)}
        return operands | self.weighting

    def outline(self, program: Program) -> Value:
        """Returns a tensor without channels, which keeps the rows' shape and no memory."""
        return columns_of(program, self.x, 0, 0)

    def cut(self, program: Program, start: int, width: int) -> "Source":
        """Returns some of a view's channels."""
        table = self.table and columns_of(program, self.table, start, width)
        first = self.start + start
        return dataclasses.replace(self, table=table, columns=range(first, first + width))

    def _write(self, program: Program, out: Value, **more: Any) -> dict[str, Value]:
        """Adds the call that computes it, with any other operands of `Activate`."""
        operands = self.operands(program) | cells(self.sizes) | self.weighting | more
        results = {"out": out, "moments": table_for(self.like)}
        if "width" not in more:
            program.moments[out] = results["moments"]
        return program.call("Activate", results, **operands, want_moments=True)

    def write_part(
        self, program: Program, into: Value | None, start: int, width: int
    ) -> dict[str, Value]:
        """Writes it into a tensor of `width` channels, which the first part makes.

        It returns that tensor as `out`, and the part's `moments`.
        """
        out = with_width(into or self.like, width)
        return self._write(program, out, into=into, into_start=start, width=width)

    def write_sum(self, program: Program, other: "Source", function: Function = LINEAR) -> Value:
        """Writes its sum with a slice, taken through a rectifier."""
        settings = function.rectifier_attributes("out_")
        return self._write(program, self.like.like(), **other.named("x2"), **settings)["out"]

    def written(self, program: Program) -> Value:
        """Returns it as a tensor."""
        if self.is_tensor:
            return self.x
        if self.table and self.is_view and not self.columns and self.function.is_basic:
            settings = self.function.attributes()
            return program.call("Normalize", self.x.like(), x=self.x, norm=self.table, **settings)
        return self._write(program, self.like.like())["out"]


class Sources(dict[Value, Source]):
    """What stands for each value of a chain. One is written once at most, for all its readers.

    Attributes:
        dropped: The gated values that the backward pass is to write again.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.dropped: set[Value] = set()

    def tensor(self, x: Value) -> Source:
        if not self[x].is_tensor:
            self[x] = Source(self[x].written(self.program))
        return self[x]

    def slice(self, x: Value) -> Source:
        return self[x] if self[x].is_slice else self.tensor(x)

    def view(self, x: Value) -> Source:
        return self[x] if self[x].is_view else self.tensor(x)
