"""`jax.custom_vjp`, but with forward mode too.

A tangent is given by one linear primitive. Reverse mode transposes that into the backward function,
and never runs it. Forward mode runs it, as the transpose of the backward function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_fused.native.adapter import Tensor

# Takes the residuals, the outputs' gradients, and the places of the inputs that need a gradient.
# It returns those gradients. `None` stands for zeros, both ways.
Backward = Callable[[Any, list[Tensor], list[int]], list[Tensor]]

# Its operands are the residuals, the outputs and then the tangents.
_tangents = Primitive("keras_fused_tangents")
_tangents.multiple_results = True


def with_backward(
    run: Callable[..., tuple[list[Tensor], Any]],
    forward: Callable[..., tuple[list[Tensor], Any, Any]],
    backward: Backward,
    inputs: Sequence[Tensor],
) -> tuple[list[Tensor], Any]:
    """Returns `run(*inputs)`: some outputs, and side results that have no gradient.

    `forward` gives the same, and the residuals. It and `backward` must be differentiable.
    """

    def derive(primals: Any, tangents: Any) -> Any:
        outputs, side, residuals = forward(*primals)
        wanted = [i for i, each in enumerate(tangents) if not isinstance(each, SymbolicZero)]
        kept, structure = jax.tree.flatten(residuals)

        def transposed(kept: Sequence[Tensor], grads: list[Tensor]) -> list[Tensor]:
            return backward(structure.unflatten(kept), grads, wanted)

        operands = (*kept, *outputs, *(tangents[i] for i in wanted))
        found = _tangents.bind(*operands, backward=transposed, counts=(len(kept), len(outputs)))
        return (outputs, side), (list(found), jax.tree.map(_no_tangent, side))

    function = jax.custom_jvp(lambda *x: run(*x))
    function.defjvp(derive, symbolic_zeros=True)
    return function(*inputs)


def _no_tangent(x: Tensor) -> SymbolicZero:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def _parts(operands: Sequence[Any], counts: tuple[int, int]) -> tuple[Sequence[Any], ...]:
    kept, end = counts[0], sum(counts)
    return operands[:kept], operands[kept:end], operands[end:]


def _forward_mode(*operands: Tensor, backward: Any, counts: tuple[int, int]) -> list[Tensor]:
    kept, outputs, tangents = _parts(operands, counts)

    def dense(*grads: Tensor) -> list[Tensor]:
        pairs = zip(backward(kept, list(grads)), tangents, strict=True)
        return [jnp.zeros_like(like) if grad is None else grad for grad, like in pairs]

    return list(jax.vjp(dense, *map(jnp.zeros_like, outputs))[1](list(tangents)))


def _transpose(grads: Any, *operands: Any, backward: Any, counts: tuple[int, int]) -> list[Any]:
    kept, _, tangents = _parts(operands, counts)
    found = backward(kept, [None if type(grad) is ad.Zero else grad for grad in grads])
    pairs = zip(found, tangents, strict=True)
    return [None] * sum(counts) + [g if ad.is_undefined_primal(t) else None for g, t in pairs]


def _derive_again(primals: Any, tangents: Any, **settings: Any) -> Any:
    dense = [ad.instantiate_zeros(each) for each in tangents]
    return jax.jvp(functools.partial(_forward_mode, **settings), list(primals), dense)


def _batched(operands: Any, axes: Any, *, backward: Any, counts: tuple[int, int]) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    first = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return _tangents.bind(*first, backward=jax.vmap(backward), counts=counts), [0] * counts[1]


_tangents.def_abstract_eval(lambda *operands, counts, **_: list(_parts(operands, counts)[1]))
_tangents.def_impl(_forward_mode)
mlir.register_lowering(_tangents, mlir.lower_fun(_forward_mode, multiple_results=True))
ad.primitive_transposes[_tangents] = _transpose
ad.primitive_jvps[_tangents] = _derive_again
batching.primitive_batchers[_tangents] = _batched
