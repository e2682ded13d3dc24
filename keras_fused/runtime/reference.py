"""Each node in plain `keras.ops`, for autodiff to differentiate."""

import math
from typing import Any

from keras import activations, ops

from keras_fused.arguments import move_axis, widen
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Node, Value
from keras_fused.ir.settings import Function
from keras_fused.native import Tensor
from keras_fused.runtime import attention, draws, interpolation, statistics, windows

# Any other activation of the kernels' table is the function of its name in `keras.activations`.
_SMOOTH = {
    "hard_silu": lambda z: z * ops.relu6(z + 3) / 6,
    "tanh_gelu": lambda z: ops.gelu(z, approximate=True),
    "sigmoid": ops.sigmoid,
}


class Values(dict[Value, Tensor]):
    """Tensors by value. As in the kernels, a bias, a batch norm and a sum pass on more bits."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.unrounded: dict[Value, Tensor] = {}

    def wide(self, x: Value) -> Tensor:
        return self.unrounded[x] if x in self.unrounded else widen(self[x])


def compute(node: Node, values: Values, split: bool = False) -> None:
    """Adds a node's outputs to the values. With `split`, the inputs are a shard of the batch."""
    if isinstance(node, nodes.Split):
        parts = ops.split(values[node.input], len(node.outputs), node.axis)
        values.update(zip(node.outputs, parts, strict=True))
        return
    if isinstance(node, nodes.Activation) and node.function.kind == "sigmoid":
        # Keras's losses look for the logits on this very tensor.
        values[node.output] = activations.sigmoid(values[node.input])
        return
    result = _result(node, values, split)
    if isinstance(node, nodes.Bias | nodes.Norm | nodes.GroupNorm | nodes.Add):
        values.unrounded[node.output] = result
    values[node.output] = ops.cast(result, node.output.dtype)


def _result(node: Node, values: Values, split: bool) -> Tensor:
    x = values[node.input]
    match node:
        case nodes.Conv() if not node.window.size:
            kernel = values[node.kernel]
            if lora := node.lora:
                kernel = adapted(kernel, values[lora.a], values[lora.b], lora.scale)
            return ops.matmul(x, ops.cast(kernel, x.dtype))
        case nodes.Conv(axis=axis):
            kernel = values[node.kernel]
            y = windows.convolve(move_axis(x, axis, -1), kernel, node.window, node.depthwise)
            return move_axis(y, -1, axis)
        case nodes.Pool(axis=axis):
            return move_axis(
                windows.pool(move_axis(x, axis, -1), node.window, node.average), -1, axis
            )
        case nodes.Mean(axis=axis):
            spatial = node.input.spatial_axes(axis)
            return ops.mean(widen(x), spatial, keepdims=len(node.output.shape) > 2)
        case nodes.Upsample(axis=axis):
            x = move_axis(x, axis, -1)
            for i, size in enumerate(node.sizes, 1):
                x = ops.repeat(x, size, i)
            return move_axis(x, -1, axis)
        case nodes.Bilinear(axis=axis):
            y = interpolation.bilinear(move_axis(x, axis, -1), node.sizes)
            return move_axis(y, -1, axis)
        case nodes.Dropout():
            keep = draws.kept(node, values[node.seed.pieces], ops.shape(x))
            return ops.where(keep, widen(x) / (1 - node.rate), ops.zeros_like(widen(x)))
        case nodes.Scale() | nodes.Offset():
            other = values[node.inputs[1]]
            other = other[:, *[None] * (len(x.shape) - len(other.shape))]
            return x * other if isinstance(node, nodes.Scale) else x + other
        case nodes.Rescale():
            return widen(x) * values[node.factor]
        case nodes.Shift():
            return widen(x) + node.amount
        case nodes.Pad(axis=axis):
            return move_axis(windows.pad(move_axis(x, axis, -1), node.zeros), -1, axis)
        case nodes.Bias(axis=axis):
            return move_axis(move_axis(widen(x), axis, -1) + values[node.bias], -1, axis)
        case nodes.Norm(axis=axis):
            y = _normalize(node, move_axis(values.wide(node.input), axis, -1), values, split)
            return move_axis(y, -1, axis)
        case nodes.GroupNorm(axis=axis):
            y = _normalize_groups(move_axis(widen(x), axis, -1), node.groups, node.epsilon)
            return move_axis(y * values[node.gamma] + values[node.beta], -1, axis)
        case nodes.LayerNorm():
            y = _standardize(widen(x), [-1], node.epsilon, node.centers) * values[node.gamma]
            return y + values[node.beta] if node.beta else y
        case nodes.Activation(alpha=Value() as alpha):
            z = values.wide(node.input)
            return ops.relu(z) - values[alpha] * ops.relu(-z)
        case nodes.Activation(seed=nodes.Seed(pieces, dtype)):
            return draws.rrelu(x, node.function, draws.seed_operand(values[pieces], dtype))
        case nodes.Activation():
            return activate(values.wide(node.input), node.function)
        case nodes.Add():
            return values.wide(node.input) + values.wide(node.inputs[1])
        case nodes.Multiply():
            return x * values[node.inputs[1]]
        case nodes.Concat():
            return ops.concatenate([values[each] for each in node.inputs], node.axis)
        case nodes.Shuffle():
            return shuffle(x, node.groups, node.axis)
        case nodes.Reshape():
            sizes = enumerate(node.output.shape)
            return ops.reshape(x, [ops.shape(x)[i] if n is None or i == 0 else n for i, n in sizes])
        case nodes.Rearrange():
            return _rearrange(node, x)
        case nodes.Rotary():
            cos, sin = (widen(values[each]) for each in node.inputs[1:])
            return widen(x) * cos + attention.rotated(widen(x)) * sin
        case nodes.Attention():
            seed = node.seed and values[node.seed.pieces]
            return attention.attend(node, [values[each] for each in node.inputs], seed, split)
        case nodes.Transpose():
            return ops.transpose(x, node.order)
        case nodes.Cast():
            return x
    raise TypeError(f"A {type(node).__name__} node has no reference. Received: `{node.name}`")


