"""Forward passes with their own backward pass, under JAX's transformations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_fused.native.adapter import Forward, Reference, Tensor


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "keras-fused's kernels have no forward-mode derivative. "
        'Trace this function inside `keras_fused.kernels("reference")`.'
    )


# Marks a tangent. Reverse mode transposes the mark away, so only forward mode ever runs it.
_mark = Primitive("keras_fused_reverse_only")
_mark.def_abstract_eval(lambda tangent: tangent)
_mark.def_impl(_refuse)
mlir.register_lowering(_mark, _refuse)
ad.deflinear2(_mark, lambda cotangent, _: [cotangent])
batching.defvectorized(_mark)


@jax.custom_jvp
def reverse_only(x: Tensor) -> Tensor:
    """Returns `x`. Forward mode then names its cure, which a `jax.custom_vjp` would not."""
    return x


reverse_only.defjvp(lambda primals, tangents: (primals[0], _mark.bind(tangents[0])))


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Tensor]:
    return list(jax.vjp(function, *inputs)[1](upstream))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _derived_as(reference: Callable[..., Any], outputs: Any, inputs: tuple[Tensor, ...]) -> Any:
    return outputs


@_derived_as.defjvp
def _derive(reference: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _derived_as(reference, *primals), jax.jvp(reference, primals[1], tangents[1])[1]


def with_gradient_of(reference: Reference, inputs: Sequence[Tensor], compute: Any) -> list[Tensor]:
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


def custom_gradient(forward: Forward, reference: Reference, inputs: Sequence[Tensor]) -> Any:
    def output_of(*tensors: Tensor) -> Tensor:
        return reference(*tensors)[0]

    @jax.custom_vjp
    def run(*tensors: Tensor) -> tuple[Tensor, Any]:
        output, _, side = forward(*tensors)
        return output, side

    def run_forward(*tensors: Tensor) -> tuple[Any, Any]:
        output, backward, side = forward(*jax.lax.stop_gradient(tensors))
        kept = _with_residuals(backward, output)
        return (_derived_as(output_of, output, tensors), side), (kept, tensors)

    def run_backward(residuals: Any, grads: tuple[Tensor, Any]) -> tuple[Tensor, ...]:
        backward, tensors = residuals
        found = with_gradient_of(
            lambda g, *primals: vjp(output_of, primals, g),
            [grads[0], *tensors],
            lambda g, *_: backward(g),
        )
        return tuple(found)

    run.defvjp(run_forward, run_backward)
    output, side = run(*map(reverse_only, inputs))
    return output, jax.lax.stop_gradient(side)
