"""A cache that lets go of whatever was used the longest ago."""

import collections
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    def __init__(self, size: int) -> None:
        self.size, self._lock = size, threading.Lock()
        self._entries = collections.OrderedDict[Hashable, T]()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
        return found

    def put(self, key: Hashable, entry: T) -> T:
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > self.size:
                self._entries.popitem(last=False)
        return entry
