"""The end of a ShuffleNetV2 unit: a concatenation and a shuffle in one pass."""

from types import SimpleNamespace

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor


def concat_shuffle(x: Tensor, y: Tensor) -> Tensor:
    """Equals `shuffle_channel(concatenate([x, y], -1), 2)`, for equal channels-last shapes."""
    return native.call("ConcatShuffle", x=x, y=y)


@native.gradient_of("ConcatShuffle")
def _gradient(_: SimpleNamespace, grads: SimpleNamespace, __: set[str]) -> dict[str, Tensor]:
    return dict(zip("xy", native.call("ConcatShuffleGrad", grad=grads.out), strict=True))


@native.gradient_of("ConcatShuffleGrad")
def _second(op: SimpleNamespace, grads: SimpleNamespace, _: set[str]) -> dict[str, Tensor]:
    halves = (grads.grad_x, grads.grad_y)
    zeros = ops.zeros_like(op.grad[..., ::2])
    return {"grad": concat_shuffle(*(zeros if half is None else half for half in halves))}
