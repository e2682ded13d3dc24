"""Infers the forms of an op's results on the meta device, once for each form of its arguments."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from keras_fused.native.torch.placeholders import Form

_KEPT_CALLS = 1 << 13
_CONSTANTS = (numbers.Number, str, torch.dtype, type(None), type(Ellipsis))


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies a function to the leaves of an op's arguments."""
    if type(x) is dict:
        return {key: mapped(function, each) for key, each in x.items()}
    if type(x) in (tuple, list):
        return type(x)([mapped(function, each) for each in x])
    return function(x)


def _key(x: Any) -> Any:
    """Raises `TypeError` for an argument that could change before the op runs."""
    if isinstance(x, torch.Tensor):
        return Form(x.shape, x.stride(), x.dtype)
    if isinstance(x, tuple | list):
        return list if isinstance(x, list) else tuple, *map(_key, x)
    if isinstance(x, slice):
        return slice, *map(_key, (x.start, x.stop, x.step))
    if not isinstance(x, _CONSTANTS):
        raise TypeError
    return type(x), x


def _argument(key: Any) -> Any:
    if isinstance(key, Form):
        return torch.empty_strided(*key[:2], dtype=key.dtype, device="meta")
    kind, *parts = key
    if kind is slice:
        return slice(*map(_argument, parts))
    return kind(map(_argument, parts)) if kind in (tuple, list) else parts[0]


def forms_of(function: Any, args: Any, kwargs: Any) -> Form | list[Form] | None:
    """Returns the form of a result or of each of several, or `None` if the op must run at once."""
    try:
        return _inferred(function, _key(args), tuple(kwargs), _key([*kwargs.values()]))
    except TypeError:
        return None


@functools.lru_cache(_KEPT_CALLS)
def _inferred(function: Any, args: Any, names: Any, values: Any) -> Form | list[Form] | None:
    try:
        found = function(*_argument(args), **dict(zip(names, _argument(values), strict=True)))
    except Exception:  # which the real op then raises, unless it is for want of the elements
        return None
    if type(found) is tuple and found:
        return list(map(_key, found))
    return _key(found) if isinstance(found, torch.Tensor) else None
