"""Finds the linear head that gives a model's output, so that its loss need not hold the logits.

The head's own ops stay in a trace. If only the fused loss follows, the compiler drops them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from keras import ops

from keras_fused import arguments
from keras_fused.frontend.converters import examples
from keras_fused.frontend.converters.raw import scaling
from keras_fused.frontend.layer_call import DeferredCall, LayerCall
from keras_fused.ir.nodes import FLOATS
from keras_fused.ir.settings import Shape
from keras_fused.native import Tensor
from keras_fused.native.recording import Step, Var, made_by
from keras_fused.runtime.cross_entropy import MOST_CLASSES, OPERANDS, Head

# Fewer classes than these take too little memory to matter: for each token, and for each sample.
_FEWEST_CLASSES, _FEWEST_FOR_SAMPLES = 1024, 16384


class FoundHead(NamedTuple):
    """The product `step` multiplies `x`. Its logits may go through a cap, and then a softmax."""

    step: Step
    x: Var
    call: LayerCall | None
    bias: Var | None
    soft_cap: float
    has_softmax: bool

    def tensors(self, x: Tensor, training: bool) -> Head:
        """Returns its operands, given the final tensor of its input."""
        if self.call:
            kernel, bias = self.call.affine()
            is_frozen = not self.call.layer.trainable
        else:
            labels, is_frozen = self.step.settings["labels"], False
            kernel, bias = (
                self.step.operands[1].tensor,
                self.bias and ops.reshape(self.bias.tensor, [-1]),
            )
            kernel = kernel if labels[1][0] == labels[0][-1] else ops.transpose(kernel)
        trained = (frozenset({"x"}) if is_frozen else OPERANDS) if training else frozenset()
        return Head(
            arguments.cast(x, self.step.outputs[0].dtype), kernel, bias, self.soft_cap, trained
        )


def is_large(logits: Shape) -> bool:
    """Returns whether logits of this shape are worth a fused loss."""
    fewest = _FEWEST_CLASSES if len(logits) > 2 else _FEWEST_FOR_SAMPLES
    return len(logits) > 1 and fewest <= (logits[-1] or 0) < MOST_CLASSES


def find(y: Var, deferred: Mapping[Step, DeferredCall]) -> FoundHead | None:
    """Returns the head of a model's output, if it has one that is large."""
    if y.dtype not in FLOATS or not is_large(y.shape):
        return None
    y, soft_cap, bias = _past_views(y), 0.0, None
    softmax = next(examples.softmaxes(y.producer), None) if y.producer else None
    y = _past_views(softmax[1]) if softmax else y
    if (outer := y.producer and scaling(y.producer)) and (tanh := made_by(outer[0], "tanh")):
        inner = tanh.operands[0].producer and scaling(tanh.operands[0].producer)
        if not inner or abs(inner[1] * outer[1] - 1) > 1e-6:
            return None
        y, soft_cap = _past_views(inner[0]), outer[1]
    if add := made_by(y, "add") or made_by(y, "bias"):
        for product, other in add.orders if len(add.operands) == 2 else ():
            is_row = other.shape[-1:] == y.shape[-1:] and set(other.shape[:-1]) <= {1}
            if is_row and not other.is_tracked and product.shape == y.shape:
                y, bias = _past_views(product), other
    if not (step := y.producer):
        return None
    if isinstance(call := deferred.get(step), LayerCall):
        is_linear = call.is_affine and not bias
        return (
            FoundHead(step, step.inputs[0], call, None, soft_cap, bool(softmax))
            if is_linear
            else None
        )
    is_linear = bool(made_by(y, "matmul")) and _multiplies_rows(step)
    return (
        FoundHead(step, step.operands[0], None, bias, soft_cap, bool(softmax))
        if is_linear
        else None
    )


def _past_views(y: Var) -> Var:
    """Walks back over casts, and over reshapes that leave each row of logits whole."""
    while step := made_by(y, "cast") or made_by(y, "reshape"):
        if (x := step.operands[0]).dtype not in FLOATS or x.shape[-1:] != y.shape[-1:]:
            break
        y = x
    return y


def _multiplies_rows(product: Step) -> bool:
    """Returns whether it takes the last axis of an activation through a matrix of weights."""
    if not product.settings.get("labels"):
        return False
    (x, kernel), (own, weights, result) = product.operands, product.settings["labels"]
    is_weight = not kernel.is_tracked and len(weights) == 2 and None not in kernel.shape
    fits = (
        own[:-1] == result[:-1] and set(weights) == {own[-1], result[-1]} and own[-1] not in result
    )
    return is_weight and fits and len(set(own)) == len(own) and x.is_tracked
