"""Tries an op on the meta device, once for each form of its arguments, to see what it gives."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from keras_fused.native.torch import kinds
from keras_fused.native.torch.placeholders import Form
from keras_fused.native.torch.strides import faking

_KEPT_CALLS = 1 << 13
_CONSTANTS = (numbers.Number, str, torch.dtype, type(None), type(Ellipsis))
# The functions of any other module may do more than to call ATen's ops. `None` is a tensor's.
_MODULES = {None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional"}
_MODULES |= {"torch._C._nn", "torch._C._special"}


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies a function to the leaves of an op's arguments."""
    if type(x) is dict:
        return {key: mapped(function, each) for key, each in x.items()} if x else {}
    if isinstance(x, (tuple, list)) and type(x) is not torch.Size:
        found = [mapped(function, each) for each in x]
        return tuple(found) if isinstance(x, tuple) else found
    return function(x)


def _key(x: Any) -> Any:
    """Raises `TypeError` for an argument that could change before the op runs."""
    if isinstance(x, torch.Tensor):
        return Form(x.shape, x.stride(), x.dtype, x.requires_grad)
    if isinstance(x, tuple | list):
        return list if isinstance(x, list) else tuple, *map(_key, x)
    if isinstance(x, slice):
        return slice, *map(_key, (x.start, x.stop, x.step))
    if not isinstance(x, _CONSTANTS):
        raise TypeError
    return type(x), x


def key_of(function: Any, args: Any, kwargs: Any) -> Any:
    """Returns a call with forms in the place of its tensors, unless it is sure not to be pure."""
    if function not in kinds.PURE and getattr(function, "__module__", None) not in _MODULES:
        return None
    try:
        return function, _key(args), tuple(kwargs), _key([*kwargs.values()])
    except TypeError:
        return None


def forms_of(key: Any, device: torch.device) -> Any:
    """Returns the form of each result of a call, in a tuple if there are several, or else `None`.

    An op has none unless it is pure, and may therefore be deferred.
    """
    return key and _inferred(*key, device, torch.is_grad_enabled())


@functools.lru_cache(_KEPT_CALLS)
def _inferred(
    function: Any, args: Any, names: Any, values: Any, device: torch.device, has_grad: bool
) -> Any:
    operands: list[torch.Tensor] = []

    def call_on(place: Any) -> Callable[[], Any]:
        given, keywords = (_argument(key, place, operands) for key in (args, values))
        return functools.partial(function, *given, **dict(zip(names, keywords, strict=True)))

    call = call_on("meta")
    try:
        with _Effects() as effects:
            found = call()
    except Exception:  # which the real op then raises, unless it is for want of the elements
        return None
    results = found if isinstance(found, tuple) else [found]
    if not (results and all(isinstance(y, torch.Tensor) and y.is_meta for y in results)):
        return None
    if function not in kinds.PURE:
        is_view = any(torch._C._is_alias_of(x, y) for x in operands for y in results)
        # An index that is out of range must raise its error where the code expects it.
        has_index = any(not (x.is_floating_point() or x.dtype is torch.bool) for x in operands)
        if effects.found or is_view or has_index or any(y.is_sparse for y in results):
            return None
    if any(x._version for x in operands if not x.is_inference()):
        return None
    if effects.convolves or function is functional.scaled_dot_product_attention:
        with faking():
            found = call_on(device)()
    return type(found)(list(map(_key, found))) if isinstance(found, tuple) else _key(found)


def _argument(key: Any, device: Any, made: list[torch.Tensor]) -> Any:
    """Undoes `_key`, and adds each new tensor to a list."""
    if isinstance(key, Form):
        made.append(x := torch.empty_strided(*key[:2], dtype=key.dtype, device=device))
        return x.requires_grad_(key.requires_grad)
    kind, *parts = key
    if kind not in (slice, tuple, list):
        return parts[0]
    parts = [_argument(part, device, made) for part in parts]
    return slice(*parts) if kind is slice else kind(parts)


class _Effects(TorchDispatchMode):
    """Notes whether any op draws, checks its operands' elements, or may change an operand."""

    found = convolves = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in op.tags
        # A batch norm moves its statistics, although its schema does not say so.
        writes = op._schema.is_mutable or "batch_norm" in op.name()
        self.found |= draws or writes or not op._schema.returns
        self.convolves |= "convolution" in op.name()
        return op(*args, **kwargs or {})
