"""All that `fuse` needs of Keras beyond its public API. `behaviour` checks it on a new release."""

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

from keras_fused.frontend import kinds
from keras_fused.native import Tensor, is_eager_backend
from keras_fused.native.patches import Patches

T = TypeVar("T")

# The values of `training` and any other argument that Keras hands down, or `None` outside any call.
Context = dict[str, Any] | None

# Is given a layer, an op or a function, its arguments as Keras has prepared them, and what runs it.
# On PyTorch, any `call_layer` that it has is given a layer's call before Keras prepares that.
Listener = Callable[[Any, Any, Any, Callable[[], Any]], Any]


_OPS = getattr(backend, "ops", backend)  # where they lie from Keras 3.16 on
AutocastScope = (
    getattr(inspect.getmodule(keras.Layer), "AutocastScope", None) or backend.AutocastScope
)
_HEARD = [
    (keras.Operation, "__call__"),
    (_OPS.nn, "dot_product_attention"),
    (_OPS.numpy, "argmax"),
    (backend.random, "dropout"),
    (importlib.import_module("keras.src.backend.common.remat"), "remat"),
]

if is_eager_backend():
    _HEARD += [(_OPS.numpy, "repeat"), (keras.layers.MultiHeadAttention, "_compute_attention")]
    _HEARD += [(keras.Layer, "__call__")]

attribute, set_attribute = get_tensor_attr, set_tensor_attr  # which JAX's tracers lack


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


