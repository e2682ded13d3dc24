"""A tensor that is not computed yet, and that turns into a plain one when it is."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._functorch import eager_transforms, utils, vmap
from torch.utils import checkpoint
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
            name = x._fused_var.producer.scope.name or "the model"
            if (
                x.requires_grad and x._fused_var.recorder.modes.grad
            ) or not x._fused_var.recorder.is_open:
                raise ValueError(
                    f"A tensor of `{name}` is used where `fuse` cannot follow it: in another "
                    "thread, in compiled code, or after an error. Name that layer in `skip`."
                )
            x._fused_var.recorder.flush()
            return x

        args, kwargs = tree_map_only(cls, computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def become(self, tensor: Tensor) -> None:
        """Takes a tensor's memory and its place in the autograd graph, and keeps its attributes."""
        alias = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
        torch._C._swap_tensor_impl(self, alias)
        self.__class__, alias.__class__ = torch.Tensor, Placeholder
        alias._fused_var = self._fused_var
        del self._fused_var


# These hand tensors to C++ without calling an op, so that no `TorchFunctionMode` hears of it.
# The first is called by `torch.autograd.Function.apply`.
_ENTRIES = [
    (utils, "unwrap_dead_wrappers"),
    (checkpoint, "_checkpoint_without_reentrant_generator"),
    (vmap, "vmap_increment_nesting"),
    (eager_transforms, "grad_increment_nesting"),
    (eager_transforms, "jvp_increment_nesting"),
]
_lock = threading.Lock()
_stock_entries: list[Any] = []  # one item for each block that guards, in any thread


@contextlib.contextmanager
def guarding(flush: Callable[[], None]) -> Iterator[None]:
    """Has `flush` called before a custom function, a checkpoint or a transform begins."""

    def guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def entry(*args: Any, **kwargs: Any) -> Any:
            flush()
            return stock(*args, **kwargs)

        return entry

    with _lock:
        _stock_entries.append((_stock_entries or [[getattr(*x) for x in _ENTRIES]])[0])
        for (owner, name), stock in zip(_ENTRIES, _stock_entries[0], strict=True):
            setattr(owner, name, guarded(stock))
    try:
        yield
    finally:
        with _lock:
            for (owner, name), stock in zip(_ENTRIES, _stock_entries.pop(), strict=True):
                if not _stock_entries:
                    setattr(owner, name, stock)
