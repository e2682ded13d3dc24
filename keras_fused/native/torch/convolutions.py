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


def _sides(window: Window, axis: int, size: int) -> tuple[int, int, int]:
    """PyTorch pads both sides alike. Returns by how much, and what a copy must add on each."""
    before, after = window.pads(axis, size)
    windows = (size + 2 * before - window.spans[axis]) // window.strides[axis] + 1
    both = before if windows == window.positions(axis, size) else min(before, after)
    return both, before - both, max(after - both, 0)
