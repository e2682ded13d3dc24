"""The backend's convolution and pools, on channels-last tensors that may be empty.

A convolution has several equal forms, of which the planner names the fastest.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_fused import native
from keras_fused.arguments import Pair, dtype_of
from keras_fused.ir.settings import Shape, Window
from keras_fused.native import Tensor
from keras_fused.native.adapter import BACKENDS


def pad(x: Tensor, zeros: Sequence[tuple[int, int]]) -> Tensor:
    return ops.pad(x, ((0, 0), *zeros, (0, 0))) if any(map(any, zeros)) else x


def _slide(function: Callable[..., Tensor], x: Tensor, window: Window, shape: Shape) -> Tensor:
    def run(x: Tensor) -> Tensor:
        padding = "same" if window.padding == "same" else "valid"
        slide, x = partial(function, strides=window.strides, padding=padding), pad(x, window.zeros)
        if not (window.transposed and native.is_eager_backend()):
            return slide(x, data_format="channels_last")
        # Keras would copy the channels to the front, where a view does.
        return ops.moveaxis(slide(ops.moveaxis(x, -1, 1), data_format="channels_first"), 1, -1)

    # An exported file must hold nothing but the op itself.
    is_guarded = keras.backend.backend() in BACKENDS and not native.backend().exporting()
    return native.backend().never_empty(run, x, shape) if is_guarded else run(x)


def convolve(x: Tensor, kernel: Tensor, window: Window, depthwise: bool = False) -> Tensor:
    """Convolves in the dtype of `x`."""
    shape = window.output_shape(x.shape, window.output_width(kernel.shape, depthwise))
    if 0 in shape and None not in shape:  # oneDNN would answer with the input's shape
        return ops.zeros(shape, x.dtype) * ops.sum(x) * ops.cast(ops.sum(kernel), x.dtype)
    plain = ops.conv_transpose if window.transposed else ops.conv
    function, kernel = ops.depthwise_conv if depthwise else plain, ops.cast(kernel, x.dtype)
    return _slide(partial(function, kernel=kernel, dilation_rate=window.dilation), x, window, shape)


def pool(x: Tensor, window: Window, average: bool) -> Tensor:
    shape = window.output_shape(x.shape, x.shape[-1])
    if 0 in shape and None not in shape:  # oneDNN would end the process
        return ops.reshape(x, shape)
    function = ops.average_pool if average else ops.max_pool
    return _slide(partial(function, pool_size=window.size), x, window, shape)


def convolve_as(x: Tensor, kernel: Tensor, window: Window, depthwise: bool, form: str) -> Tensor:
    """Equals `convolve`. The last three forms need a known height and width."""
    if form in ("plain", "grouped"):
        return convolve(x, kernel, window, depthwise)
    if form == "by group":
        return _group_by_group(x, kernel, window)
    if form == "gemm":
        return _as_gemm(x, kernel)
    shape = window.output_shape(x.shape, kernel.shape[3])
    pads = window.pads(0, x.shape[1]), window.pads(1, x.shape[2])
    if form == "blocks":
        return _over_blocks(x, kernel, pads, shape)
    return _evenly_padded(x, kernel, window.strides, pads, shape)


def _group_by_group(x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """On a CPU, Keras leaves a grouped convolution to XLA, which is far slower than oneDNN."""
    groups = x.shape[-1] // kernel.shape[-2]
    parts = zip(ops.split(x, groups, -1), ops.split(kernel, groups, -1), strict=True)
    return ops.concatenate([convolve(*part, window) for part in parts], -1)


def _as_gemm(x: Tensor, kernel: Tensor) -> Tensor:
    """oneDNN's convolution reorders its operands on every call, and its GEMM does not."""
    matrix = ops.cast(ops.reshape(kernel, kernel.shape[2:]), dtype_of(x))
    product = ops.matmul(ops.reshape(x, (-1, x.shape[-1])), matrix)
    return ops.reshape(product, (-1, *x.shape[1:3], matrix.shape[1]))


def _evenly_padded(
    x: Tensor, kernel: Tensor, strides: Sequence[int], pads: tuple[Pair, Pair], shape: Shape
) -> Tensor:
    """cuDNN pads both sides alike, and anything else costs a copy of the input in each pass.

    Whole strides of padding in front make the sides equal, and only add windows to cut off.
    """
    skips = [-(-max(pads[i][1] - pads[i][0], 0) // strides[i]) for i in (0, 1)]
    even = [pads[i][0] + skips[i] * strides[i] for i in (0, 1)]
    y = native.backend().padded_conv(x, ops.cast(kernel, dtype_of(x)), strides, even)
    return _window(y, skips, shape[1:3])


def _window(x: Tensor, corner: Sequence[int], size: Sequence[Any]) -> Tensor:
    if tuple(x.shape[1:3]) == tuple(size):
        return x
    return ops.slice(
        x, (0, *corner, 0), (-1 if x.shape[0] is None else x.shape[0], *size, x.shape[3])
    )


def _over_blocks(x: Tensor, kernel: Tensor, pads: tuple[Pair, Pair], shape: Shape) -> Tensor:
    """A stride-2 convolution of at most four channels, as a stride-1 one over blocks of pixels.

    Three channels fill no operand of a tensor core. A block is two rows by the columns of `pack`
    neighbouring windows, whose outputs lie side by side as its channels. Its zero weights take a
    NaN to those neighbours.
    """
    _, rows, columns, filters = (size or 0 for size in shape)
    pack = math.gcd(columns, 2 if dtype_of(x) == "float32" else 4)  # 128 bytes a block
    block, spare = (2, 2 * pack), (0, 4 - x.shape[-1])
    height, width = kernel.shape[:2]
    taps = (-(-height // 2), -(-(width + block[1] - 2) // block[1]))
    size = (2 * (rows + taps[0] - 1), block[1] * (columns // pack + taps[1] - 1))
    # A pixel that no window reads must not meet even a zero weight, since it may be NaN.
    read = [2 * (shape[1 + i] or 0) - 2 + kernel.shape[i] - pads[i][0] for i in (0, 1)]
    x = _window(x, (0, 0), [min(read[i], x.shape[1 + i]) for i in (0, 1)])
    zeros = [(pads[i][0], max(size[i] - x.shape[1 + i] - pads[i][0], 0)) for i in (0, 1)]
    x = ops.pad(x, ((0, 0), *zeros, spare))
    kernel = ops.transpose(kernel, (3, 0, 1, 2))
    sides = [(2 * i, taps[1] * block[1] - width - 2 * i) for i in range(pack)]
    shifted = [ops.pad(kernel, ((0, 0), (0, height % 2), side, spare)) for side in sides]
    kernel = ops.transpose(_to_blocks(ops.concatenate(shifted), block), (1, 2, 3, 0))
    blocks = _to_blocks(_window(x, (0, 0), size), block)
    y = convolve(blocks, kernel, Window.of(taps, 1, "valid"))
    return ops.reshape(y, (-1, rows, columns, filters))


def _to_blocks(x: Tensor, block: Pair) -> Tensor:
    rows, columns = x.shape[1] // block[0], x.shape[2] // block[1]
    x = ops.reshape(x, (-1, rows, block[0], columns, block[1] * x.shape[3]))
    x = ops.transpose(x, (0, 1, 3, 2, 4))
    return ops.reshape(x, (-1, rows, columns, block[0] * x.shape[4]))
