"""Who computes a branch's convolution: our kernels, the backend, or nobody."""

from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import LINEAR, Function, Window
from keras_fused.planner.backflows import Backflow
from keras_fused.planner.gradient import Gradient, skipping, subsample
from keras_fused.planner.program import Program, Results
from keras_fused.planner.sources import Source, batch_table, table_for, vector_for, with_width
from keras_fused.planner.target import Target
from keras_fused.planner.units import Branch

_MOST_GROUPS = 64  # that are worth a convolution each


def convolves_again(target: Target, window: Window, x: Value) -> bool:
    """Returns whether the backend's gradients would, given any tensor but the one that it read.

    A slice or a reshape after the convolution has a gradient that asks for the result's shape.
    Without XLA, TensorFlow learns an unknown size only by computing that result.
    """
    has_tail = target.onednn or len(window.size) == 1 or max(window.strides) > 1
    return has_tail and None in x.shape and not target.xla


class Convolver:
    """The convolution of a branch that has none. `y` is its output, once a pass has written it."""

    # Whether its backward pass needs the input as a tensor, even if that was pending.
    reads_activated = False
    # Whether `backward` can start from the gradient of the batch norm after it.
    goes_through_norm = False
    # And whether from that of a squeeze-and-excite step after the norm.
    goes_through_gate = False

    def __init__(self, program: Program, source: Source) -> None:
        self.program, self.source, self.x, self.y = program, source, source.x, source.x

    def forward(self) -> None:
        """Writes `y`."""

    def measure(self, **norm: Any) -> Value:
        """Writes `y`, and returns the table for it."""
        self.forward()
        return batch_table(self.program, self.y, **norm)

    def backward(self, grad: Value, **norm: Any) -> Backflow:
        """If it `goes_through_norm`, that has the operands `norm`, and `grad` is its gradient."""
        return Backflow.through(self.program, grad)


class _Windowed(Convolver):
    def __init__(self, program: Program, source: Source, branch: Branch, kernel: Value) -> None:
        super().__init__(program, source)
        assert branch.conv
        self.conv, self.window, self.kernel = branch.conv, branch.window, kernel
        self.groups = branch.groups
        # Then its products may have zero weights, which spread a NaN to a few neighbours.
        self.mixes = branch.spreads_nan
        width = self.window.output_width(kernel.shape, self.conv.depthwise)
        self.y = self.x.like(self.window.output_shape(self.x.shape, width))


class BackendConvolver(_Windowed):
    """Any convolution that the kernels lack, with the backend's own gradients."""

    reads_activated = True

    def _call(self, name: str, result: Value, **operands: Any) -> Value:
        settings = {"window": self.window, "depthwise": self.conv.depthwise, "form": self._form()}
        return self.program.call(name, result, **operands, kernel=self.kernel, **settings)

    @property
    def needs_its_input(self) -> bool:
        return convolves_again(self.program.target, self.window, self.x)

    def _form(self) -> str:
        """Names the fastest of the equal forms in `runtime.windows`."""
        window, target, (*_, channels) = self.window, self.program.target, self.x.shape
        if self.groups > 1:
            return "by group" if target.onednn and self.groups <= _MOST_GROUPS else "grouped"
        plain = window.dilation == (1, 1) and not (self.conv.depthwise or window.transposed)
        if not (plain and 0 not in self.y.shape and all(self.x.shape[1:])):
            return "plain"
        if not target.gpu:
            return "product" if window.is_pointwise and window.strides == (1, 1) else "plain"
        is_stem = (channels or 0) <= 4 and min(window.size) >= 3 and window.strides == (2, 2)
        return "blocks" if is_stem and self.mixes and target.multiplies(self.x.dtype) else "even"

    def forward(self) -> None:
        self._call("conv", self.y, x=self.x)

    def backward(self, grad: Value, **norm: Any) -> Backflow:
        def to_input(like: Value) -> Gradient:
            found = self._call("conv_input_grad", like.like(), grad=grad, like=like)
            return Gradient.of(self.program, found)

        def to_kernel(x: Value) -> dict[Value, Value]:
            found = self._call("conv_kernel_grad", self.kernel.like(), grad=grad, x=x)
            return {self.conv.kernel: found}

        return Backflow(to_input, to_kernel)


