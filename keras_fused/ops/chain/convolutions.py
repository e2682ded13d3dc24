"""Who computes a branch's convolution: our kernels, the framework, or nobody."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import dtype_of
from keras_fused.ops.chain.framework import convolve
from keras_fused.ops.chain.gradient import Backflow, Gradient, subsample
from keras_fused.ops.chain.units import (
    LINEAR,
    Activation,
    Convolution,
    Weights,
    pads_within,
    window_attributes,
)


class Pending(NamedTuple):
    """`activation(table(x))`, left for the convolution that reads it to compute as it loads."""

    x: Tensor
    table: Tensor = None
    activation: Activation = LINEAR

    @property
    def shape(self) -> Any:
        return self.x.shape

    @property
    def dtype(self) -> Any:
        return self.x.dtype


class Convolver:
    """The convolution of a branch that has none."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def measure(self, x: Tensor, weights: Weights, epsilon: float) -> tuple[Tensor, Tensor]:
        """Returns the output, and batch norm's table for it."""
        y = self.forward(x)
        return y, native.call("Statistics", x=y, **norm_arguments(weights, epsilon)).norm

    def backward(self, grad: Tensor) -> Backflow:
        return Backflow.through(grad)


class FrameworkConvolver(Convolver):
    """Any other convolution, with the framework's own gradients."""

    def __init__(self, convolution: Convolution, kernel: Tensor) -> None:
        self.convolution, self.kernel = convolution, kernel

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.kernel, self.convolution)

    def backward(self, grad: Tensor) -> Backflow:
        # Each of these traces the forward convolution again, which the graph then prunes.
        vjp = native.backend().vjp
        return Backflow(
            lambda like: Gradient.of(vjp(self.forward, [like], grad)[0]),
            lambda x: vjp(lambda k: convolve(x, k, self.convolution), [self.kernel], grad)[0],
        )


class MatrixConvolver(Convolver):
    """A 1x1 convolution, whose products the kernels on either side of it compute."""

    @staticmethod
    def serves(convolution: Convolution, kernel: Tensor, x: Tensor) -> bool:
        pointwise = convolution.is_pointwise(kernel.shape) and kernel.shape[2] == x.shape[-1]
        return pointwise and native.matrix_kernels_serve(dtype_of(x), *kernel.shape[2:])

    @staticmethod
    def takes_pending(convolution: Convolution, weights: Weights, x: Tensor) -> bool:
        """Returns whether it has a prologue: in 16 bits, in training, and if it is never folded."""
        width, columns = weights.kernel.shape[2:]
        plain = convolution.strides == (1, 1) and weights.takes_moments and columns < 2 * width
        narrow = dtype_of(x) in ("float16", "bfloat16")
        return plain and narrow and MatrixConvolver.serves(convolution, weights.kernel, x)

    def __init__(self, convolution: Convolution, kernel: Tensor, x: Tensor | Pending) -> None:
        self.convolution, self.matrix = convolution, ops.reshape(kernel, kernel.shape[2:])
        self.pending = x if isinstance(x, Pending) else None

    def _input(self, x: Tensor) -> dict[str, Any]:
        if self.pending is None:
            return {"x": self.pixels(x)}
        x, table, activation = self.pending
        return {"x": x, "x_norm": table, **activation.rectifier_attributes()}

    def pixels(self, x: Tensor) -> Tensor:
        """Returns the part of `x` that the convolution reads."""
        return subsample(x, self.convolution.strides)

    def call(self, kernel: str, **arguments: Any) -> Any:
        """Runs a matrix kernel with this convolution's search setting."""
        return native.call_matrix(kernel, self.convolution.exhaustive_search, **arguments)

    def product(self, **source: Tensor) -> Gradient:
        """Returns the input gradient that these operands multiply out to."""
        convolution = self.convolution
        return Gradient(
            source, convolution.strides, exhaustive_search=convolution.exhaustive_search
        )

    def as_kernel(self, matrix: Tensor) -> Tensor:
        return ops.reshape(matrix, (1, 1, *self.matrix.shape))

    def forward(self, x: Tensor) -> Tensor:
        linear = LINEAR.rectifier_attributes()
        return self.call("Project", x=self.pixels(x), weight=self.matrix, **linear).out

    def measure(self, x: Tensor, weights: Weights, epsilon: float) -> tuple[Tensor, Tensor]:
        arguments = norm_arguments(weights, epsilon)
        return self.call("Statistics", **self._input(x), weight=self.matrix, **arguments)

    def backward(self, grad: Tensor) -> Backflow:
        return Backflow(
            lambda _: self.product(grad=grad, weight=self.matrix),
            lambda x: self.as_kernel(
                self.call("WeightGrad", **self._input(x), grad=grad).grad_weight
            ),
        )


class DepthwiseConvolver(Convolver):
    """A depthwise convolution. It keeps its input, which may be pending."""

    @staticmethod
    def serves(convolution: Convolution, kernel_shape: Sequence[int]) -> bool:
        if not convolution.depthwise or convolution.dilation != (1, 1):
            return False
        size, strides = tuple(kernel_shape[:2]), convolution.strides
        usual = size in ((3, 3), (5, 5)) and strides in ((1, 1), (2, 2))
        return usual and kernel_shape[3] == 1 and pads_within(size, convolution.padding)

    def __init__(self, convolution: Convolution, kernel: Tensor, x: Tensor | Pending) -> None:
        self.sums_input = isinstance(x, Pending)
        x, table, activation = x if isinstance(x, Pending) else Pending(x)
        window = window_attributes(kernel.shape[:2], convolution.strides, convolution.padding)
        self.arguments = {"x": x, "x_norm": table, "weight": kernel}
        self.arguments |= window | activation.attributes()

    def forward(self, x: Tensor) -> Tensor:
        return native.call("Depthwise", **self.arguments).out

    def measure(self, x: Tensor, weights: Weights, epsilon: float) -> tuple[Tensor, Tensor]:
        return native.call("Depthwise", **self.arguments, **norm_arguments(weights, epsilon))

    def backward(self, grad: Tensor, **norm: Tensor) -> Backflow:
        """With the operands of the batch norm after it, `grad` is the gradient of that."""
        found = native.call("DepthwiseGrad", grad=grad, **norm, **self.arguments)
        sums = (found.x_grad_gamma, found.x_grad_beta) if self.sums_input else None
        return Backflow(
            lambda _: Gradient({"grad": found.gated}, sums=sums), lambda _: found.grad_weight
        )


def choose_convolver(convolution: Convolution | None, kernel: Tensor, x: Tensor) -> Convolver:
    """Picks by shape, dtype and device."""
    if convolution is None:
        return Convolver()
    if DepthwiseConvolver.serves(convolution, kernel.shape):
        return DepthwiseConvolver(convolution, kernel, x)
    if MatrixConvolver.serves(convolution, kernel, x):
        return MatrixConvolver(convolution, kernel, x)
    return FrameworkConvolver(convolution, kernel)


def norm_arguments(weights: Weights, epsilon: float) -> dict[str, Any]:
    """Returns what a kernel that takes statistics needs to write batch norm's table."""
    return {"gamma": weights.gamma, "beta": weights.beta, "epsilon": native.real(epsilon)}