def _rearrange(node: nodes.Rearrange, x: Tensor) -> Tensor:
    sizes: list[Any] = list(node.sizes)
    for axis, size in zip(node.source, ops.shape(x), strict=True):
        if len(axis) == 1:  # whose size may be known only now
            sizes[axis[0]] = size
    before, after = (
        [each for axis in side for each in axis] for side in (node.source, node.target)
    )
    x = ops.reshape(x, [sizes[each] for each in before])
    x = ops.transpose(x, [before.index(each) for each in after])
    return ops.reshape(x, [math.prod(sizes[each] for each in axis) for axis in node.target])


def adapted(kernel: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns a kernel with LoRA's term."""
    return kernel + scale * ops.matmul(a, b)


def _normalize(norm: nodes.Norm, x: Tensor, values: Values, split: bool) -> Tensor:
    if norm.moments:
        found = [*statistics.moments(x), statistics.smallest_size(x)]
        if norm.synchronized or split:
            found = statistics.pooled(found[0], found[1], x, ops.zeros_like(found[0]))[:3]
        values.update(zip(norm.moments, found, strict=True))
    else:
        found = [ops.stop_gradient(values[each]) for each in norm.statistics]
    if norm.mode == "measure":
        return x
    mean, variance, *_ = found
    if norm.mode == "given":
        # Autodiff is to treat the given statistics as those of `x`.
        def follow(given: Tensor, taken: Tensor) -> Tensor:
            return ops.stop_gradient(given - taken) + taken

        mean = follow(mean, statistics.channel_mean(x))
        variance = follow(found[1] ** -2, statistics.channel_mean(ops.square(x - mean)))
    scale = ops.rsqrt(variance + norm.epsilon) * values[norm.gamma]
    return (x - mean) * scale + values[norm.beta]


def _standardize(x: Tensor, axes: list[int], epsilon: float, centers: bool = True) -> Tensor:
    x = x - ops.mean(x, axes, keepdims=True) if centers else x
    return x * ops.rsqrt(ops.mean(x * x, axes, keepdims=True) + epsilon)


def _normalize_groups(x: Tensor, groups: int, epsilon: float) -> Tensor:
    shape = ops.shape(x)
    grouped = ops.reshape(x, (*shape[:-1], groups, x.shape[-1] // groups))
    return ops.reshape(_standardize(grouped, [*range(1, len(shape) - 1), -1], epsilon), shape)


def activate(z: Tensor, function: Function) -> Tensor:
    """Applies an activation. NaN stays NaN."""
    if function.kind.endswith("clip"):
        low, high = (ops.zeros_like(z) + bound for bound in (function.slope, function.ceiling))
        return clip(z, low, high, gradient_at_bounds=function.kind == "clip")
    if function.kind == "mean_rrelu":
        return ops.where(z < 0, z * function.slope, z)
    if function.kind == "clipped_relu":
        return activations.relu(z, max_value=function.ceiling)
    if function.kind == "elu":
        return ops.elu(z, function.slope)
    if not function.is_rectifier:
        return (_SMOOTH.get(function.kind) or activations.get(function.kind))(z)
    if function.slope != 1:
        leaks = z < 0 if function.passes_zero else z <= 0
        z = ops.where(leaks, z * function.slope if function.slope else ops.zeros_like(z), z)
    if math.isfinite(function.ceiling):
        z = ops.where(z >= function.ceiling, ops.zeros_like(z) + function.ceiling, z)
    return z


def clip(x: Tensor, low: Tensor, high: Tensor, gradient_at_bounds: bool) -> Tensor:
    """Clips to bounds of which either may be `None`. NaN stays NaN."""
    if low is not None:
        x = ops.where(x < low if gradient_at_bounds else x <= low, low, x)
    if high is not None:
        x = ops.where(x > high if gradient_at_bounds else x >= high, high, x)
    return x


def shuffle(x: Tensor, groups: int, axis: int) -> Tensor:
    """Interleaves groups of channels."""
    shape = ops.shape(x)
    grouped = ops.reshape(x, (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))
    return ops.reshape(move_axis(grouped, axis, axis + 1), shape)
