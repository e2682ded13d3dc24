"""Finds what layers and other objects hold, to see which tensors outlive a call."""

import collections
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_fused.frontend import kinds

_CONTAINERS = (dict, list, set, collections.deque)
_DEEPEST = 8
_LONGEST = 10_000  # entries of one container that are looked at, from its end


def is_users(x: Any) -> bool:
    if isinstance(x, types.ModuleType | types.FunctionType | types.MethodType):
        return False
    return isinstance(x, types.SimpleNamespace) or not kinds.is_stock(type(x))


def containers(roots: Iterable[Any], enters: Callable[[Any], bool] = is_users) -> list[Any]:
    """Returns the containers near some roots, with the attributes of the objects that it enters."""
    found, seen, level = [], set(), list(roots)
    for _ in range(_DEEPEST):
        level, objects = [], level
        for x in objects:
            is_object = not isinstance(x, (*_CONTAINERS, tuple))
            if id(x) in seen or (is_object and not _has(x, enters)):
                continue
            seen.add(id(x))
            holder = vars(x) if is_object else x
            found += [holder] * (not isinstance(holder, tuple))
            level += [each for _, each in _entries(holder)]
    return found


def _has(x: Any, enters: Callable[[Any], bool]) -> bool:
    return type(x).__dictoffset__ != 0 and not isinstance(x, type) and enters(x)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, set):
        return []
    if isinstance(container, dict):
        return list(itertools.islice(reversed(container.items()), _LONGEST))
    start = max(len(container) - _LONGEST, 0)
    return [(i, container[i]) for i in range(start, len(container))]


def contents(holders: Iterable[Any]) -> Iterator[Any]:
    """Yields what some containers hold, and what the tuples in them do."""
    for holder in holders:
        for _, x in _entries(holder):
            yield from contents([x]) if isinstance(x, tuple) else [x]


def replace(holders: Iterable[Any], replacements: dict[int, Any]) -> None:
    """Replaces objects, by their ids, in some containers and in the tuples that those hold."""
    for holder in holders:
        for key, x in _entries(holder):
            if (new := _replaced(x, replacements)) is not x:
                holder[key] = new


def _replaced(x: Any, replacements: dict[int, Any]) -> Any:
    if not isinstance(x, tuple):
        return replacements.get(id(x), x)
    new = [_replaced(each, replacements) for each in x]
    return x if all(a is b for a, b in zip(new, x, strict=True)) else tuple.__new__(type(x), new)


def replace_anywhere(objects: Sequence[Any], replacements: dict[int, Any]) -> None:
    """Does the same wherever these objects are held. It searches the whole heap."""
    for _ in range(_DEEPEST):
        holders = [x for x in gc.get_referrers(*objects) if x is not objects] if objects else []
        objects = [x for x in holders if isinstance(x, tuple)]
        for x in holders:
            if isinstance(x, types.CellType):
                x.cell_contents = _replaced(x.cell_contents, replacements)
            elif isinstance(x, _CONTAINERS) or _has(x, bool):
                replace([x if isinstance(x, _CONTAINERS) else vars(x)], replacements)
