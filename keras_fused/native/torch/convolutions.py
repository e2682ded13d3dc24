"""PyTorch's convolution and its two gradients, on channels-last tensors."""

from collections.abc import Sequence

import torch

from keras_fused.ir.settings import Window
from keras_fused.native.adapter import Tensor


def padded_conv(x: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int]) -> Tensor:
    return torch.conv2d(x.movedim(-1, 1), _filters(kernel), None, strides, pads).movedim(1, -1)


def _filters(kernel: Tensor) -> Tensor:
    """Gives a kernel PyTorch's axes, and keeps its input channels last in memory."""
    return kernel.movedim(-1, 0).contiguous().movedim(-1, 1)


def conv_grad(
    grad: Tensor, x: Tensor, kernel: Tensor, window: Window, depthwise: bool, of_x: bool
) -> Tensor:
    """Returns the gradient of the input or the kernel. Autograd would convolve once more for it."""
    sizes = x.shape[1:-1]
    if set(window.size) == {1} and not depthwise and kernel.shape[-2] == x.shape[-1]:
        return _pointwise_grad(grad, x, kernel, window, of_x)
    filters = (kernel.reshape(*window.size, 1, -1) if depthwise else kernel).to(x.dtype)
    sides = [_sides(window, axis, size) for axis, size in enumerate(sizes)]
    if is_copied := any(before or after for _, before, after in sides):
        x = torch.nn.functional.pad(x, [0, 0, *(n for side in sides[::-1] for n in side[1:])])
    found = torch.ops.aten.convolution_backward(
        *(grad.movedim(-1, 1), x.movedim(-1, 1), _filters(filters), None, window.strides),
        *([side[0] for side in sides], window.dilation, False, [0] * len(sizes)),
        *(x.shape[-1] // filters.shape[-2], [of_x, not of_x, False]),
    )
    if not of_x:
        return found[1].movedim(1, -1).movedim(0, -1).reshape(kernel.shape).to(kernel.dtype)
    inner = (slice(side[1], side[1] + size) for side, size in zip(sides, sizes, strict=True))
    return found[0].movedim(1, -1)[:, *inner] if is_copied else found[0].movedim(1, -1)


def _pointwise_grad(grad: Tensor, x: Tensor, kernel: Tensor, window: Window, of_x: bool) -> Tensor:
    """It is a matrix product. With strides, oneDNN's convolution can write out of bounds."""
    reads, writes = [], []
    for axis, size in enumerate(x.shape[1:-1]):
        before, stride = window.pads(axis, size)[0], window.strides[axis]
        first = -(-before // stride)  # the first window that lies over no padding
        pixels = range(first * stride - before, size, stride)
        reads.append(slice(pixels.start, size, stride))
        writes.append(slice(first, first + len(pixels)))
    grad, part = grad[:, *writes], x[:, *reads]
    if not of_x:
        return (part.flatten(0, -2).T @ grad.flatten(0, -2)).reshape(kernel.shape).to(kernel.dtype)
    found = grad @ kernel.flatten(0, -2).T.to(x.dtype)
    if found.shape == x.shape:
        return found
    spread = x.new_zeros(x.shape)
    spread[:, *reads] = found
    return spread


def _sides(window: Window, axis: int, size: int) -> tuple[int, int, int]:
    """PyTorch pads both sides alike. Returns by how much, and what a copy must add on each."""
    before, after = window.pads(axis, size)
    windows = (size + 2 * before - window.spans[axis]) // window.strides[axis] + 1
    both = before if windows == window.positions(axis, size) else min(before, after)
    return both, before - both, max(after - both, 0)
