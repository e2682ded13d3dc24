"""What `fuse` puts in the place of a layer's `call`.

Keras neither tracks nor saves an instance's `call`, so all else about the layer stays stock.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_fused import native
from keras_fused.frontend import dynamo, hooks, kinds, planning
from keras_fused.frontend.eager import EagerGraph
from keras_fused.frontend.eager_tracer import EagerTracer
from keras_fused.frontend.options import Options
from keras_fused.frontend.shapes import is_symbolic, spec_of, tensors_in
from keras_fused.frontend.trace_cache import TraceCache
from keras_fused.frontend.tracer import Tracer


def installed(layer: keras.Layer) -> "FusedCall | None":
    call = vars(layer).get("call")
    return call if isinstance(call, FusedCall) else None


class FusedCall:
    """Hands a traced call to a `Tracer`, and an eager one of a graph to an `EagerGraph`.

    Attributes:
        own: The `call` that the instance had before, if any.
        sample: The form of the last training step's call, or else the first, for the report.
        once_built: What to do at the first call, for a model that was fused before it was built.
    """

    autograph_info__ = None  # AutoGraph leaves such an object as it is

    def __init__(self, layer: keras.Layer, options: Options) -> None:
        self.layer, self.own = layer, vars(layer).get("call")
        self.sample: tuple[Any, Any] | None = None
        self.configure(options)
        dynamo.register(layer)
        functools.update_wrapper(self, layer.call, updated=())

    def configure(self, options: Options) -> None:
        self.options = options
        self.once_built: Callable[[], None] | None = None
        self._eager: EagerGraph | None = None
        self._traces = TraceCache()

    def attach(self) -> None:
        vars(self.layer)["call"] = self
        if hooks.is_rematerialized(self.layer):
            vars(self.layer)["rematerialized_call"] = self.rematerialized_call

    def remove(self) -> None:
        """Gives the layer back the `call` that it had."""
        if self.own:
            vars(self.layer)["call"] = self.own
        else:
            vars(self.layer).pop("call", None)
        vars(self.layer).pop("rematerialized_call", None)

    def rematerialized_call(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the layer's method. Keras need not recompute what a plan does."""
        if dynamo.is_dynamo():
            return type(self.layer).rematerialized_call(self.layer, call, *args, **kwargs)
        has_graph = native.is_eager_backend() or kinds.is_graph(self.layer)
        if native.enabled() and (has_graph or native.backend().tracing()):
            return call
        return type(self.layer).rematerialized_call(self.layer, call, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if dynamo.is_dynamo():
            if not self.own and dynamo.can_call(self.layer, self.options):
                return dynamo.call_layer(self.layer, args, kwargs)
            stock = self.own or functools.partial(type(self.layer).call, self.layer)
            return stock(*args, **kwargs)
        try:
            return self._call(args, kwargs, caller=sys._getframe(1).f_globals.get("__name__", ""))
        finally:
            # JAX caches a trace, weights and all, for as long as its function lives. A stock `call`
            # is a new object at each access.
            if keras.backend.backend() == "jax" and installed(self.layer) is self:
                vars(self.layer)["call"] = copy.copy(self)

    @dynamo.untraced
    def _call(self, args: Any, kwargs: Any, caller: str) -> Any:
        stock = self.own or type(self.layer).call.__get__(self.layer, type(self.layer))
        outer, dry = hooks.listener(), planning.dry_run.get()
        if self.once_built and self.layer.built:
            self.once_built()
        if keras.backend.backend() in native.BACKENDS:
            stock = native.backend().as_called(stock, caller)
        is_seen = isinstance(outer, Tracer) and (outer.is_skipping or outer.recorder.is_current())
        if is_symbolic(args, kwargs) or not self.layer.built:
            return stock(*args, **kwargs)
        if is_seen:
            return self._followed(stock, args, kwargs)
        if not (dry or native.enabled(*tensors_in((args, kwargs)))):
            return stock(*args, **kwargs)
        tracer = self._tracer(args, kwargs, dry)
        if (tracer and tracer.target.training) or not (self.sample or kinds.is_graph(self.layer)):
            self.sample = tree.map_structure(spec_of, (args, kwargs))
        if tracer:
            return tracer.run(lambda: self._followed(stock, args, kwargs))
        graph = self._graph()
        if graph and dry and not dry.is_eager and (reason := dynamo.why_stock(self.layer)):
            dry.left.append((dry.path_of(self.layer) or self.layer.name, reason))
            graph = None
        return graph.run(self.layer, args, kwargs) if graph else stock(*args, **kwargs)

    def _tracer(self, args: Any, kwargs: Any, dry: planning.DryRun | None) -> Tracer | None:
        if native.is_eager_backend():
            compiles = not dry.is_eager if dry else native.backend().compiling()
            # A graph's own plans cost the host less than following its ops at each step.
            follows = not compiles and (not (graph := self._graph()) or graph.needs_tracer)
            return (
                EagerTracer(self.layer, self.options, args, kwargs, self._traces)
                if follows
                else None
            )
        traces = not dry.is_eager if dry else native.backend().tracing()
        return Tracer(self.layer, self.options, args, kwargs) if traces else None

    def _followed(self, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Keras's walk through a graph holds each tensor, so an `EagerTracer` would compute all."""
        if native.is_eager_backend() and (graph := self._graph()):
            return graph.run(self.layer, args, kwargs, plans=False)
        return stock(*args, **kwargs)

    def _graph(self) -> EagerGraph | None:
        if self.own or not kinds.is_graph(self.layer) or not (graph := hooks.graph_of(self.layer)):
            return None
        if not self._eager or self._eager.graph is not graph:
            self._eager = EagerGraph(graph, self.options)
        return self._eager


def install(model: keras.Model, options: Options | None) -> None:
    """Fuses a model with these options, or with `None` makes it stock."""
    for layer, _ in kinds.nested_layers(model):
        call = installed(layer)
        if options is None or options.skips(layer) or not kinds.can_open(layer):
            if call:
                call.remove()
        elif call:
            call.configure(options)
        else:
            FusedCall(layer, options).attach()
