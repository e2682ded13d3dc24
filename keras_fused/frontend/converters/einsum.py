"""The converter of an `EinsumDense` that is a `Dense` between two reshapes."""

import math
import re

import keras
from keras import ops

from keras_fused.frontend import stock
from keras_fused.frontend.converters.table import Use, converter, refuse
from keras_fused.ir.nodes import Bias, Lora, Value
from keras_fused.ir.settings import Window
from keras_fused.native import Tensor
from keras_fused.runtime import Computation

_LONE = "it is a lone matrix product, which the backend computes as fast"


@converter("EinsumDense", "equation output_shape bias_axes activation lora_rank lora_alpha")
def _einsum_dense(c: Computation, use: Use) -> Value:
    """It must turn the last axes into new ones, as "abc,cde->abde" and "btnh,nhd->btd" do."""
    op, function = use.op, stock.known_activation(use.op.activation)
    if function is None or isinstance(op.activation, keras.Layer):
        refuse("it has an activation of its own")
    kernel = next(w for w in op.weights if w.name == "kernel")  # with LoRA, `op.kernel` is a sum
    summed, letters, new = _letters(op.equation, op.bias_axes or "")
    order = [letters.index(letter) for letter in summed + new]
    sizes, rows = [kernel.shape[axis] for axis in order], len(use.x.shape) - len(summed)
    if list(use.x.shape[rows:]) != sizes[: len(summed)] or rows < 1 or 0 in sizes:
        refuse(_LONE)
    depth, shape = math.prod(sizes[: len(summed)]), sizes[len(summed) :]
    x, width = c.reshape(use.x, rows, [depth]), math.prod(shape)

    def matrix(name: str, source: Tensor, columns: int) -> Value:
        weight = c.weight(name, source, x, (depth, columns))
        if order != sorted(order):
            c.views[weight] = lambda tensor: ops.reshape(ops.transpose(tensor, order), weight.shape)
        return weight

    lora = None
    if op.lora_enabled:
        if letters[-1] != new[-1] or x.dtype == "float64":
            refuse("it uses LoRA")
        # Each head has its own first factor, and all share the second.
        heads, rank = width // shape[-1], op.lora_rank
        b = c.weight("lora_kernel_b", op.lora_kernel_b, x, (heads * rank, width))
        c.views[b] = lambda tensor: _block_diagonal(tensor, heads)
        lora = Lora(
            matrix("lora_kernel_a", op.lora_kernel_a, heads * rank), b, float(op.lora_alpha / rank)
        )
    is_frozen = not (op.trainable or lora)
    y = c.conv(x, rows, matrix("kernel", kernel, width), Window(), frozen=is_frozen, lora=lora)
    if op.bias is not None:
        bias = c.weight("bias", op.bias, y, [width])
        if math.prod(op.bias.shape) != width:
            c.views[bias] = lambda tensor: ops.reshape(ops.broadcast_to(tensor, shape), [width])
        y = c.pointwise(Bias, y, axis=rows, bias=bias)
    return c.reshape(stock.activate(c, function, y), rows, shape)


def _letters(equation: str, bias_axes: str) -> tuple[str, str, str]:
    """Returns the letters of the summed axes, of the kernel's, and of the new ones."""
    found = re.fullmatch(
        r"(\.\.\.[a-zA-Z]*|[a-zA-Z]+)([a-zA-Z]+),([a-zA-Z]+)->\1([a-zA-Z]+)", equation
    )
    kept, summed, letters, new = found.groups() if found else refuse(_LONE)
    every = kept.lstrip(".") + summed + new
    fits = sorted(letters) == sorted(summed + new) and set(bias_axes) <= set(new)
    return (summed, letters, new) if fits and len(set(every)) == len(every) else refuse(_LONE)


def _block_diagonal(block: Tensor, count: int) -> Tensor:
    rows, columns = block.shape
    blocks = ops.eye(count, dtype=block.dtype)[:, None, :, None] * block[:, None]
    return ops.reshape(blocks, (count * rows, count * columns))
