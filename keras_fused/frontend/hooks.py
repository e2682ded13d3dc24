"""All that `fuse` needs of Keras beyond its public API. `behaviour` checks it on a new release."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras

# The values of `training` and any other argument that Keras hands down, or `None` outside any call.
Context = dict[str, Any] | None

_VARIABLE_OPERATORS = {
    "add": keras.ops.add,
    "sub": keras.ops.subtract,
    "mul": keras.ops.multiply,
    "truediv": keras.ops.true_divide,
    "pow": keras.ops.power,
    "matmul": keras.ops.matmul,
}


class Listener(Protocol):
    """Sees the calls of one thread. `proceed()` does what Keras would have done."""

    def on_layer(self, layer: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        """A layer is called."""

    def on_symbolic_call(self, op: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        """Keras has prepared a layer's or an op's arguments, and found some of them symbolic."""


class _Thread(threading.local):
    listener: Listener | None = None


_thread, _lock = _Thread(), threading.Lock()
_patches = contextlib.ExitStack()
_listeners: list[Listener] = []


def is_listening() -> bool:
    return _thread.listener is not None


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Wraps a few of Keras's methods for as long as any thread listens. Others see no change."""
    with _lock:
        if not _listeners:
            _patch_keras()
        _listeners.append(listener)
    previous, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = previous
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _patches.close()


def _patch_keras() -> None:
    def patch(owner: type, name: str, handler: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            proceed = functools.partial(stock, self, *args, **kwargs)
            return handler(self, args, kwargs, proceed) if _thread.listener else proceed()

        inherited = name not in vars(owner)
        _patches.callback(*(delattr, owner, name) if inherited else (setattr, owner, name, stock))
        setattr(owner, name, wrapper)

    def event(name: str) -> Callable[..., Any]:
        return lambda *given: getattr(_thread.listener, name)(*given)

    def operate(op: Any, variable: Any, args: Any, _: Any, proceed: Any) -> Any:
        return op(variable, *args) if isinstance(args[0], keras.KerasTensor) else proceed()

    patch(keras.Layer, "__call__", event("on_layer"))
    patch(keras.Layer, "symbolic_call", event("on_symbolic_call"))
    patch(keras.Operation, "symbolic_call", event("on_symbolic_call"))
    for name, op in _VARIABLE_OPERATORS.items():
        patch(keras.Variable, f"__{name}__", functools.partial(operate, op))


class _Probe(keras.Layer):
    """Calls a function with its inputs' masks. Variables are read uncast meanwhile."""

    def __init__(self) -> None:
        super().__init__(name="fused", dtype="float32", autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: Any, function: Any, mask: Any = None) -> Any:
        return function(mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


@functools.cache
def _probe(purpose: str = "asking") -> _Probe:
    return _Probe()


def uncast(function: Callable[[], Any]) -> Any:
    """Calls a function where variables have their own dtype."""
    return _probe()(None, function=lambda _: function())


def has_mask(tensors: list[Any]) -> bool:
    """Returns whether any of these tensors carries a Keras mask."""
    masks = _probe()(tensors, function=lambda mask: mask) if tensors else None
    return any(mask is not None for mask in keras.tree.flatten(masks))


def context() -> Context:
    """Returns a copy of the current context. An argument to one layer holds for later ones too."""
    values = dict(vars(_probe()._get_call_context()))
    if values.pop("entry_layer") is not _probe():
        return values
    _probe()._maybe_reset_call_context()
    return None


def restore(saved: Context) -> None:
    """Puts values back into the current context, which must exist unless `saved` is `None`."""
    if saved is not None:
        values = vars(_probe()._get_call_context())
        entry = values["entry_layer"]
        values.clear()
        values.update(saved, entry_layer=entry)


@contextlib.contextmanager
def within(saved: Context) -> Iterator[None]:
    """Makes the layers that are called meanwhile see a context again."""
    opens = saved is not None and context() is None
    if opens:
        _probe("holding")._get_call_context()
    restore(saved)
    try:
        yield
    finally:
        if opens:
            _probe("holding")._maybe_reset_call_context()


@contextlib.contextmanager
def unmarked(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Takes back what Keras notes on a layer at its first call."""
    names = ("_called", "_parent_path")
    saved = [(layer, {name: vars(layer)[name] for name in names}) for layer in layers]
    try:
        yield
    finally:
        for layer, values in saved:
            vars(layer).update(values)


def global_seeds() -> list[keras.Variable]:
    """Returns the state that `keras.random` draws from when it is given no seed."""
    return [inspect.getmodule(keras.random.SeedGenerator).global_seed_generator().state]  # type: ignore[union-attr]


def is_rematerialized(layer: keras.Layer) -> bool:
    return bool(layer._remat_mode)


@functools.cache
def bookkeeping() -> frozenset[str]:
    """Returns the attributes that Keras itself keeps on every layer and model."""
    x = keras.Input((1,), name="x")
    models = (keras.Model(x, -x, name="model"), keras.Sequential(name="model"))
    return frozenset({"call"}.union(*map(vars, (_probe(), *models)))) - {"_layers"}
