"""A tensor that is not computed yet, and that turns into a plain one when it is."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from keras_fused.native.adapter import Tensor


class Form(NamedTuple):
    """All that an op's result takes its own form from."""

    shape: Any
    strides: tuple[int, ...] | None
    dtype: torch.dtype
    requires_grad: bool


class Placeholder(torch.Tensor):
    """Has a tensor's form and no memory. Its var's `recorder` can compute it at any time."""

    _fused_var: Any  # a name that no attribute of the user's has

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, var: Any, form: Form, device: torch.device) -> "Placeholder":
        x = torch.Tensor._make_wrapper_subclass(
            cls, *form[:2], dtype=form.dtype, device=device, requires_grad=form.requires_grad
        )
        x._fused_var = var
        return x

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Sees the ops that the recorder did not: those of another thread or of compiled code."""

        def computed(x: "Placeholder") -> Tensor:
            recorder = x._fused_var.recorder
            if (x.requires_grad and recorder.modes.grad) or not recorder.is_open:
                x.refuse()
            recorder.flush()
            return x

        args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def refuse(self) -> NoReturn:
        name = self._fused_var.producer.scope.name or "the model"
        raise ValueError(
            f"A tensor of `{name}` is used where `fuse` cannot follow it: in another thread, in "
            "an extension, or after an error. Name that layer in `skip`."
        )

    def become(self, tensor: Tensor) -> None:
        """Takes a tensor's memory and its place in the autograd graph, and keeps its attributes."""
        alias = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
        torch._C._swap_tensor_impl(self, alias)
        self.__class__, alias.__class__ = torch.Tensor, Placeholder
        alias._fused_var = self._fused_var
        del self._fused_var
