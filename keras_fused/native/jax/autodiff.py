"""Forward passes with their own backward pass, under JAX's transformations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from keras_fused.native.adapter import Forward, Reference, Tensor
from keras_fused.native.jax.linear import with_backward
from keras_fused.native.jax.sharding import varying_alike


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Tensor]:
    return list(jax.vjp(function, *inputs)[1](upstream))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _derived_as(reference: Callable[..., Any], outputs: Any, inputs: tuple[Tensor, ...]) -> Any:
    return outputs


@_derived_as.defjvp
def _derive(reference: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _derived_as(reference, *primals), jax.jvp(reference, primals[1], tangents[1])[1]


def with_gradient_of(reference: Reference, inputs: Sequence[Tensor], compute: Any) -> list[Tensor]:
    inputs = varying_alike(inputs)
    outputs = list(compute(*jax.lax.stop_gradient(inputs)))
    return _derived_as(lambda *x: list(reference(*x)), outputs, tuple(inputs))


def _with_residuals(backward: Callable[..., Any], like: Any) -> Any:
    """Makes the tensors that a backward pass closes over into residuals that JAX can see.

    Empty ones are made anew, since JAX 0.11 crashes on a `shard_map` that is handed one.
    """
    traced = jax.make_jaxpr(backward)(like)
    jaxpr, types = traced.jaxpr, [(x.shape, x.dtype) for x in traced.consts]

    def evaluate(kept: list[Tensor], grads: Any) -> Any:
        pairs = zip(kept, types, strict=True)
        constants = [jax.numpy.zeros(*kind) if x is None else x for x, kind in pairs]
        return jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(grads))

    return jax.tree_util.Partial(evaluate, [x if x.size else None for x in traced.consts])


def custom_gradient(
    forward: Forward, reference: Reference, inputs: Sequence[Tensor], hands_on: bool = False
) -> Any:
    def output_of(*tensors: Tensor) -> Tensor:
        return reference(*tensors)[0]

    def run(*tensors: Tensor) -> tuple[list[Tensor], Any]:
        outputs, _, side = forward(*tensors)
        return outputs, side

    def run_forward(*tensors: Tensor) -> tuple[list[Tensor], Any, Any]:
        outputs, backward, side = forward(*(primals := jax.lax.stop_gradient(tensors)))
        kept = _with_residuals(lambda grads: backward.gradients(grads, primals), outputs)
        return _derived_as(output_of, outputs, tensors), side, (kept, tensors, outputs)

    def run_backward(residuals: Any, grads: list[Tensor], wanted: list[int]) -> list[Tensor]:
        backward, tensors, outputs = residuals
        dense = [
            jax.numpy.zeros_like(y) if g is None else g for g, y in zip(grads, outputs, strict=True)
        ]
        found = with_gradient_of(
            lambda g, *primals: vjp(output_of, primals, g),
            [dense, *tensors],
            lambda g, *_: jax.lax.stop_gradient(backward)(g),
        )
        return [found[i] for i in wanted]

    outputs, side = with_backward(run, run_forward, run_backward, varying_alike(inputs))
    return outputs, jax.lax.stop_gradient(side)


@jax.custom_jvp
def _with_gradients_together(*inputs: Tensor) -> tuple[Tensor, ...]:
    """XLA could otherwise put off a weight's gradient, and hold what it is computed from."""
    return inputs


@functools.partial(_with_gradients_together.defjvp, symbolic_zeros=True)
def _together(primals: Any, tangents: Any) -> tuple[Any, Any]:
    varied = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}
    varied = jax.lax.optimization_barrier(varied)
    return primals, tuple(varied.get(i, x) for i, x in enumerate(tangents))


def checkpoint(function: Reference, inputs: Sequence[Tensor]) -> Any:
    outputs, side = jax.checkpoint(function)(*_with_gradients_together(*inputs))
    return outputs, jax.lax.stop_gradient(side)
