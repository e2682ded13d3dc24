"""A call of stock code that is made later, with what it read at its own moment."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_fused import arguments, native
from keras_fused.frontend import hooks, stock
from keras_fused.frontend.converters import calls, refuse
from keras_fused.frontend.shapes import is_dense
from keras_fused.ir.nodes import Bias, Cast, Conv, Dropout, Value
from keras_fused.native import Tensor
from keras_fused.runtime import Computation
from keras_fused.runtime.draws import Drawn
from keras_fused.runtime.reference import adapted
from keras_fused.runtime.statistics import moving_average


class DeferredCall(abc.ABC):
    """Making one changes nothing, and raises `NotUnderstood` unless the call can be deferred.

    The call's state changes at its own moment, in `read`, `draw` and `update`. What is deferred is
    a pure function of the inputs and the weights.

    Attributes:
        activation: One that is not deferred, and must be applied to the output.
        outputs: The values that it will give.
        draws_globally: As in `Computation`.
    """

    activation: Any = None
    draws_globally = False

    def __init__(self, inputs: list[Tensor], outputs: list[Value]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.weights: list[Tensor] = []

    def read(self) -> list[Tensor]:
        """Reads the weights, and returns all the tensors that stand for any."""
        return []

    def draw(self) -> tuple[float, Drawn] | None:
        """Advances any generator. Returns the rate and the seed of a dropout of each element."""
        return None

    def update(self, moments: Sequence[Tensor]) -> None:  # noqa: B027
        """Takes the outputs after the first."""

    @abc.abstractmethod
    def convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        """Adds the nodes, and returns the outputs."""

    @abc.abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Makes the stock call on the inputs and the weights."""


class LayerCall(DeferredCall):
    """A stock layer's. A batch norm in training gives its moments too."""

    def __init__(self, layer: keras.Layer, args: Any, kwargs: Any) -> None:
        inputs, _ = calls.operands(layer, args, kwargs, is_dense)
        self.kwargs = {"training": kwargs["training"]} if "training" in kwargs else {}
        self.activation = _own_activation(layer)
        linear = {"activation": keras.activations.linear} if self.activation else {}
        self.layer = hooks.copy_of(layer, activity_regularizer=None, _remat_mode=None, **linear)
        self.variables: list[keras.Variable] = []
        self._trial = trial = Computation()
        given = [Value(tuple(x.shape), arguments.dtype_of(x)) for x in inputs]
        super().__init__(inputs, self._convert(trial, given))
        if all(isinstance(node, Cast) for node in trial.nodes):
            refuse("it does nothing")
        self.sources, self.draws_globally = list(trial.sources.values()), trial.draws_globally()

    def read(self) -> list[Tensor]:
        self.variables = [x for x in self.sources if isinstance(x, keras.Variable)]
        if self.variables:
            self.weights = hooks.uncast(lambda: list(map(arguments.cast, self.variables)))
        others = (x for x in self.sources if not isinstance(x, keras.Variable))
        return [*self.weights, *filter(ops.is_tensor, others)]

    def draw(self) -> tuple[float, Drawn] | None:
        if any(isinstance(x, keras.random.SeedGenerator) for x in self.sources):
            own = self.layer.seed_generator.next
            seed = native.backend().fresh_seed() if self.draws_globally else own()
            vars(self.layer)["seed_generator"] = Drawn(seed)
        node = self._trial.nodes[-1]
        is_whole = isinstance(node, Dropout) and set(node.noise_shape) == {None}
        return (self.layer.rate, self.layer.seed_generator) if is_whole else None

    @property
    def is_affine(self) -> bool:
        """Whether it takes the last axis through a matrix, and at most adds a bias."""
        first, *rest = (node for node in self._trial.nodes if not isinstance(node, Cast))
        return (
            isinstance(first, Conv)
            and not first.window.size
            and all(isinstance(x, Bias) for x in rest)
        )

    def affine(self) -> tuple[Tensor, Tensor]:
        """Returns that matrix and that bias, or `None` for the bias."""
        c, read = self._trial, dict(zip(map(id, self.variables), self.weights, strict=True))

        def tensor(weight: Value) -> Tensor:
            return c.views.get(weight, lambda x: x)(read[id(c.sources[weight])])

        conv, *bias = (node for node in c.nodes if isinstance(node, Conv | Bias))
        kernel, *factors = map(tensor, conv.weights)
        if isinstance(conv, Conv) and conv.lora:
            kernel = adapted(kernel, *factors, conv.lora.scale)  # type: ignore[call-arg]
        return kernel, tensor(bias[0].weights[0]) if bias else None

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
        count, read = len(c.nodes), dict(zip(map(id, self.variables), self.weights, strict=True))
        outputs = self._convert(c, inputs)
        for weight in (x for node in c.nodes[count:] for x in node.weights):
            c.sources[weight] = read.get(id(c.sources[weight]), c.sources[weight])
        return outputs

    def _convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        y = calls.convert(c, self.layer, inputs, self.kwargs.get("training"))
        return [y, *(c.moving.popitem()[0].moments if c.moving else ())]  # type: ignore[attr-defined]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        count = len(tensors) - len(self.weights)
        state = list(zip(self.variables, tensors[count:], strict=True))
        x = list(tensors[:count]) if isinstance(self.layer, layers.Concatenate) else tensors[0]
        # Without momentum, the new statistics are those of the batch.
        moving = self._moving
        layer = hooks.copy_of(self.layer, momentum=0.0) if moving else self.layer
        state += [(each, ops.zeros(each.shape, each.dtype)) for each in moving]
        scope = keras.StatelessScope(state, initialize_variables=False)
        with hooks.listening(None), hooks.within({}), scope:
            y = hooks.unhooked(layer)(x, **self.kwargs)
        found = [*map(scope.get_current_value, moving), *[1.0] * bool(moving)]
        return [y, *(arguments.cast(each, self.outputs[-1].dtype) for each in found)]


def _own_activation(layer: keras.Layer) -> Any:
    """Keras's losses look for the logits on the very tensor that a sigmoid gives."""
    activation = getattr(layer, "activation", None)
    known = None if isinstance(activation, keras.Layer) else stock.known_activation(activation)
    return activation if not known or known.kind == "sigmoid" else None
