"""A gradient that is not computed yet, so that the kernel which takes it can compute it."""

import dataclasses
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import LINEAR, Function, Window
from keras_fused.planner.program import Program

# The window kernel that has each of these as its epilogue.
_AFTER_A_WINDOW = {"Gate": "ConvolveGate", "NormalizeSums": "ConvolveSums"}


def skipping(strides: tuple[int, ...]) -> tuple[int, ...]:
    """Returns strides, or `()` for those that skip no pixel."""
    return strides if max(strides) > 1 else ()


def subsample(program: Program, x: Value, strides: tuple[int, ...]) -> Value:
    """Returns the pixels that a 1x1 convolution with these strides reads."""
    if not skipping(strides):
        return x
    shape = Window.of([1] * len(strides), strides, "valid").output_shape(x.shape, x.shape[-1])
    return program.call("subsample", x.like(shape), x=x, strides=strides)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """A tensor, or a product that stands for one, plus an optional addend.

    Attributes:
        like: Has the gradient's shape.
        source: `grad` alone, or with the `weight` and other operands of a product.
        strides: The gradient covers only the pixels that these strides keep, if any.
        halved: The addend covers only the even rows and columns.
        sums: Those of gamma and beta, if the gradient has been taken through the activation.
        window: That of the convolution whose input gradient the product is, unless that is 1x1.
        byproducts: What else the kernel that computes the product writes.
        settings: Any further ones of that kernel.
    """

    program: Program
    like: Value
    source: dict[str, Value]
    strides: tuple[int, ...] = ()
    addend: Value | None = None
    halved: bool = False
    sums: tuple[Value, Value] | None = None
    window: Window | None = None
    byproducts: dict[str, Value] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, program: Program, grad: Value) -> "Gradient":
        return cls(program, grad, {"grad": grad})

    @property
    def is_product(self) -> bool:
        return "weight" in self.source

    def call(self, kernel: str, results: dict[str, Value], **arguments: Any) -> None:
        """Adds a backward kernel that starts from this gradient."""
        add = self.program.multiply if self.is_product else self.program.call
        if self.window:
            kernel = _AFTER_A_WINDOW[kernel]
            arguments = {"x": self.like, "window": self.window} | arguments
        # A mask, a halved addend and a slice each have a layout that tells the rows apart.
        keeps_rows = arguments.get("mask") or self.halved or kernel == "Accumulate"
        arguments |= self.source | self.settings | ({"mixes": None} if keeps_rows else {})
        add(kernel, results | self.byproducts, **arguments, addend=self.addend)

    def gated(self, mask: Value | None = None, function: Function = LINEAR) -> Value:
        """Computes the gradient at its own strides, taken back through a rectifier's mask."""
        if self.is_product or mask:
            gated, settings = self.like.like(), function.rectifier_attributes()
            self.call("Gate", {"gated": gated}, mask=mask, halved=self.halved, **settings)
            return gated
        grad = self.source["grad"]
        return self.program.call("add", grad.like(), x=grad, y=self.addend) if self.addend else grad

    def written(self) -> "Gradient":
        """Returns the same gradient as a plain tensor."""
        return dataclasses.replace(Gradient.of(self.program, self.gated()), strides=self.strides)

    def whole(self, like: Value) -> "Gradient":
        """Returns the gradient over every pixel of a tensor shaped like `like`."""
        if not self.strides:
            return self
        operands = {"grad": self.gated(), "like": like, "strides": self.strides}
        return Gradient.of(self.program, self.program.call("spread", like.like(), **operands))

    def plus(self, other: "Gradient", like: Value) -> "Gradient":
        """Adds another gradient of the tensor shaped like `like`."""
        first = self.written() if self.addend else self
        halved = first.is_product and (first.strides, other.strides) == ((), (2, 2))
        if first.strides != other.strides and not halved:
            first, other = first.whole(like), other.whole(like)
        return dataclasses.replace(first, addend=other.gated(), halved=halved)
