"""A call of a stock layer that is made later, with what it read at its own moment."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_fused import arguments
from keras_fused.frontend import hooks, stock
from keras_fused.frontend.converters import calls, refuse
from keras_fused.frontend.shapes import is_dense
from keras_fused.ir.nodes import Cast, Value
from keras_fused.native import Tensor
from keras_fused.runtime import Computation
from keras_fused.runtime.draws import Drawn
from keras_fused.runtime.statistics import moving_average


class LayerCall:
    """Making one changes nothing, and raises `NotUnderstood` unless the call can be deferred.

    The call's state changes at its own moment, in `read` and `update`. What is deferred is a pure
    function of the inputs and the weights. A batch norm in training gives its moments too.

    Attributes:
        activation: One that is not deferred, and must be applied to the output.
        outputs: The values that it will give.
    """

    def __init__(self, layer: keras.Layer, args: Any, kwargs: Any) -> None:
        self.inputs, _ = calls.operands(layer, args, kwargs, is_dense)
        self.kwargs = {"training": kwargs["training"]} if "training" in kwargs else {}
        self.activation = _own_activation(layer)
        linear = {"activation": keras.activations.linear} if self.activation else {}
        self.layer = hooks.copy_of(layer, activity_regularizer=None, **linear)
        self.variables: list[keras.Variable] = []
        self.weights: list[Tensor] = []
        trial = Computation()
        given = [Value(tuple(x.shape), arguments.dtype_of(x)) for x in self.inputs]
        self.outputs = self._convert(trial, given)
        if all(isinstance(node, Cast) for node in trial.nodes):
            refuse("it does nothing")
        self.sources = list(trial.sources.values())

    def read(self) -> list[Tensor]:
        """Reads the weights, and returns all the tensors that stand for any."""
        self.variables = [x for x in self.sources if isinstance(x, keras.Variable)]
        if self.variables:
            self.weights = hooks.uncast(lambda: list(map(arguments.cast, self.variables)))
        others = (x for x in self.sources if not isinstance(x, keras.Variable))
        return [*self.weights, *filter(ops.is_tensor, others)]

    def draw(self) -> None:
        """Advances the layer's generator, if the call does."""
        if any(isinstance(x, keras.random.SeedGenerator) for x in self.sources):
            vars(self.layer)["seed_generator"] = Drawn(self.layer.seed_generator.next())

    def update(self, moments: Sequence[Tensor]) -> None:
        """Moves a batch norm's statistics."""
        if not moments:
            return
        *found, rows = moments
        if None not in self.outputs[0].shape and not self.layer.synchronized:
            rows = min(self.outputs[0].shape)  # type: ignore[type-var]
        for variable, new in zip(self._moving, found, strict=True):
            variable.assign(moving_average(variable, new, self.layer.momentum, rows))

    @property
    def _moving(self) -> list[keras.Variable]:
        measures = len(self.outputs) > 1
        return [self.layer.moving_mean, self.layer.moving_variance] if measures else []

    def convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        """Adds the nodes, and returns the outputs."""
        count, read = len(c.nodes), dict(zip(map(id, self.variables), self.weights, strict=True))
        outputs = self._convert(c, inputs)
        for weight in (x for node in c.nodes[count:] for x in node.weights):
            c.sources[weight] = read.get(id(c.sources[weight]), c.sources[weight])
        return outputs

    def _convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        y = calls.convert(c, self.layer, inputs, self.kwargs.get("training"))
        return [y, *(c.moving.popitem()[0].moments if c.moving else ())]  # type: ignore[attr-defined]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Makes the stock call on the inputs and the weights."""
        count = len(tensors) - len(self.weights)
        state = list(zip(self.variables, tensors[count:], strict=True))
        x = list(tensors[:count]) if isinstance(self.layer, layers.Concatenate) else tensors[0]
        # Without momentum, the new statistics are those of the batch.
        moving = self._moving
        layer = hooks.copy_of(self.layer, momentum=0.0) if moving else self.layer
        state += [(each, ops.zeros(each.shape, each.dtype)) for each in moving]
        scope = keras.StatelessScope(state, initialize_variables=False)
        with hooks.listening(None), hooks.within({}), scope:
            y = layer(x, **self.kwargs)
        found = [*map(scope.get_current_value, moving), *[1.0] * bool(moving)]
        return [y, *(arguments.cast(each, self.outputs[-1].dtype) for each in found)]


def _own_activation(layer: keras.Layer) -> Any:
    """Keras's losses look for the logits on the very tensor that a sigmoid gives."""
    activation = getattr(layer, "activation", None)
    known = None if isinstance(activation, keras.Layer) else stock.known_activation(activation)
    return activation if not known or known.kind == "sigmoid" else None
