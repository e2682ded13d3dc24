"""Who computes a branch's convolution: the matrix kernels, the framework, or nobody."""

from typing import Any

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import dtype_of
from keras_fused.ops.chain.framework import convolve
from keras_fused.ops.chain.gradient import Backflow, Gradient, subsample
from keras_fused.ops.chain.units import LINEAR, NO_PADDING, Convolution, Weights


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
        if convolution.depthwise or convolution.padding not in ("same", NO_PADDING):
            return False
        pointwise = tuple(kernel.shape[:3]) == (1, 1, x.shape[-1])
        return pointwise and native.matrix_kernels_serve(dtype_of(x), *kernel.shape[2:])

    def __init__(self, convolution: Convolution, kernel: Tensor) -> None:
        self.convolution, self.matrix = convolution, ops.reshape(kernel, kernel.shape[2:])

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
        return self.call("Statistics", x=self.pixels(x), weight=self.matrix, **arguments)

    def backward(self, grad: Tensor) -> Backflow:
        return Backflow(
            lambda _: self.product(grad=grad, weight=self.matrix),
            lambda x: self.as_kernel(
                self.call("WeightGrad", x=self.pixels(x), grad=grad).grad_weight
            ),
        )


def choose_convolver(convolution: Convolution | None, kernel: Tensor, x: Tensor) -> Convolver:
    """Picks by shape, dtype and device."""
    if convolution is None:
        return Convolver()
    if MatrixConvolver.serves(convolution, kernel, x):
        return MatrixConvolver(convolution, kernel)
    return FrameworkConvolver(convolution, kernel)


def norm_arguments(weights: Weights, epsilon: float) -> dict[str, Any]:
    """Returns what a kernel that takes statistics needs to write batch norm's table."""
    return {"gamma": weights.gamma, "beta": weights.beta, "epsilon": native.real(epsilon)}
