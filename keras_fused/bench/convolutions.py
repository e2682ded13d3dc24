"""The convolution that a kernel's call contains: its arithmetic, and the backend's time for it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import keras

from keras_fused import native
from keras_fused.bench import measure
from keras_fused.ir.settings import Shape, Window
from keras_fused.native import Tensor, search
from keras_fused.runtime import operations

Pass = Literal["output", "input", "kernel"]

_COPIES = 4  # in one compiled function, so that calling it costs little beside them


class Convolution(NamedTuple):
    """One of the three passes of a convolution."""

    result: Pass
    x: tuple[int, ...]
    kernel: tuple[int, ...]
    window: Window
    dtype: str

    @classmethod
    def of(
        cls, kernel: str, operands: search.Operands, attributes: dict[str, int]
    ) -> "Convolution | None":
        """Returns that of a call, without any second GEMM that is folded into it."""
        shapes = {name: tuple(shape) for name, (shape, _) in operands.items()}
        if "tile" not in attributes or kernel == "FoldStatistics":
            return None
        if "weight" not in shapes and kernel != "GemmWgrad":
            return None
        result: Pass = "kernel" if "Wgrad" in kernel else "input" if "grad" in shapes else "output"
        rows, dtype = operands.get("x") or operands["grad"]
        axes = range(len(rows) - 2)
        if "stride0" in attributes:
            strides, dilation, *zeros = (
                [attributes[f"{name}{i}"] for i in axes]
                for name in ("stride", "dilation", "before", "after")
            )
            padding = "same" if attributes["same"] else tuple(zip(*zeros, strict=True))
            window = Window.of(shapes["weight"][:-2], strides, padding, dilation)
            x = (*rows[:-1], attributes["x_width"] or rows[-1])
            window = window._replace(transposed=bool(attributes["transposed"]))
            return cls(result, x, shapes["weight"], window, dtype)
        matrix = shapes.get("weight") or (rows[-1], shapes["grad"][-1])
        window = Window.of([1 for _ in axes], 1, "valid")
        return cls(result, (*rows[:-1], matrix[0]), (*window.size, *matrix), window, dtype)

    @property
    def output(self) -> tuple[int, ...]:
        width = self.window.output_width(self.kernel, depthwise=False)
        return tuple(size or 0 for size in self.window.output_shape(self.x, width))

    @property
    def multiply_adds(self) -> int:
        positions = self.x if self.window.transposed else self.output
        return math.prod(positions[:-1]) * math.prod(self.kernel)

    def backend_ms(self) -> float:
        """Times the pass alone, with no batch norm, as XLA compiles it."""
        is_grouped = self.x[-1] != self.kernel[-2]
        is_plain = self.window.transposed or self.window.dilation != (1, 1) or is_grouped
        form: dict[str, Any] = {
            "window": self.window,
            "depthwise": False,
            "form": "plain" if is_plain else "even",
        }

        def run(x: Tensor, kernel: Tensor, grad: Tensor) -> Tensor:
            if self.result == "input":
                return operations.conv_input_grad(grad, x, kernel=kernel, **form)
            if self.result == "kernel":
                return operations.conv_kernel_grad(grad, x, kernel, **form)
            return operations.conv(x, kernel, **form)

        return _milliseconds(run, (self.x, self.kernel, self.output), self.dtype)


@functools.cache
def multiply_adds_per_ms(dtype: str) -> float:
    """Returns the rate of the backend's GEMM of two large matrices."""
    side = 4096
    return side**3 / _milliseconds(keras.ops.matmul, [(side, side)] * 2, dtype)


def _milliseconds(function: Callable[..., Tensor], shapes: Sequence[Shape], dtype: str) -> float:
    sets = [[keras.random.normal(s, dtype=dtype, seed=i) for s in shapes] for i in range(_COPIES)]
    step = functools.partial(native.backend().compiled(lambda x: [function(*s) for s in x]), sets)
    measure.seconds(step)
    return 1000 * min(measure.seconds(step, 10) for _ in range(2)) / (10 * _COPIES)