class MatrixConvolver(_Windowed):
    """A 1x1 convolution, whose products the kernels on either side of it compute."""

    def __init__(self, program: Program, source: Source, branch: Branch, kernel: Value) -> None:
        super().__init__(program, source, branch, kernel)
        self.matrix = program.reshape(kernel, kernel.shape[-2:])
        self.pixels = subsample(program, self.x, self.window.strides)

    def input(self, x: Value | None = None) -> dict[str, Any]:
        """Returns the operands for its input, which may have been written again as `x`."""
        if self.source.pending:
            return self.source.prologue()
        if x is None or x is self.x:
            return {"x": self.pixels}
        return {"x": subsample(self.program, x, self.window.strides)}

    def product(self, source: dict[str, Value], **settings: Any) -> Gradient:
        """Returns the input gradient that these operands multiply out to."""
        like, strides = with_width(self.pixels, self.matrix.shape[0]), self.window.strides
        settings["mixes"] = self.mixes
        return Gradient(self.program, like, source, skipping(strides), settings=settings)

    def project(self, out: Value, function: Function, mask: Value | None, **rest: Any) -> None:
        """Adds a call of `Project`. Where that can, it offers the moments of its output."""
        results = {"out": out} | ({"mask": mask} if mask else {})
        if function == LINEAR and not self.source.pending:
            results["moments"] = self.program.moments[out] = table_for(out)
        wants = {f"want_{name}": name in results for name in ("mask", "moments")}
        operands = self.input() | function.rectifier_attributes() | wants | rest
        self.program.multiply("Project", results, **operands, weight=self.matrix)

    def as_kernel(self, matrix: Value) -> dict[Value, Value]:
        return {self.conv.kernel: self.program.reshape(matrix, self.kernel.shape)}

    def forward(self) -> None:
        self.project(self.y, LINEAR, None)

    def measure(self, **norm: Any) -> Value:
        results = {"out": self.y, "norm": table_for(self.y)}
        operands = self.input() | {"weight": self.matrix, "mixes": self.mixes}
        self.program.multiply("Statistics", results, **operands, **norm)
        return results["norm"]

    def backward(self, grad: Value, **norm: Any) -> Backflow:
        def to_kernel(x: Value) -> dict[Value, Value]:
            results = {"grad_weight": self.matrix.like()}
            self.program.multiply("WeightGrad", results, **self.input(x), grad=grad)
            return self.as_kernel(results["grad_weight"])

        return Backflow(lambda _: self.product({"grad": grad, "weight": self.matrix}), to_kernel)


class DepthwiseConvolver(_Windowed):
    """A depthwise convolution. It keeps its input, which may be pending."""

    goes_through_norm = True

    def __init__(self, program: Program, source: Source, branch: Branch, kernel: Value) -> None:
        super().__init__(program, source, branch, kernel)
        self.goes_through_gate = self.window.size[0] < 7  # which leaves no registers for it
        shape = (*self.window.size, self.y.shape[-1], 1)
        self.weight = program.reshape(kernel, shape)

    def _call(self, name: str, results: Results, **arguments: Any) -> Results:
        arguments |= self.window.attributes() | self.source.function.attributes()
        operands = {"x": self.x, "x_norm": self.source.table, "weight": self.weight}
        return self.program.call(name, results, **operands, **arguments)

    def forward(self) -> None:
        self._call("Depthwise", self.y)

    def measure(self, **norm: Any) -> Value:
        return self._call("Depthwise", {"out": self.y, "norm": table_for(self.y)}, **norm)["norm"]

    def backward(self, grad: Value, **norm: Any) -> Backflow:
        gated, grad_kernel = self.x.like(), self.weight.like()
        sums = (vector_for(self.x), vector_for(self.x)) if self.source.pending else None
        results = {"gated": gated, "grad_weight": grad_kernel}
        results |= {"x_grad_gamma": sums[0], "x_grad_beta": sums[1]} if sums else {}
        self._call("DepthwiseGrad", results, grad=grad, **norm)
        return Backflow(
            lambda _: Gradient(self.program, gated, {"grad": gated}, sums=sums),
            lambda _: {self.conv.kernel: self.program.reshape(grad_kernel, self.kernel.shape)},
        )
