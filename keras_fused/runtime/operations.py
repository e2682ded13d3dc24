"""What a plan calls besides kernels: small steps in `keras.ops`, which XLA merges freely."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_fused import arguments, native
from keras_fused.ir.nodes import Dropout, Node
from keras_fused.ir.settings import DROPPED, RELU, Function, Window
from keras_fused.native import Tensor
from keras_fused.runtime import attention, draws, interpolation, reference
from keras_fused.runtime.windows import convolve_as

cast, reshape, transpose, conv = ops.cast, ops.reshape, ops.transpose, convolve_as
seed_operand, adapted = draws.seed_operand, reference.adapted
lengths, visible, sum_to = attention.lengths, attention.visible, attention.sum_to
angle_grads = attention.angle_grads
bilinear, bilinear_grad = interpolation.bilinear, interpolation.bilinear_grad


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def multiply(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def vjp(grad: Tensor, of: str, varied: Sequence[str], **given: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of some operands of another function here, by autodiff."""

    def forward(*tensors: Tensor) -> Tensor:
        return globals()[of](**given | dict(zip(varied, tensors, strict=True)))

    return tuple(native.backend().vjp(forward, [given[name] for name in varied], grad))


def first(x: Tensor) -> Tensor:
    return x[0]


def outline(like: Tensor) -> Tensor:
    return like[..., :0]


