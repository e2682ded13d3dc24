"""Convolutions of any window in our own kernels, with the batch norms on either side of them.

`docs/convolution.md` counts the passes that this saves, and gives the measurements behind `gains`.
"""

import math
from typing import Any

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import Window
from keras_fused.planner.backflows import Backflow
from keras_fused.planner.convolvers import BackendConvolver
from keras_fused.planner.gradient import Gradient
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, table_for
from keras_fused.planner.target import LANES, Target
from keras_fused.planner.units import Branch

# The limits of cc/kernels/window/convolution.h.
_MOST_TAPS = 120
_LARGEST_SPAN = 1024

# The backend's convolution is faster than ours by some share of its arithmetic. So ours wins below
# this many multiply-adds for each element that it saves moving, by generation and lanes.
MOST_ARITHMETIC = {(90, 8): 320, (90, 4): 160, (80, 8): 96, (80, 4): 48}
# The backend's tiles are mostly empty for a group this narrow.
_NARROW = 32


def serves(target: Target, branch: Branch, channels: int, kernel: Value) -> bool:
    """Returns whether the kernels can compute a branch's convolution, at these widths."""
    if not branch.conv or branch.conv.depthwise or branch.window.transposed:
        return False
    window, dtype, (depth, filters) = branch.window, branch.source.dtype, widths_of(kernel)
    if not target.multiplies(dtype, filters) or min(target.generations) < 80:
        return False
    fits = math.prod(window.size) <= _MOST_TAPS and math.prod(window.spans) <= _LARGEST_SPAN
    touches = all(max(zeros) < span for zeros, span in zip(window.zeros, window.spans, strict=True))
    fits &= math.prod(window.size) * depth * filters < 1 << 28 and max(window.strides) <= 2
    return fits and touches and (is_stem(channels, kernel) or target.multiplies(dtype, channels))


def gains(target: Target, branch: Branch, channels: int, kernel: Value, pending: bool) -> bool:
    """Returns whether they serve it, and beat the backend's convolution and the passes around it.

    `pending` says whether they would apply the batch norm before it too.
    """
    if target.windows == "never" or not serves(target, branch, channels, kernel):
        return False
    window, (depth, filters) = branch.window, widths_of(kernel)
    if _is_all_ours(target, window) or _is_narrow(window, depth, filters):
        return outruns(target, branch, channels, kernel)
    area = math.prod(window.strides)
    # The passes over the input and the output that are saved, forward and backward on average.
    before, after = (2, 2) if target.lean else (3, 2 if area == 1 else 0.5)
    after *= bool(branch.norm or not branch.bias)  # the backend's adds a bias as it stores too
    saved = pending * before * area * channels + after * filters
    most = MOST_ARITHMETIC[min(target.generations), LANES[branch.source.dtype]]
    # Under seven taps, or with strides, staging the pixels takes longer than multiplying them.
    taps = math.prod(window.size)
    return max(taps, 35 - 4 * taps) * area * depth * filters < 2 * most * saved


def outruns(target: Target, branch: Branch, channels: int, kernel: Value) -> bool:
    """Returns whether they serve it, and beat the backend's convolution by itself."""
    if target.windows == "never" or not serves(target, branch, channels, kernel):
        return False
    is_narrow = _is_narrow(branch.window, *widths_of(kernel))
    return _is_all_ours(target, branch.window) or (
        is_narrow and not _is_small_stem(branch, channels)
    )


def _is_all_ours(target: Target, window: Window) -> bool:
    """XLA transposes the operands of every convolution in 3D."""
    return target.windows == "always" or (target.xla and len(window.size) == 3)


def _is_narrow(window: Window, depth: int, filters: int) -> bool:
    few = depth < _NARROW or (min(depth, filters) <= _NARROW and max(window.strides) == 1)
    return few and math.prod(window.size) > 1


def _is_small_stem(branch: Branch, channels: int) -> bool:
    """The backend is a little faster at a 3x3 stem of stride 2, over blocks of pixels."""
    window, is_known = branch.window, all(branch.source.shape[1:])
    is_small = (window.size, window.strides, window.dilation) == ((3, 3), (2, 2), (1, 1))
    return is_small and is_known and channels <= 4 and branch.groups == 1 and branch.spreads_nan


def is_stem(channels: int, kernel: Value) -> bool:
    """Returns whether a convolution reads as few channels as an image or a recording has."""
    return channels == kernel.shape[-2] and channels < 16


def widths_of(kernel: Value) -> tuple[int, int]:
    """Returns the channels of one group, and the filters."""
    return kernel.shape[-2] or 0, kernel.shape[-1] or 0


