"""A gated MLP whose activated tensor is not kept between the passes."""

from collections.abc import Callable

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import dtype_of, widen
from keras_fused.ops.swiglu import swiglu


def swiglu_feed_forward(x: Tensor, matrix: Tensor, down: Tensor, bias: Tensor = None) -> Tensor:
    """Computes `swiglu(x @ matrix + bias) @ down` with the kernels. All have one dtype."""

    def run(x: Tensor, weights: list[Tensor], _: bool) -> tuple[Tensor, None]:
        return native.backend().custom_gradient(_schedule, _reference, [x, *weights])

    return native.backend().per_shard(run, x, [matrix, down] + ([] if bias is None else [bias]))[0]


def _project(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return ops.matmul(x, matrix) if bias is None else ops.matmul(x, matrix) + bias


def _reference(x: Tensor, matrix: Tensor, down: Tensor, bias: Tensor = None) -> tuple[Tensor, None]:
    gate, value = ops.split(_project(x, matrix, bias), 2, -1)
    return ops.matmul(ops.silu(gate) * value, down), None


def _schedule(
    x: Tensor, matrix: Tensor, down: Tensor, bias: Tensor = None
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]], None]:
    multiplies = native.dense_kernels_serve(dtype_of(x), matrix.shape[0], *down.shape)
    if multiplies:
        activated, packed = native.call("FeedForwardGate", x=x, matrix=matrix, bias=bias)
    else:
        activated = swiglu(packed := _project(x, matrix, bias))

    def backward(grad: Tensor) -> list[Tensor]:
        source = {"grad": grad, "matrix": down} if multiplies else {"grad": _back(grad, down)}
        grad_packed, rebuilt = native.call("FeedForwardGateGrad", **source, packed=packed)
        grads = [_back(grad_packed, matrix), _outer(x, grad_packed), _outer(rebuilt, grad)]
        if bias is not None:
            grads.append(ops.cast(ops.sum(widen(_rows(grad_packed)), 0), bias.dtype))
        return grads

    return ops.matmul(activated, down), backward, None


def _rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def _back(grad: Tensor, matrix: Tensor) -> Tensor:
    return ops.matmul(grad, ops.transpose(matrix))


def _outer(x: Tensor, grad: Tensor) -> Tensor:
    return ops.matmul(ops.transpose(_rows(x)), _rows(grad))
