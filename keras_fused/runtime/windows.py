"""The backend's convolution and max-pool, on channels-last tensors that may be empty."""

from collections.abc import Callable, Sequence

import keras
from keras import ops

from keras_fused import native
from keras_fused.ir.settings import Shape, Window, pads_nothing
from keras_fused.native import Tensor
from keras_fused.native.adapter import KERNEL_BACKENDS


def pad(x: Tensor, zeros: Sequence[tuple[int, int]]) -> Tensor:
    return x if pads_nothing(tuple(zeros)) else ops.pad(x, ((0, 0), *zeros, (0, 0)))


def _slide(
    function: Callable[[Tensor, str], Tensor], x: Tensor, window: Window, shape: Shape
) -> Tensor:
    def run(x: Tensor) -> Tensor:
        padding = window.padding
        return (
            function(x, padding) if isinstance(padding, str) else function(pad(x, padding), "valid")
        )

    # An exported file must hold nothing but the op itself.
    is_guarded = keras.backend.backend() in KERNEL_BACKENDS and not native.backend().exporting()
    return native.backend().never_empty(run, x, shape) if is_guarded else run(x)


def convolve(x: Tensor, kernel: Tensor, window: Window, depthwise: bool = False) -> Tensor:
    """Convolves in the dtype of `x`."""
    shape = window.output_shape(x.shape, kernel.shape[-1] * (kernel.shape[-2] if depthwise else 1))
    if 0 in shape and None not in shape:  # oneDNN would answer with the input's shape
        return ops.zeros(shape, x.dtype) * ops.sum(x) * ops.cast(ops.sum(kernel), x.dtype)
    function, kernel = ops.depthwise_conv if depthwise else ops.conv, ops.cast(kernel, x.dtype)

    def run(x: Tensor, padding: str) -> Tensor:
        return function(x, kernel, window.strides, padding, "channels_last", window.dilation)

    return _slide(run, x, window, shape)


def max_pool(x: Tensor, window: Window) -> Tensor:
    shape = window.output_shape(x.shape, x.shape[-1])
    if 0 in shape and None not in shape:  # oneDNN would end the process
        return ops.reshape(x, shape)

    def run(x: Tensor, padding: str) -> Tensor:
        return ops.max_pool(x, window.size, window.strides, padding, "channels_last")

    return _slide(run, x, window, shape)
