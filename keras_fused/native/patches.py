"""Wraps functions of Keras or a backend, for as long as any thread needs that."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class Patches:
    """Each target is an owner and a name. `wrap` takes what that holds, and the owner."""

    def __init__(self, targets: Sequence[tuple[Any, str]], wrap: Callable[[Any, Any], Any]) -> None:
        self._targets, self._wrap = targets, wrap
        self._lock, self._users, self._stock = threading.Lock(), 0, list[Any]()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stock = [getattr(*target) for target in self._targets]
                for (owner, name), stock in zip(self._targets, self._stock, strict=True):
                    setattr(owner, name, self._wrap(stock, owner))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    for (owner, name), stock in zip(self._targets, self._stock, strict=True):
                        setattr(owner, name, stock)
