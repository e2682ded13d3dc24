"""A call of stock code that is made later, with what it read at its own moment."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_fused import arguments, native
from keras_fused.frontend import hooks, stock
from keras_fused.frontend.converters import calls, refuse
from keras_fused.frontend.shapes import is_dense
from keras_fused.frontend.snapshot import Snapshot, identity
from keras_fused.ir.nodes import Bias, Cast, Conv, Dropout, Value
from keras_fused.native import Tensor
from keras_fused.runtime import Computation
from keras_fused.runtime.draws import Drawn
from keras_fused.runtime.lru import LruCache
from keras_fused.runtime.reference import adapted
from keras_fused.runtime.statistics import move_averages


class DeferredCall(abc.ABC):
    """Making one changes nothing, and raises `NotUnderstood` unless the call can be deferred.

    The call's state changes at its own moment, in `read`, `draw` and `update`. What is deferred is
    a pure function of the inputs and the weights.

    Attributes:
        activation: One that is not deferred, and must be applied to the output.
        outputs: The values that it will give.
        draws_globally: As in `Computation`.
        seed: What it has drawn, if anything.
        key: Is the same for two calls that are converted alike, given inputs of the same forms.
        callee: Is the same for two calls of one layer or function, whatever their shapes.
    """

    activation: Any = None
    draws_globally = False
    seed: Drawn | None = None

    def __init__(self, inputs: list[Tensor], outputs: list[Value], key: Hashable) -> None:
        self.inputs, self.outputs, self.key = inputs, outputs, key
        self.callee: Any = key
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


class Trial(Computation):
    """A layer's call, converted by itself. It follows from the settings and the inputs' forms.

    Attributes:
        layer: A copy with those settings, and without the `activation` that is not deferred.
    """

    def __init__(self, layer: keras.Layer, forms: Sequence[Any], training: Any) -> None:
        super().__init__()
        self.snapshot, self.activation = Snapshot([layer]), _own_activation(layer)
        linear = {"activation": keras.activations.linear} if self.activation else {}
        self.layer = hooks.copy_of(layer, activity_regularizer=None, _remat_mode=None, **linear)
        self.outputs = _convert(self, self.layer, [Value(*form) for form in forms], training)
        if all(isinstance(node, Cast) for node in self.nodes):
            refuse("it does nothing")
        sources = self.sources.values()
        self.variables = [x for x in sources if isinstance(x, keras.Variable)]
        self.tensors = [
            x for x in sources if not isinstance(x, keras.Variable) and ops.is_tensor(x)
        ]
        self.draws = any(isinstance(x, keras.random.SeedGenerator) for x in sources)


def _trial_of(layer: Any, forms: Any, training: Any, trials: LruCache[Trial] | None) -> Trial:
    if not trials:
        return Trial(layer, forms, training)
    key = identity(layer), forms, training, native.replica(), keras.config.epsilon()
    if (kept := trials.get(key)) and kept.snapshot.describes([layer]):
        return kept
    return trials.put(key, Trial(layer, forms, training))


def _convert(c: Computation, layer: keras.Layer, inputs: list[Value], training: Any) -> list[Value]:
    y = calls.convert(c, layer, inputs, training)
    return [y, *(c.moving.popitem()[0].moments if c.moving else ())]  # type: ignore[attr-defined]


class LayerCall(DeferredCall):
    """A stock layer's. A batch norm in training gives its moments too.

    Attributes:
        original: The layer that was called, of which `layer` is a copy.
    """

    def __init__(
        self, layer: keras.Layer, args: Any, kwargs: Any, trials: LruCache[Trial] | None
    ) -> None:
        inputs, _ = calls.operands(layer, args, kwargs, is_dense)
        self.kwargs = {"training": kwargs["training"]} if "training" in kwargs else {}
        forms = tuple((tuple(x.shape), arguments.dtype_of(x)) for x in inputs)
        trial = _trial_of(layer, forms, kwargs.get("training"), trials)
        super().__init__(inputs, trial.outputs, key=trial)
        self.original = layer
        self.callee = type(layer), layer.path, layer.name, forms[0][1], kwargs.get("training")
        self._trial, self.layer, self.activation = trial, trial.layer, trial.activation
        self.variables, self.draws_globally = (
            trial.variables,
            trial.draws and trial.draws_globally(),
        )

    def with_inputs(self, inputs: list[Tensor]) -> "LayerCall":
        """Returns this call as it was made, on other tensors of the same forms."""
        call = object.__new__(LayerCall)
        vars(call).update(vars(self), inputs=inputs, weights=[], layer=self._trial.layer, seed=None)
        return call

    def read(self) -> list[Tensor]:
        if self.variables:
            self.weights = hooks.uncast(lambda: list(map(arguments.cast, self.variables)))
        return [*self.weights, *self._trial.tensors]

    def draw(self) -> tuple[float, Drawn] | None:
        if not self._trial.draws:
            return None
        own = self.layer.seed_generator.next
        self.seed = Drawn(native.backend().fresh_seed() if self.draws_globally else own())
        self.layer = hooks.copy_of(self.layer, seed_generator=self.seed)
        node = self._trial.nodes[-1]
        is_whole = isinstance(node, Dropout) and set(node.noise_shape) == {None}
        return (self.layer.rate, self.seed) if is_whole else None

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
        move_averages([(self.layer, [*found, rows])])

    @property
    def _moving(self) -> list[keras.Variable]:
        measures = len(self.outputs) > 1
        return [self.layer.moving_mean, self.layer.moving_variance] if measures else []

    def convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        count, read = len(c.nodes), dict(zip(map(id, self.variables), self.weights, strict=True))
        outputs = _convert(c, self.layer, inputs, self.kwargs.get("training"))
        for weight in (x for node in c.nodes[count:] for x in node.weights):
            c.sources[weight] = read.get(id(c.sources[weight]), c.sources[weight])
        return outputs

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