def listener() -> Listener | None:
    return _thread.listener


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Wraps what is in `_HEARD` for as long as any thread listens. Others see no change."""
    previous, _thread.listener = _thread.listener, listener
    try:
        with _patches.applied():
            yield
    finally:
        _thread.listener = previous


def _wrapped(stock: Callable[..., Any], owner: Any) -> Callable[..., Any]:
    is_method, is_layers = owner in (keras.Operation, keras.Layer), owner is keras.Layer
    if is_layers and not kinds.is_own(stock):  # which no listener may skip
        return stock

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = getattr(_thread.listener, "call_layer", None) if is_layers else _thread.listener
        if not listener:
            return stock(*args, **kwargs)
        op, own = (args[0], args[1:]) if is_method else (stock, args)
        return listener(op, own, kwargs, functools.partial(stock, *args, **kwargs))

    return call


_patches = Patches(_HEARD, _wrapped)


class _Prepared(BaseException):
    """Leaves `Layer.__call__` before it runs the layer or adds to its history."""


def prepared(call: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Lets Keras check a layer's call, and update the context. Returns the keywords for it."""

    def stop(op: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        if isinstance(op, keras.Layer):
            raise _Prepared(kwargs)
        return proceed()  # a cast of the inputs

    try:
        with listening(stop):
            call(*args, **kwargs)
    except _Prepared as stopped:
        return stopped.args[0]
    raise RuntimeError("Keras did not hand the call to `Operation.__call__`")


@functools.cache
def _opener() -> keras.Layer:
    """Only a layer can open a context of calls."""
    return keras.Layer(name="fused", dtype="float32")


def uncast(function: Callable[[], T]) -> T:
    """Calls a function where variables have their own dtype."""
    with AutocastScope(None):
        return function()


def casting_as(layer: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """Casts variables as Keras does around a layer's `call`."""
    return AutocastScope(layer.compute_dtype if layer.autocast else None)


def _current_context() -> Any:
    return global_state.get_global_attribute("current_call_ctx")


def training() -> Any:
    """Returns that of the current context, in a way that Dynamo can trace."""
    return getattr(_current_context(), "training", None)


def masks_of(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [attribute(x, "_keras_mask") for x in tensors]


def set_masks(tensors: Sequence[Tensor], masks: Sequence[Tensor | None]) -> None:
    """Gives each tensor a mask, unless it has one."""
    for x, mask, own in zip(tensors, masks, masks_of(tensors), strict=True):
        if mask is not None and own is None:
            set_attribute(x, "_keras_mask", mask)


def context() -> Context:
    """Returns a copy of the current context. An argument to one layer holds for later ones too."""
    if (current := _current_context()) is None:
        return None
    return {name: x for name, x in vars(current).items() if name != "entry_layer"}


def restore(saved: Context) -> None:
    """Puts values back into the current context, which must exist unless `saved` is `None`."""
    if saved is not None:
        values = vars(_current_context())
        entry = values["entry_layer"]
        values.clear()
        values.update(saved, entry_layer=entry)


@contextlib.contextmanager
def within(values: dict[str, Any]) -> Iterator[None]:
    """Makes the layers that are called meanwhile see a context of their own."""
    if (before := context()) is None:
        _opener()._get_call_context()
    restore(values)
    try:
        yield
    finally:
        restore(before)
        if before is None:
            _opener()._maybe_reset_call_context()


def copy_of(layer: T, **changes: Any) -> T:
    """Returns a layer that keeps the settings that this one has now, and shares its variables."""
    copy = object.__new__(type(layer))
    lists = {k: list(v) for k, v in vars(layer).items() if k[0] != "_" and isinstance(v, list)}
    vars(copy).update(vars(layer), **lists | changes)
    return copy


def unhooked(layer: T) -> T:
    """Returns a layer whose call skips PyTorch's hooks, which have seen that call already."""
    return copy_of(layer, _compiled_call_impl=layer.forward) if is_eager_backend() else layer  # type: ignore[attr-defined]


def state_of(layers: Iterable[keras.Layer]) -> list[Any]:
    """Returns the containers in which Keras keeps new values of variables, and losses."""
    with keras.StatelessScope(initialize_variables=False) as inner:
        scope = inner.original_scope
    return [
        *(each._losses for each in layers),
        *([scope.state_mapping, scope.losses] if scope else []),
    ]


def rename_losses(layers: Iterable[keras.Layer], names: dict[int, int]) -> None:
    """In a stateless scope, a layer knows its losses by their ids."""
    for layer in layers:
        if old := layer._loss_ids & names.keys():
            vars(layer)["_loss_ids"] = layer._loss_ids - old | {names[each] for each in old}


def is_rematerialized(op: keras.Operation) -> bool:
    """Returns whether a layer was built in a `RematScope` that applies to it."""
    mode = getattr(op, "_remat_mode", None)
    return bool(mode and (mode.mode != "list_of_layers" or op.name in mode.layer_names))


def is_calibrating(layer: keras.Layer) -> bool:
    """Returns whether a quantizer is collecting the layer's inputs."""
    return getattr(layer, "_calibration_capture", None) is not None


def graph_of(model: keras.Model) -> Any:
    """Returns the Functional model that a Functional or Sequential one runs, if there is one."""
    return model._functional if isinstance(model, keras.Sequential) else model


def calls_of(graph: Any) -> list[Any]:
    """Returns a Functional model's calls, in the order in which Keras makes them."""
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if node.operation and not node.is_input]


def with_walk(model: keras.Model, walk: Callable[[list[Tensor], Any], list[Tensor]]) -> Any:
    """Returns a copy of a model that checks its inputs as ever, and then has `walk` make its calls.

    That is given the inputs, and what wraps each operation. It returns the outputs.
    """

    def run(inputs: Any, operation_fn: Any = lambda op: op) -> Any:
        outputs = walk(keras.tree.flatten(inputs), operation_fn)
        return keras.tree.pack_sequence_as(graph._outputs_struct, outputs)

    copy = copy_of(graph := graph_of(model), _run_through_graph=run)
    return copy if graph is model else copy_of(model, _functional=copy)


def parts_of_attention(layer: keras.layers.MultiHeadAttention) -> tuple[Any, Any, float]:
    """Returns its dropout layer if it writes attention out, its softmax layer, and its scale."""
    dropout = layer._dropout_layer if layer._dropout > 0 else None
    return dropout, layer._softmax, float(layer._inverse_sqrt_key_dim)


def function_of(loss: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the function that a loss wraps, if any, and its settings."""
    return getattr(loss, "fn", None), dict(getattr(loss, "_fn_kwargs", {}))


def wrap_losses(model: keras.Layer, kind: type) -> None:
    """Has a compiled model call `kind(loss)` for each of its losses, now or once it knows them."""
    if not (compiled := model._compile_loss) or getattr(compiled.build, "wraps_in", None) is kind:
        return

    def wrap() -> None:
        entries = compiled._flat_losses or []
        entries[:] = [entry._replace(loss=kind(entry.loss)) for entry in entries]

    def build(*args: Any) -> None:
        type(compiled).build(compiled, *args)
        wrap()

    vars(build)["wraps_in"], vars(compiled)["build"] = kind, build
    wrap()


def wrap_metrics(model: keras.Layer, decorate: Callable[[Any], Any]) -> None:
    """Decorates what updates all the metrics of a compiled model."""
    if (compiled := model._compile_metrics) and "update_state" not in vars(compiled):
        vars(compiled)["update_state"] = decorate(compiled.update_state)


def global_seeds() -> list[keras.Variable]:
    """Returns the state that `keras.random` draws from when it is given no seed."""
    return [inspect.getmodule(keras.random.SeedGenerator).global_seed_generator().state]  # type: ignore[union-attr]
