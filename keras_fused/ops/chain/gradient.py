"""A gradient that is not computed yet, so that the kernel which takes it can compute it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import Pair
from keras_fused.ops.chain.units import LINEAR, Activation


def subsample(x: Tensor, strides: Pair) -> Tensor:
    """Returns the pixels that a 1x1 convolution with these strides reads."""
    return x if strides == (1, 1) else x[:, :: strides[0], :: strides[1]]


@dataclasses.dataclass(frozen=True)
class Gradient:
    """A tensor, or a product that stands for one, plus an optional addend.

    Attributes:
        source: `grad` alone, or with the `weight` and other operands of a product.
        strides: The gradient covers only the pixels that these strides keep.
        halved: The addend covers only the even rows and columns.
        sums: Those of gamma and beta, if the gradient has been taken through the activation.
    """

    source: dict[str, Tensor]
    strides: Pair = (1, 1)
    addend: Tensor = None
    halved: bool = False
    exhaustive_search: bool = False
    sums: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Gradient":
        return cls({"grad": tensor})

    @property
    def is_product(self) -> bool:
        return "weight" in self.source

    def call(self, kernel: str, **arguments: Any) -> Any:
        """Runs a backward kernel that starts from this gradient."""
        arguments |= {**self.source, "addend": self.addend}
        if self.is_product:
            return native.call_matrix(kernel, self.exhaustive_search, **arguments)
        return native.call(kernel, **arguments)

    def gated(self, mask: Tensor = None, activation: Activation = LINEAR) -> Tensor:
        """Computes the gradient at its own strides, taken back through a rectifier's mask."""
        if self.is_product or mask is not None:
            attributes = activation.rectifier_attributes()
            return self.call("Gate", mask=mask, halved=self.halved, **attributes)
        return self.source["grad"] if self.addend is None else self.source["grad"] + self.addend

    def whole(self, like: Tensor) -> "Gradient":
        """Returns the gradient over every pixel of a tensor shaped like `like`."""
        if self.strides == (1, 1):
            return self
        spread = native.backend().vjp(lambda x: subsample(x, self.strides), [like], self.gated())
        return Gradient.of(spread[0])

    def plus(self, other: "Gradient", like: Tensor) -> "Gradient":
        """Adds another gradient of the tensor shaped like `like`."""
        first = self
        if self.addend is not None:
            first = dataclasses.replace(Gradient.of(self.gated()), strides=self.strides)
        halved = first.is_product and (first.strides, other.strides) == ((1, 1), (2, 2))
        if first.strides != other.strides and not halved:
            first, other = first.whole(like), other.whole(like)
        return dataclasses.replace(first, addend=other.gated(), halved=halved)


class Backflow(NamedTuple):
    """The backward pass of a branch's convolution, which waits for the branch's input.

    Attributes:
        to_input: Takes any tensor shaped like the input.
        to_kernel: Takes the input itself, which may have to be rebuilt first.
    """

    to_input: Callable[[Tensor], Gradient]
    to_kernel: Callable[[Tensor], Tensor] = lambda _: None

    @classmethod
    def through(cls, grad: Tensor) -> "Backflow":
        """Returns that of a branch without a convolution."""
        return cls(lambda _: Gradient.of(grad))