def split_columns(x: Tensor, bounds: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(x[..., start:stop] for start, stop in itertools.pairwise([0, *bounds, None]))


def unstack(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(ops.unstack(x))


def batch_totals(x: Tensor) -> tuple[Tensor, ...]:
    return unstack(ops.sum(x, 1))


def pad(x: Tensor, zeros: Sequence[tuple[int, int]], fill: int = 0) -> Tensor:
    return ops.pad(x, zeros, constant_values=fill)


def trim(x: Tensor, added: Sequence[int]) -> Tensor:
    return x[tuple(slice(count or None) for count in added)]


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    return x[..., start:stop]


def subsample(x: Tensor, strides: Sequence[int]) -> Tensor:
    return x[:, *(slice(None, None, stride) for stride in strides)]


def spread(grad: Tensor, like: Tensor, strides: Sequence[int]) -> Tensor:
    return native.backend().vjp(lambda x: subsample(x, strides), [like], grad)[0]


def term_kernel(x: Tensor, start: int, stop: int, cells: Sequence[int] = ()) -> Tensor:
    """Returns some input channels of a kernel.

    With `cells`, it is that of the transposed convolution which equals upsampling and convolving.
    """
    x = x[..., start:stop, :]
    for axis, count in enumerate(cells):
        x, zeros = ops.flip(x, axis), [(0, 0)] * len(x.shape)
        shifts = ([*zeros[:axis], (i, count - 1 - i), *zeros[axis + 1 :]] for i in range(count))
        x = functools.reduce(add, [pad(x, shift) for shift in shifts])
    return ops.swapaxes(x, -1, -2) if cells else x


def sum_taps(x: Tensor, taps: int, dilation: int, zeros: tuple[int, int]) -> Tensor:
    """Ends a convolution along the last axis of pixels. The channels hold each tap's products."""
    parts = ops.split(arguments.widen(_pad_row(x, zeros)), taps, -1)
    cuts = (slice(i * dilation, (i + 1 - taps) * dilation or None) for i in range(taps))
    terms = (part[..., cut, :] for part, cut in zip(parts, cuts, strict=True))
    return ops.cast(functools.reduce(add, terms), x.dtype)


def repeat_for_taps(grad: Tensor, taps: int, dilation: int, zeros: tuple[int, int]) -> Tensor:
    parts = [_pad_row(grad, (i * dilation, (taps - 1 - i) * dilation)) for i in range(taps)]
    return ops.concatenate(parts, -1)[..., zeros[0] : -zeros[1] or None, :]


def _pad_row(x: Tensor, zeros: tuple[int, int]) -> Tensor:
    return pad(x, [*[(0, 0)] * (len(x.shape) - 2), zeros, (0, 0)])


def conv_input_grad(grad: Tensor, like: Tensor, kernel: Tensor, **settings: Any) -> Tensor:
    return _conv_grad(grad, like, kernel, True, **settings)


def conv_kernel_grad(grad: Tensor, x: Tensor, kernel: Tensor, **settings: Any) -> Tensor:
    return _conv_grad(grad, x, kernel, False, **settings)


def _conv_grad(
    grad: Tensor, x: Tensor, kernel: Tensor, of_x: bool, window: Window, depthwise: bool, form: str
) -> Tensor:
    """Traces the forward convolution again, where a compiler then prunes it."""
    backend = native.backend()
    if window.transposed and not native.is_eager_backend():
        # It is a plain convolution's data gradient. JAX's own gradients of it are far slower.
        plain = window._replace(transposed=False)
        if of_x:
            return conv(grad, kernel, plain, False, "plain")
        return _conv_grad(x, grad, kernel, False, plain, False, "plain")
    is_direct = native.is_eager_backend() and form != "blocks" and not window.transposed
    if is_direct and 0 not in (*grad.shape, *x.shape):
        return backend.conv_grad(grad, x, kernel, window, depthwise, of_x)

    def find(grad: Tensor, varied: Tensor, fixed: Tensor) -> Tensor:
        def forward(varied: Tensor) -> Tensor:
            x, kernel = (varied, fixed) if of_x else (fixed, varied)
            return conv(x, kernel, window, depthwise, form)

        return backend.vjp(forward, [varied], grad)[0]

    # Keras compiles a grouped convolution by itself, which only XLA around it can then prune.
    compiles = form == "grouped" and not backend.compiling()
    operands = (x, kernel) if of_x else (kernel, x)
    return (backend.compiled(find) if compiles else find)(grad, *operands)


def floor(x: Tensor, like: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Lets a pool's padding win. The floor is 0 for each window that holds some, or else -inf."""
    padded = []
    for i in (0, 1):
        starts = ops.arange(ops.shape(x)[1 + i]) * window.strides[i] - window.zeros[i][0]
        padded.append((starts < 0) | (starts + window.size[i] > ops.shape(like)[1 + i]))
    least = ops.where(padded[0][:, None, None] | padded[1][:, None], 0.0, -math.inf)
    least = ops.cast(least, x.dtype)
    return ops.where(x <= least, least, x), least


def above(grad: Tensor, x: Tensor, floor: Tensor) -> Tensor:
    return ops.where(x <= floor, ops.zeros_like(grad), grad)


def side_by_side(**parts: Tensor) -> Tensor:
    return ops.concatenate(list(parts.values()), -1)


def biased(x: Tensor, function: Function, bias: Tensor = None) -> Tensor:
    """Spelled as in a stock layer, which XLA can merge into the convolution before it."""
    x = x if bias is None else x + ops.cast(bias, x.dtype)
    return ops.relu(x) if function == RELU else reference.activate(x, function)


def keep_mask(seed: Tensor, like: Tensor, node: Dropout, per_sample: bool) -> Tensor:
    """Returns what a dropout keeps, of each element or of each channel of each sample."""
    batch, *pixels = ops.shape(like)[:-1]
    keep = draws.kept(node, seed, shape := (batch, *pixels, node.input.shape[-1]))
    if per_sample:
        keep, shape = keep[:, *[0] * len(pixels)], (batch, shape[-1])
    return ops.cast(ops.broadcast_to(keep, shape), "uint8")


def excite(x: Tensor, nodes: Sequence[Node], **weights: Tensor) -> Tensor:
    """Runs the nodes between a `Mean` and a `Scale`, from the means to the excitation."""
    mean, *between, scale = nodes
    own = (weight for node in between for weight in node.weights)
    values = reference.Values(zip(own, weights.values(), strict=True))
    values[mean.output] = ops.reshape(ops.cast(x, mean.output.dtype), (-1, *mean.output.shape[1:]))
    for node in between:
        reference.compute(node, values)
    return ops.reshape(arguments.widen(values[scale.inputs[1]]), (-1, x.shape[-1]))


def spread_factors(like: Tensor, width: int, **factors: Tensor) -> Tensor:
    """Returns the product of some `Rescale` nodes' factors, for each channel of each sample."""
    product = functools.reduce(operator.mul, factors.values())
    rows = product[:, *[0] * (len(product.shape) - 2)] if len(product.shape) > 2 else product
    return ops.broadcast_to(rows, (ops.shape(like)[0], width))


def join(widths: Sequence[int], dtype: str, **parts: Tensor) -> Tensor:
    """Puts `part0`, `part1` and so on side by side. A missing one is zeros."""
    rows = next(iter(parts.values())).shape[:-1]
    given = ((parts.get(f"part{i}"), width) for i, width in enumerate(widths))
    filled = [ops.zeros((*rows, n), dtype) if x is None else ops.cast(x, dtype) for x, n in given]
    return ops.concatenate(filled, -1)


def regroup(x: Tensor, axes: int, sizes: Sequence[int]) -> Tensor:
    """Gives the last axes other sizes."""
    return ops.reshape(x, (*ops.shape(x)[:-axes], *sizes))


def drop_gates(x: Tensor, keep: Tensor) -> Tensor:
    """Applies an MLP's dropout before its activation. The gates are the first columns."""
    keep = ops.pad(
        keep, [*[(0, 0)] * (len(x.shape) - 1), (0, x.shape[-1] - keep.shape[-1])], constant_values=1
    )
    return ops.where(keep > 0, x, ops.cast(DROPPED, x.dtype))


def times(x: Tensor, factor: float) -> Tensor:
    return x * factor


def matmul(x: Tensor, matrix: Tensor, bias: Tensor = None, transposed: bool = False) -> Tensor:
    product = ops.matmul(x, ops.transpose(matrix) if transposed else matrix)
    return product if bias is None else product + ops.cast(bias, product.dtype)


def _rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def matmul_wgrad(x: Tensor, grad: Tensor) -> Tensor:
    return ops.matmul(ops.transpose(_rows(x)), _rows(grad))


def adapted_grad(
    x: Tensor, grad: Tensor, places: Sequence[tuple[int, float]], **factors: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of some pairs of LoRA's factors, without that of a whole kernel.

    `places` has each pair's scale, after the first of its layer's columns of `grad`.
    """

    def forward(*varied: Tensor) -> Tensor:
        ups = []
        for b, (before, scale) in zip(varied[1::2], places, strict=True):
            ups.append(pad(scale * b, [(0, 0), (before, grad.shape[-1] - before - b.shape[1])]))
        down, up = ops.concatenate(varied[::2], 1), ops.concatenate(ups, 0)
        return ops.matmul(ops.matmul(_rows(x), ops.cast(down, x.dtype)), ops.cast(up, x.dtype))

    return tuple(native.backend().vjp(forward, list(factors.values()), _rows(grad)))


def bias_grad(x: Tensor) -> Tensor:
    """A bias's gradient is a long sum, which a CPU would take in 16 bits."""
    return ops.sum(arguments.widen(_rows(x)), 0)


add_grads, pick = add, subsample
