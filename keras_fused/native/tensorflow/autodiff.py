"""Forward passes with their own backward pass, under TensorFlow's tapes."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.framework.ops import gradient_registry

from keras_fused.native.adapter import Forward, Reference, Tensor


def vjp(
    function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any, unconnected: str = "zero"
) -> list[Tensor]:
    # The copies keep apart two inputs that are one tensor, or of which one stems from the other.
    copies = [tf.identity(tensor) for tensor in inputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(varied := [x for x in copies if x.dtype.is_floating])
        outputs = function(*copies)
    grads = iter(tape.gradient(outputs, varied, upstream, unconnected))
    masks = (
        tf.zeros_like(x) if unconnected == "zero" else None
        for x in copies
        if not x.dtype.is_floating
    )
    return [next(grads if x.dtype.is_floating else masks) for x in copies]


def in_forward_mode(inputs: Sequence[Tensor]) -> bool:
    """Forward mode gives zeros for a `tf.custom_gradient`, so it gets the reference."""
    return bool(pack_tangents(list(inputs))[1])


def _run(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Calls a function that returns its outputs and their backward function.

    In a graph, TensorFlow would register that for the life of the process, and with it keep the
    whole graph. So the graph holds it instead, and the registry only a weak reference.
    """
    outputs = tf.custom_gradient(function)(*inputs)
    if not tf.executing_eagerly():
        op, registry = outputs[0].op, gradient_registry._registry
        name = op.get_attr("_gradient_op_type").decode()
        backward = registry[name]["type"]
        op.graph.add_to_collection("keras_fused_gradients", backward)
        registry[name]["type"] = weakref.proxy(backward)
        weakref.finalize(backward, registry.pop, name, None)
    return outputs


def with_gradient_of(reference: Reference, inputs: Sequence[Tensor], compute: Any) -> list[Tensor]:
    if in_forward_mode(inputs):
        return reference(*inputs)

    def run(*tensors: Tensor) -> Any:
        def backward(*upstream: Tensor) -> list[Tensor]:
            pairs = zip(upstream, outputs, strict=True)
            return vjp(reference, tensors, [tf.zeros_like(y) if g is None else g for g, y in pairs])

        outputs = list(map(_in_this_graph, compute(*tensors)))
        return outputs, backward

    return _run(run, inputs)


def _in_this_graph(x: Tensor) -> Tensor:
    """A backward pass may hand on a tensor of the forward pass, which can be in another graph."""
    is_here = (
        tf.executing_eagerly() or getattr(x, "graph", None) is tf.compat.v1.get_default_graph()
    )
    return x if is_here else tf.identity(x)


def custom_gradient(
    forward: Forward, reference: Reference, inputs: Sequence[Tensor], hands_on: bool = False
) -> Any:
    """TensorFlow gives zeros for an output that no gradient reaches, where stock layers get none.

    The difference shows in an optimizer, which decays a weight whose gradient is zero. So if there
    are several outputs, a marker on each that has weights notes whether a gradient came.
    """
    if in_forward_mode(inputs):
        return reference(*inputs)
    side, arrivals = [], set[int]()

    def marked(index: int, x: Tensor) -> Tensor:
        def note(grad: Tensor) -> Tensor:
            arrivals.add(index)
            return grad

        return _run(lambda x: ([x], note), [x])[0]

    def some(reached: list[int], *tensors: Tensor) -> list[Tensor]:
        # A tape never frees a gradient that it gives to two inputs, so each gets one of its own.
        outputs = reference(*(x * 1 if x.dtype.is_floating else x for x in tensors))[0]
        return [outputs[i] for i in reached]

    def run(*tensors: Tensor) -> Any:
        outputs, backward, extras = forward(*tensors)
        side.append(extras)
        count = len(outputs)

        def differentiable_backward(*upstream: Tensor) -> list[Tensor]:
            grads = list(map(tf.convert_to_tensor, upstream))
            reached = sorted(arrivals | ({count - 1} if hands_on or count == 1 else set()))
            arrivals.clear()
            if len(reached) < count:
                only = functools.partial(some, reached)
                return vjp(only, tensors, [grads[i] for i in reached], "none")
            return with_gradient_of(
                lambda *given: vjp(lambda *x: reference(*x)[0], given[count:], list(given[:count])),
                [*grads, *tensors],
                lambda *given: backward(given[:count]),
            )

        return outputs, differentiable_backward

    outputs = _run(run, inputs)
    count = len(outputs) - hands_on if len(outputs) > 1 else 0
    return [*map(marked, range(count), outputs), *outputs[count:]], side[0]
