"""Records a layer's `call` as a graph, through every model and subclass that it can see into.

A recording is made when the backend traces, so Python code runs as often as for the stock model.
Whatever does not depend on the inputs, such as an op on a weight, is computed there and then.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import KerasTensor, ops, tree

from keras_fused import arguments
from keras_fused.frontend import hooks, kinds, source, spellings, symbols, understanding
from keras_fused.frontend.opaque import Inspection, Sample, inspect_call, unwrapped_call
from keras_fused.frontend.options import Options
from keras_fused.frontend.recording import Invocation, Recording
from keras_fused.frontend.shapes import abstractly
from keras_fused.frontend.state import Snapshot, Unchanging
from keras_fused.frontend.symbols import Symbol, Untraceable, spec_of, symbols_in
from keras_fused.ir.nodes import Value

MASKED = "its input carries a mask"


class _Returned(BaseException):
    """Leaves `Layer.__call__` before it adds the call to the layer's history."""

    def __init__(self, value: Any) -> None:
        self.value = value


def stock_call(layer: keras.Layer) -> Callable[..., Any]:
    """Returns the `call` that the layer has without `fuse`."""
    return type(layer).call.__get__(layer)


class Recorder:
    """Makes one recording. With `vets`, a subclass's code is read before it is run."""

    def __init__(self, options: Options, vets: bool = True) -> None:
        self.options, self.vets, self.recording = options, vets, Recording()
        self.prefix = ""
        self.snapshots: list[Snapshot] = []  # one for each subclass that is being recorded
        self.scope = Unchanging(self.recording.stale)
        self._sizes: dict[Any, tuple[Any, int]] = {}
        self._prepared: tuple[Any, Callable[..., Any]] | None = None
        self._root: keras.Layer | None = None
        self._quiet = False

    def record(self, layer: keras.Layer, args: Any, kwargs: Any) -> Recording:
        """Records `layer.call` on tensors, or raises `Untraceable`. It leaves no mark."""
        return self._record(functools.partial(self._open, layer), args, kwargs)

    def record_call(self, layer: keras.Layer, args: Any, kwargs: Any) -> Recording:
        """Does the same for `layer(...)`, whose arguments Keras has yet to prepare."""
        self._root = layer
        return self._record(lambda a, k: unwrapped_call(layer)(*a, **k), args, kwargs)

    def _record(self, function: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Recording:
        recording, before = self.recording, hooks.context()
        args, kwargs = tree.map_structure(self._input, (args, kwargs))
        try:
            with hooks.listening(self), self.scope:
                recording.outputs = _run(function, (args, kwargs), {})
            recording.context = hooks.context()
        finally:
            hooks.restore(before)
            # A recording that is kept must not keep this call's tensors alive.
            self._sizes, self.scope.original_scope = {}, None
        return recording

    def _input(self, x: Any) -> Any:
        if not isinstance(spec := spec_of(x), KerasTensor):
            return x
        self.recording.inputs.append(value := Value(spec.shape, spec.dtype))
        self._sizes |= {size: (x, i) for i, size in enumerate(self.recording.sizes(value))}
        return Symbol(value, self)

    def sizes_of(self, x: Value) -> tuple[Any, ...]:
        """Answers `ops.shape`. A size that is one of an input's is read from that tensor."""

        def found(size: Any) -> Any:
            tensor, axis = self._sizes.get(size, (None, 0))
            return symbols.UnknownSize() if tensor is None else ops.shape(tensor)[axis]

        return tuple(n if isinstance(n, int) else found(n) for n in self.recording.sizes(x))

    def _open(self, layer: keras.Layer, args: Any, kwargs: Any) -> Any:
        self.recording.opened.append(layer)
        call = stock_call(layer)
        if kinds.is_graph(layer):
            # Keras wraps a lone tensor by itself, but not a lone symbol.
            expected = layer.input if isinstance(layer, keras.Function) else None
            wraps = isinstance(expected, list) and args and isinstance(args[0], Symbol)
            return _run(call, ([args[0]], *args[1:]) if wraps else args, kwargs)
        snapshot = Snapshot(layer)
        if self.vets and (reason := source.objection_to(layer) or snapshot.obstacle):
            raise Untraceable(reason, by_nature=False)
        self.snapshots.append(snapshot)
        try:
            outputs = _run(call, args, kwargs)
        finally:
            changed = self.snapshots.pop().undo()
        if changed:
            raise Untraceable(f"it changes `{changed}`")
        symbols.require_plain(outputs, "returns")
        return tree.map_structure(_read, outputs)

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """Lets Keras do as it always does."""
        before, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = before

    def on_layer(self, layer: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        if not layer.built and any(id(layer) in each.layers for each in self.snapshots):
            raise Untraceable(f"it calls `{layer.name}`, which is not built yet", by_nature=False)
        if self._quiet or not symbols_in((args, kwargs)):
            with self._quietly():
                return proceed()

        def look_inside() -> Any:
            return self._through(layer, proceed, functools.partial(self._open, layer))

        if layer is self._root:
            self._root = None
            return look_inside()
        call = self._invocation(layer, args, kwargs, hooks.context())
        if self.options.skips(layer):
            return self._closed(call, "it is in `skip`")
        if not kinds.can_open(layer):
            return self._leaf(call, proceed)
        mark, prefix = self.recording.mark(), self.prefix
        self.prefix += f"{layer.name}/"
        try:
            if (reason := _obstacle(call)) is None:
                return look_inside()
        except Untraceable as error:
            reason = error.reason
        finally:
            self.prefix = prefix
        self.recording.forget(mark)
        hooks.restore(call.context)
        self.recording.closed.append(Sample.of(layer, call[1:3], call.context, reason == MASKED))
        return self._closed(call, f"it runs as written, since {reason}")

    def _through(self, layer: Any, proceed: Callable[[], Any], inner: Callable[..., Any]) -> Any:
        """Lets Keras check and prepare a layer's arguments, and returns `inner(args, kwargs)`."""
        self._prepared = layer, inner
        try:
            proceed()
        except _Returned as returned:
            return returned.value
        finally:
            self._prepared = None
        raise Untraceable("Keras did not take the call for a symbolic one", by_nature=False)

    def on_symbolic_call(self, op: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        if self._prepared and self._prepared[0] is op:
            (_, inner), self._prepared = self._prepared, None
            raise _Returned(inner(args, kwargs))
        if self._quiet or not symbols_in((args, kwargs)):
            return proceed()
        if self.snapshots:
            settings = {k: v for k, v in vars(op).items() if not k.startswith("_")}
            symbols.require_plain(settings, f"configures `{type(op).__name__}` with", symbols=False)
        return self._operation(self._invocation(op, args, kwargs))

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Records one of Python's operators."""
        return self._operation(self._invocation(function, operands, {}))

    def _invocation(self, op: Any, args: Any, kwargs: Any, context: Any = None) -> Invocation:
        """Copies the arguments. A subclass's variables are read now, in the dtype that it sees."""
        if self.snapshots:
            symbols.require_plain((args, kwargs), "passes on")
        args, kwargs = tree.map_structure(_read if self.snapshots else lambda x: x, (args, kwargs))
        return Invocation(op, args, kwargs, context)

    def _operation(self, call: Invocation) -> Any:
        op, args, kwargs, _ = call

        def spec() -> Any:
            with self._quietly():
                if self.snapshots or not isinstance(op, keras.Operation):
                    return abstractly(op, args, kwargs, self.scope.original_scope)
                plain_args, plain_kwargs = tree.map_structure(spec_of, (args, kwargs))
                return op.compute_output_spec(*plain_args, **plain_kwargs)

        def inspect() -> Inspection:
            keeps = type(op).__name__ in ("Cast", "ConvertToTensor")  # it may return its operand
            held = [x for x in tree.flatten((args, kwargs)) if isinstance(x, keras.Variable)]
            return Inspection(spec(), keeps and call.symbols[0].special, held, [])

        name = op.name if isinstance(op, keras.Operation) else op.__name__.strip("_")
        # An op that a subclass has just made has a number that depends on all earlier ones.
        name = re.sub(r"_\d+$", "", name) if self.snapshots else name
        self.recording.name = self.prefix + name
        return self._add(call, None, lambda: spec().shape, inspect)

    def _leaf(self, call: Invocation, proceed: Callable[[], Any]) -> Any:
        layer, was_built = call.op, call.op.built
        with self._quietly():
            prepared = self._through(layer, proceed, lambda _, kwargs: kwargs)
        if self.snapshots and not was_built and layer.variables:
            raise Untraceable(f"it makes `{layer.name}`, which has variables, in each call")

        def shape() -> Any:
            return layer.compute_output_shape(call.symbols[0].value.shape)

        self.recording.name = self.prefix + layer.name
        return self._add(call, prepared.get("training"), shape, lambda: self._inspect(call))

    def _closed(self, call: Invocation, reason: str) -> Any:
        """Records a layer that is skipped, or one that cannot be seen into."""
        self.recording.name = self.prefix + call.op.name
        kind = understanding.kind_of(call.op) or "notable" * self.options.skips(call.op)
        return self._opaque(call, self._inspect(call), reason, kind)

    def _inspect(self, call: Invocation) -> Inspection:
        hooks.restore(call.context)
        with self._quietly():
            return inspect_call(*call[:3], self.scope.original_scope, bool(self.snapshots))

    def _add(self, call: Invocation, training: Any, shape: Any, inspect: Any) -> Any:
        mark = self.recording.mark()
        try:
            values = understanding.spell(self.recording, *call[:3], training, shape)
        except spellings.NotUnderstood as error:
            self.recording.forget(mark)
            found = inspect()
            self.recording.closed += found.samples
            return self._opaque(call, found, str(error), understanding.kind_of(call.op))
        outputs = tree.map_structure(lambda x: Symbol(x, self), values)
        self.recording.add_call(mark, call, outputs)
        return outputs

    def _opaque(self, call: Invocation, found: Inspection, reason: str, kind: str) -> Any:
        if found.special and self.snapshots:
            raise Untraceable("a layer in it gives a mask", by_nature=False)

        def symbol(x: Any) -> Any:
            if not isinstance(x, KerasTensor):
                return x
            value, special = Value(tuple(x.shape), x.dtype), found.special or x.sparse or x.ragged
            return Symbol(value, self, special, sparse=x.sparse, ragged=x.ragged)

        outputs = tree.map_structure(symbol, found.outputs)
        self.recording.add_opaque(call, outputs, found.variables, reason=reason, kind=kind)
        return outputs


def _read(x: Any) -> Any:
    return arguments.cast(x) if isinstance(x, keras.Variable) else x


def _run(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except Exception as error:
        lines = re.sub(r"\x1b\[\d+m|Exception encountered .*", "", str(error)).strip().splitlines()
        sentence = "".join(lines[:1]).partition(". ")[0]
        raise Untraceable(f"it needs real tensors ({type(error).__name__}: {sentence})") from error


def _obstacle(call: Invocation) -> str | None:
    """Says what Keras does around a layer's `call` that a graph of its inside would leave out."""
    layer = call.op
    if any(x.special for x in call.symbols):
        return MASKED
    if not kinds.is_stock(type(layer).compute_mask):
        return "it computes a mask"
    if layer.activity_regularizer is not None:
        return "it has an activity regularizer"
    if hooks.is_rematerialized(layer) or layer.quantization_mode:
        return "it is rematerialized or quantized"
    return None
