"""Forward passes with their own backward pass, under TensorFlow's tapes."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.framework.ops import gradient_registry

from keras_fused.native.adapter import Forward, Reference, Tensor, backend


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


class _Arrivals:
    """Notes which of a function's outputs a gradient reaches. `hands_on` is as in `Region`.

    TensorFlow gives zeros for any other, where stock layers get none. The difference shows in an
    optimizer, which decays a weight whose gradient is zero.
    """

    def __init__(self) -> None:
        self._indices: set[int] = set()

    def marked(self, outputs: Sequence[Tensor], hands_on: bool = False) -> list[Tensor]:
        count = len(outputs) - hands_on if len(outputs) > 1 else 0
        return [*map(self._marked, range(count), outputs), *outputs[count:]]

    def _marked(self, index: int, x: Tensor) -> Tensor:
        def note(grad: Tensor) -> Tensor:
            self._indices.add(index)
            return grad

        return _run(lambda x: ([x], note), [x])[0]

    def take(self, count: int, hands_on: bool = False) -> list[int]:
        """Returns the indices that this backward pass has reached."""
        reached = sorted(self._indices | ({count - 1} if hands_on or count == 1 else set()))
        self._indices.clear()
        return reached


def custom_gradient(
    forward: Forward, reference: Reference, inputs: Sequence[Tensor], hands_on: bool = False
) -> Any:
    if in_forward_mode(inputs):
        return reference(*inputs)
    side, arrivals = [], _Arrivals()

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
            reached = arrivals.take(count, hands_on)
            if len(reached) < count:
                only = functools.partial(some, reached)
                return vjp(only, tensors, [grads[i] for i in reached], "none")
            return with_gradient_of(
                lambda *given: vjp(lambda *x: reference(*x)[0], given[count:], list(given[:count])),
                [*grads, *tensors],
                lambda *given: backward.gradients(given[:count], tensors),
            )

        return outputs, differentiable_backward

    return arrivals.marked(_run(run, inputs), hands_on), side[0]


def checkpoint(function: Reference, inputs: Sequence[Tensor]) -> Any:
    if not inputs or in_forward_mode(inputs):
        return function(*inputs)
    side, arrivals = [], _Arrivals()

    def run(*tensors: Tensor) -> Any:
        def backward(*upstream: Tensor) -> list[Tensor]:
            reached = arrivals.take(len(upstream))

            def again(*given: Tensor) -> list[Tensor]:
                outputs = function(*given)[0]
                return [outputs[i] for i in reached]

            grads = [tf.convert_to_tensor(upstream[i]) for i in reached]
            found = vjp(again, *_together(tensors, grads), "none")
            # XLA could otherwise put off a weight's gradient, and hold what it is computed from.
            return _barrier(found) if backend().compiling() else found

        with record.stop_recording():
            outputs, extras = function(*tensors)
        side.append(extras)
        return outputs, backward

    return arrivals.marked(_run(run, inputs)), side[0]


def _barrier(grads: Sequence[Tensor | None]) -> list[Tensor]:
    dense = [x for x in grads if isinstance(x, tf.Tensor)]
    found = iter(xla.optimization_barrier(*dense) if dense else ())
    return [next(found) if isinstance(x, tf.Tensor) else x for x in grads]


def _together(
    inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Makes inputs wait for gradients, so that no compiler merges a second pass with the first.

    A scalar does not wait, since XLA may need it as a constant.
    """
    waiting = [x for x in inputs if x.shape.rank != 0]
    if backend().compiling():
        found = xla.optimization_barrier(*waiting, *grads)
        waiting, grads = found[: len(waiting)], found[len(waiting) :]
    else:
        with tf.control_dependencies(grads):
            waiting = list(map(tf.identity, waiting))
    later = iter(waiting)
    return [next(later) if x.shape.rank != 0 else x for x in inputs], list(grads)
