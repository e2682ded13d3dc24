"""Forward passes with their own backward pass, under PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras import tree
from torch.utils import checkpoint as checkpointing

from keras_fused.native.adapter import Forward, Reference, Tensor
from keras_fused.native.torch import modes, recorder


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Tensor]:
    if torch._C._are_functorch_transforms_active():  # which forbid `requires_grad_`
        return list(torch.func.vjp(function, *inputs)[1](upstream))
    found = _gradients(function, inputs, upstream, [x.is_floating_point() for x in inputs])
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def _gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """An input that is not wanted, or that no upstream gradient reaches, gets none."""
    again = _is_varied([*inputs, *(x for x in tree.flatten(upstream) if x is not None)])

    def copy(x: Tensor, is_wanted: bool) -> Tensor:
        """Keeps apart two inputs that are one tensor, or of which one stems from the other."""
        if again and x.requires_grad:
            return x.view_as(x)
        return (x.clone() if x.is_inference() else x.detach()).requires_grad_(is_wanted)

    with recorder.paused(), torch.inference_mode(False), torch.enable_grad():
        copies = list(map(copy, inputs, wanted))
        pairs = zip(tree.flatten(function(*copies)), tree.flatten(upstream), strict=True)
        reached = [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]
        if not (reached and any(wanted)):
            return [None] * len(inputs)
        outputs, grads = zip(*reached, strict=True)
        varied = [x for x, is_wanted in zip(copies, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(outputs, varied, grads, None, again, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _is_varied(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


class _Region(torch.autograd.Function):
    """Saves its inputs too, from which the reference gives the derivatives that kernels lack."""

    @staticmethod
    def forward(ctx: Any, functions: Any, side: list[Any], *inputs: Tensor) -> Any:
        forward, ctx.reference, ctx.hands_on = functions
        outputs, backward, extras = forward(*inputs)
        ctx.function = backward and backward.function
        ctx.save_for_backward(*inputs, *(backward.kept if backward else ()))
        ctx.set_materialize_grads(False)
        ctx.last = outputs[-1].shape, outputs[-1].dtype
        side.append(list(map(_detached, extras)))
        return tuple(y.detach().contiguous() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted, kept = ctx.needs_input_grad[2:], list(ctx.saved_tensors)
        inputs, kept = kept[: len(wanted)], kept[len(wanted) :]
        device, upstream = inputs[0].device, list(grads)
        # Zeros would give a weight a gradient where stock gives none, and an optimizer can tell.
        owed = grads[: len(grads) - ctx.hands_on]
        is_whole = ctx.function and not any(grad is None for grad in owed)
        with modes.on(device), torch.autocast(device.type, enabled=False):
            if torch.is_grad_enabled() or not is_whole or _are_batched(grads):
                found = _gradients(lambda *x: ctx.reference(*x)[0], inputs, upstream, wanted)
            else:
                if upstream[-1] is None:  # the residual stream, which nothing read
                    upstream[-1] = torch.zeros(ctx.last[0], dtype=ctx.last[1], device=device)
                ctx.maybe_clear_saved_tensors()  # so that each is freed after its last reader
                given = zip(ctx.function(kept, upstream, wanted), inputs, wanted, strict=True)
                found = [torch.zeros_like(x) if g is None and need else g for g, x, need in given]
        return None, None, *found


def _are_batched(grads: Sequence[Tensor]) -> bool:
    """A vectorized Jacobian hands over such gradients, which have no memory of their own."""
    return any(grad is not None and not torch._C._has_storage(grad) for grad in grads)


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) else x


def custom_gradient(
    forward: Forward, reference: Reference, inputs: Sequence[Tensor], hands_on: bool = False
) -> Any:
    with recorder.paused():
        if not _is_varied(inputs):
            outputs, _, extras = forward(*inputs)
            return [y.contiguous() for y in outputs], extras
        side: list[Any] = []
        outputs = _Region.apply((forward, reference, hands_on), side, *map(_steady, inputs))
    return list(outputs), side[0]


def _steady(x: Tensor) -> Tensor:
    """Copies what may be a moving statistic, since a later call changes that in place."""
    is_statistic = isinstance(x, torch.nn.Parameter) and not x.requires_grad and x.ndim == 1
    return x.clone() if is_statistic else x


def with_gradient_of(reference: Reference, inputs: Sequence[Tensor], compute: Any) -> list[Tensor]:
    def forward(*tensors: Tensor) -> Any:
        return compute(*tensors), None, ()

    return custom_gradient(forward, lambda *x: (list(reference(*x)), ()), inputs)[0]


def checkpoint(function: Reference, inputs: Sequence[Tensor]) -> Any:
    def on_device(*tensors: Tensor) -> Any:
        with recorder.paused(), modes.on(inputs[0].device):
            return function(*tensors)

    if not _is_varied(inputs):
        return function(*inputs)
    # Every draw in a segment is made from a seed among its inputs.
    outputs, side = checkpointing.checkpoint(
        on_device, *map(_steady, inputs), use_reentrant=False, preserve_rng_state=False
    )
    return outputs, list(map(_detached, side))
