"""What `fuse` puts in the place of a layer's `call`.

Keras neither tracks nor saves an instance's `call`, so all else about the layer stays stock.
"""

import functools
import inspect
import warnings
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_fused import native
from keras_fused.ops.arguments import dtype_of
from keras_fused.rewrite.graph import Graph, symbols_in, trace
from keras_fused.rewrite.replay import Replayer
from keras_fused.rewrite.spellings import from_keras

_KEPT_TRACES = 32


class FusedCall:
    """Replays the layer's graph. Without the kernels it is the stock `call`."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.stock, self.replayer = layer, layer.call, Replayer()
        functools.update_wrapper(self, self.stock, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        """Takes over the layer's `call`."""
        vars(self.layer)["call"] = self


def installed(layer: keras.Layer) -> Any:
    """Returns the layer's `FusedCall`, or `None`."""
    return layer.call if isinstance(layer.call, FusedCall) else None


def has_graph(layer: keras.Layer) -> bool:
    """Returns whether this is a Functional or Sequential model whose `call` is Keras's own."""
    is_model = isinstance(layer, keras.Model)
    is_graph = is_model and isinstance(layer, keras.Function | keras.Sequential)
    return is_graph and from_keras(type(layer).call) and "call" not in vars(layer)


class ModelCall(FusedCall):
    """The call of a Functional or Sequential model."""

    _outputs: tuple[KerasTensor, ...] = ()

    def graph(self) -> Graph | None:
        """Returns the graph as it is now: a Sequential may grow, or have none."""
        model = self.layer
        outputs = tuple(getattr(model, "outputs", ()))
        if not outputs:
            return None
        if list(map(id, outputs)) != list(map(id, self._outputs)):
            if isinstance(model, keras.Sequential):
                inputs = model.inputs[0]
                structure = tree.pack_sequence_as(model.compute_output_spec(inputs), outputs)
            else:
                inputs, structure = model.input, model.output
            if isinstance(structure, list | tuple) and len(structure) == 1:
                structure = structure[0]
            self._graph = Graph(model.inputs, structure)
            # This checks, orders and converts the inputs just as the model does.
            self._entry = keras.Model(inputs, model.inputs, name=model.name)
            self._outputs = outputs
        return self._graph

    def __call__(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        graph = self.graph() if not symbols_in(inputs) and native.enabled() else None
        if graph is None:
            return self.stock(inputs, training=training, mask=mask)
        return self.replayer.run(graph, tree.flatten(self._entry.call(inputs, mask=mask)))


class LayerCall(FusedCall):
    """The call of a subclassed layer, traced once for each form of its arguments."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(layer)
        self._graphs: dict[str, Graph | None] = {}

    def graph(self, sample: Any) -> Graph | None:
        """Traces inference and training on `(args, kwargs)`, and returns the latter's graph.

        Without a sample it makes one from the shape that the layer was built for, if it can.

        Raises:
            ValueError: If the layer cannot be traced.
        """
        signature = inspect.signature(self.stock)
        if sample is None:
            shape = (self.layer.get_build_config() or {}).get("input_shape")
            required = [p for p in signature.parameters.values() if p.default is p.empty]
            if shape is None or sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in required) != 1:
                return None
            dtype = self.layer.input_dtype
            sample = (tree.map_shape_structure(lambda s: KerasTensor(s, dtype), shape),), {}
        args, kwargs = tree.map_structure(self._autocast, sample)
        if "training" not in signature.parameters or "training" in kwargs:
            return self._trace((args, kwargs))
        return [self._trace((args, kwargs | {"training": each})) for each in (False, True)][-1]

    def _autocast(self, x: Any) -> Any:
        if isinstance(x, KerasTensor) and self.layer.autocast and "float" in x.dtype:
            return KerasTensor(x.shape, self.layer.input_dtype)
        return x

    def _trace(self, arguments: Any) -> Graph:
        def as_input(x: Any) -> Any:
            if isinstance(x, KerasTensor) or keras.ops.is_tensor(x):
                return keras.Input(batch_shape=tuple(x.shape), dtype=dtype_of(x))
            return x

        try:
            return trace(self.layer, self.stock, tree.map_structure(as_input, arguments))
        except Exception as error:
            name = type(self.layer).__name__
            raise ValueError(
                f"`{name}` cannot be traced. Leave it out of `inside`, or write its `call` in "
                f"layers and `keras.ops` alone. Tracing `{self.layer.name}` failed because: {error}"
            ) from error

    def _form(self, arguments: Any) -> str:
        """Describes all that may steer `call`: the arguments, and the layer's public attributes."""

        def describe(x: Any) -> Any:
            if keras.ops.is_tensor(x):
                return f"{x.shape} {x.dtype}"
            return x if isinstance(x, int | float | str | None) else id(x)

        public = {name: describe(v) for name, v in vars(self.layer).items() if name[0] != "_"}
        return repr([tree.map_structure(describe, arguments), public, self.layer.trainable])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if symbols_in((args, kwargs)) or not self.layer.built or not native.enabled():
            return self.stock(*args, **kwargs)
        form = self._form((args, kwargs))
        if form not in self._graphs:
            if len(self._graphs) == _KEPT_TRACES:
                del self._graphs[next(iter(self._graphs))]
            training, self._graphs[form] = self.replayer.training(), None
            try:
                self._graphs[form] = self._trace((args, kwargs))
            except ValueError as error:
                warnings.warn(f"{error}. It runs unfused.", stacklevel=2)
            self.replayer.training(training=training)  # which the traced calls may have changed
        if (graph := self._graphs[form]) is None:
            return self.stock(*args, **kwargs)
        tensors = [x for x in tree.flatten((args, kwargs)) if keras.ops.is_tensor(x)]
        return self.replayer.run(graph, tensors)
