"""Notices and undoes what a `call` changes: in Python objects, in variables, and in its losses."""

import collections
import operator
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fused.frontend import hooks, source
from keras_fused.frontend.kinds import is_stock
from keras_fused.frontend.symbols import Untraceable

_ATOMS = (bool, int, float, complex, str, bytes, type(None), types.ModuleType, keras.KerasTensor)
_HOLDERS = (types.SimpleNamespace, keras.Metric, keras.random.SeedGenerator)
_HISTORY = frozenset({"_inbound_nodes", "_outbound_nodes", "_nodes", "_nodes_by_depth"})
_LARGEST_ARRAY = 1 << 16


class Snapshot:
    """A copy of all the Python state that a layer's code, or that of one within it, can reach.

    With `bookkeeping`, it has what Keras keeps on layers, optimizers and metrics too.

    Attributes:
        variables: The Keras variables in it.
        layers: The ids of the layers in it.
    """

    def __init__(self, layer: keras.Layer, bookkeeping: bool = False) -> None:
        self.bookkeeping = bookkeeping
        self.variables: list[keras.Variable] = []
        self.layers: set[int] = set()
        self._iterators: list[str] = []
        self._names: set[str] = set()
        self._parts: list[tuple[str, Callable[[], Any], Callable[[Any], None], Any]] = []
        seen: dict[int, Any] = {}
        pending: list[tuple[str, Any]] = [(layer.name, layer)]
        while pending:
            name, x = pending.pop()
            if not isinstance(x, _ATOMS) and id(x) not in seen:
                seen[id(x)] = x
                pending += self._take(name, x)

    @property
    def obstacle(self) -> str | None:
        """Why the code cannot be run without a trace, if so."""
        advances = self._iterators and "next" in self._names
        return f"it may advance `{self._iterators[0]}`" if advances else None

    def undo(self) -> str | None:
        """Puts everything back, and returns the name of something that had changed."""
        changed = None
        for name, read, write, before in self._parts:
            if difference := _difference(name, before, read()):
                changed = changed or difference
                write(before)
        return changed

    def _watch(self, name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> Any:
        self._parts.append((name, read, write, before := read()))
        return before

    def _take(self, name: str, x: Any) -> list[tuple[str, Any]]:
        """Copies one object, and returns those that it refers to."""
        if isinstance(x, keras.Variable):
            self.variables.append(x)
        elif isinstance(x, keras.Layer):
            self.layers.add(id(x))
            code = [] if is_stock(type(x)) else [type(x), *source.functions_of(x)]
            ignored = _HISTORY if self.bookkeeping else hooks.bookkeeping()
            return [*self._attributes(x, ignored), *((name, each) for each in code)]
        elif isinstance(x, dict | list | set | collections.deque):
            copy = self._watch(name, lambda: _copy(x), lambda before: _refill(x, before))
            return [(name, each) for each in (copy.values() if isinstance(x, dict) else copy)]
        elif isinstance(x, tuple):
            return [(name, each) for each in x]
        elif isinstance(x, np.ndarray):
            if x.size <= _LARGEST_ARRAY and x.flags.writeable and x.dtype != object:
                form = x.shape, x.dtype
                self._watch(name, x.tobytes, lambda before: np.copyto(x, np.ndarray(*form, before)))
        elif isinstance(x, np.random.Generator):
            bits = x.bit_generator
            self._watch(name, lambda: _Draws(bits.state), lambda b: setattr(bits, "state", b.state))
        elif isinstance(x, np.random.RandomState | random.Random):
            self._generator(name, x)
        elif isinstance(x, Iterator):
            self._iterators += [] if type(x).__module__.startswith("keras.") else [name]
        elif isinstance(x, type):
            return [] if is_stock(x) else [*self._attributes(x), *((name, b) for b in x.__bases__)]
        elif isinstance(x, types.FunctionType | types.MethodType):
            return self._function(name, x)
        elif hasattr(x, "__dict__") and (self._is_holder(x) or not is_stock(type(x))):
            return [*self._attributes(x), (name, source.as_function(x))]
        return []

    def _is_holder(self, x: Any) -> bool:
        is_kerass = type(x).__module__.startswith("keras.") and not isinstance(x, keras.Operation)
        return isinstance(x, _HOLDERS) or (self.bookkeeping and is_kerass)

    def _attributes(self, x: Any, ignored: frozenset[str] = frozenset()) -> list[tuple[str, Any]]:
        # Python's classes and TensorFlow's tracking add such attributes at any time.
        private = ("__", "_abc_") + ("_self_",) * (not self.bookkeeping)

        def read() -> dict[str, Any]:
            own = ((k, v) for k, v in vars(x).items() if k not in ignored)
            return {k: v for k, v in own if not k.startswith(private)}

        def write(before: dict[str, Any]) -> None:
            now = read()
            for key in now.keys() - before.keys():
                delattr(x, key) if isinstance(x, type) else vars(x).pop(key)
            for key, value in before.items():
                if now.get(key) is not value:
                    setattr(x, key, value) if isinstance(x, type) else vars(x).update({key: value})

        found = self._watch("", read, write).items()
        return [(k, v) for k, v in found if not (isinstance(x, type) and source.as_function(v))]

    def _function(self, name: str, x: Any) -> list[tuple[str, Any]]:
        if not (function := source.as_function(x)):
            return []
        names, scope = source.globals_in(function.__code__), function.__globals__
        self._names |= names
        self._watch("", lambda: {k: scope[k] for k in names & scope.keys()}, scope.update)
        cells = function.__closure__ or ()
        for key, cell in zip(function.__code__.co_freevars, cells, strict=True):
            if cell != types.CellType():
                self._watch(key, lambda c=cell: [c.cell_contents], lambda b, c=cell: _set(c, b))  # type: ignore[misc]
        if "random" in source.names_in(function.__code__):
            self._generator("random", random)
            self._generator("np.random", np.random)
        captured = [*source.captured_by(function), getattr(x, "__self__", None)]
        return [(name, each) for each in captured]

    def _generator(self, name: str, x: Any) -> None:
        is_pythons = hasattr(x, "getstate")
        read, write = (x.getstate, x.setstate) if is_pythons else (x.get_state, x.set_state)
        self._watch(name, lambda: _Draws(read()), lambda before: write(before.state))


class _Draws:
    """The state of a random generator."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __eq__(self, other: Any) -> bool:
        leaves = (keras.tree.flatten(each.state) for each in (self, other))
        return all(map(np.array_equal, *leaves))


def _set(cell: types.CellType, before: list[Any]) -> None:
    cell.cell_contents = before[0]


def _copy(x: Any) -> Any:
    return dict(x) if isinstance(x, dict) else list(x)


def _refill(x: Any, before: Any) -> None:
    """Goes around Keras's tracking containers, which refuse some changes once a layer is built."""
    owner: Any = super(type(x), x) if type(x).__module__.startswith("keras.") else x
    owner.clear()
    owner.update(before) if isinstance(x, dict | set) else owner.extend(before)


def _difference(name: str, before: Any, now: Any) -> str | None:
    if isinstance(before, Mapping):
        keys = (k for k in before.keys() | now.keys() if before.get(k, ...) is not now.get(k, ...))
        return next((name or key for key in keys), None)
    if isinstance(before, list):
        return None if len(before) == len(now) and all(map(operator.is_, before, now)) else name
    return None if before == now else name


class Unchanging(keras.StatelessScope):
    """Reads variables as the scope around it does, and lets no update or loss reach that one.

    Args:
        stale: If given, an update or a loss is refused, and so is reading a variable whose id it
            holds. A call that is recorded has not run yet, and may still change that variable.
        source: The scope to read from, if not the one around it.
    """

    def __init__(self, stale: set[int] | None = None, source: Any = None) -> None:
        super().__init__(collect_losses=stale is not None, initialize_variables=False)
        self.stale, self.source = stale, source

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        if self.stale is not None:
            is_seed = "seed" in (name := update[0].name)
            raise Untraceable("it draws random numbers" if is_seed else f"it changes `{name}`")

    def add_loss(self, loss: Any) -> None:
        raise Untraceable("it adds a loss")

    def get_current_value(self, variable: keras.Variable) -> Any:
        if id(variable) in (self.stale or ()):
            reason = f"it reads `{variable.name}` after a layer that may change it"
            raise Untraceable(reason, by_nature=False)
        source = self.source or self.original_scope
        return source.get_current_value(variable) if source else None