class WindowConvolver(BackendConvolver):
    """Its input may be pending. Where the backend is faster, that gives one of the gradients."""

    def __init__(self, program: Program, source: Source, branch: Branch, kernel: Value) -> None:
        super().__init__(program, source, branch, kernel)
        self.pixels, self.weight, self.slides = self.x, kernel, self.window
        if (self.x.shape[-1] or 0) % LANES[self.x.dtype]:
            self._fill_vectors()
        window, self.reads_activated = self.window, not self._sums_weights()
        keeps = all(sum(zeros) < n for zeros, n in zip(window.zeros, window.spans, strict=True))
        # A stem's input seldom has a gradient, and the backend's is pruned if it has none.
        self.is_stem = is_stem(self.x.shape[-1] or 0, kernel)
        self.goes_through_norm = keeps and max(window.strides) == 1 and not self.is_stem

    def _fill_vectors(self) -> None:
        """Gives a stem zero channels. With few and a stride of 2, two pixels share a vector."""
        lanes, channels = LANES[self.x.dtype], self.x.shape[-1] or 0
        if 2 * channels <= lanes and (pairs := self.window.over_pairs(self.x.shape[1:-1])):
            self.slides, zeros = pairs
            spare = lanes // 2 - channels
            self.pixels = self._paired(self.x, zeros, spare)
            self.weight = self._paired(self.kernel, (0, self.window.size[-1] % 2), spare, 1)
        else:
            self.pixels = self._padded(self.x, [(0, -channels % lanes)])
            self.weight = self._padded(self.kernel, [(0, -channels % lanes), (0, 0)])

    def _padded(self, x: Value, last: list[tuple[int, int]]) -> Value:
        zeros = [(0, 0)] * (len(x.shape) - len(last)) + last
        shape = tuple(n and n + sum(each) for n, each in zip(x.shape, zeros, strict=True))
        return self.program.call("pad", x.like(shape), x=x, zeros=zeros)

    def _paired(self, x: Value, zeros: tuple[int, int], spare: int, trailing: int = 0) -> Value:
        x = self._padded(x, [zeros, (0, spare), *[(0, 0)] * trailing])
        at = len(x.shape) - 2 - trailing
        length, channels = (size or 0 for size in x.shape[at : at + 2])
        return self.program.reshape(
            x, (*x.shape[:at], length // 2, 2 * channels, *x.shape[at + 2 :])
        )

    def _sums_weights(self) -> bool:
        """Whether the weight's gradient is ours too. It is slower than the backend's when wide."""
        depth, filters = widths_of(self.kernel)
        groups = (self.x.shape[-1] or 0) // depth
        if self.x.dtype == "float32" or filters // groups % 2:
            return False
        is_small = max(depth, filters) <= 64 and max(self.window.strides) == 1
        is_forced = _is_all_ours(self.program.target, self.window)
        return is_small or is_forced or min(depth, filters) <= _NARROW

    def _slide(self, name: str, results: dict[str, Value], **arguments: Any) -> dict[str, Value]:
        arguments |= self.source.prologue() | {"x": self.pixels, "weight": self.weight}
        if self.slides is not self.window and self.window.size[-1] % 2:
            arguments["halved_tap"] = True
        return self.program.multiply(name, results, **arguments, window=self.slides)

    def forward(self) -> None:
        self._slide("Convolve", {"out": self.y})

    def measure(self, **norm: Any) -> Value:
        return self._slide("Convolve", {"out": self.y, "norm": table_for(self.y)}, **norm)["norm"]

    def normalize(self, **operands: Any) -> Value:
        """Does `Normalize` on the convolution's output, without writing `y`."""
        return self._slide("ConvolveNormalize", {"out": self.y.like()}, **operands)["out"]

    def backward(self, grad: Value, **norm: Any) -> Backflow:
        grad_y = grad.like() if norm else grad
        source = {f"y_{name}": x for name, x in norm.items() if x and name != "y"}
        source |= {"y": self.y} if norm.get("y") else {}
        source |= {"grad": grad, "weight": self.kernel}
        backend = super().backward(grad_y)

        def to_input(like: Value) -> Gradient:
            byproducts = {"grad_y": grad_y} if norm else {}
            return Gradient(self.program, like, source, window=self.window, byproducts=byproducts)

        def to_kernel(_: Value) -> dict[Value, Value]:
            found = self._slide(
                "ConvolveWeightGrad", {"grad_weight": self.weight.like()}, grad=grad_y
            )
            return {self.conv.kernel: self._as_kernel(found["grad_weight"])}

        return Backflow(
            backend.to_input if self.is_stem else to_input,
            backend.to_kernel if self.reads_activated else to_kernel,
        )

    def _as_kernel(self, weight: Value) -> Value:
        if weight.shape == self.kernel.shape:
            return weight
        if self.slides is not self.window:
            *size, length, channels, filters = (n or 0 for n in weight.shape)
            weight = self.program.reshape(weight, (*size, 2 * length, channels // 2, filters))
        return self.program.resized(weight, self.kernel.shape)
