"""How the benchmark runs a step on JAX."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import keras

from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a compiled function, or without `jit` the function as it is."""
    return jax.jit(function) if jit else function


def variables_in(objects: list[Any]) -> list[Any]:
    """Returns none, since all of a JAX model's are Keras's."""
    return []


def seeded() -> contextlib.AbstractContextManager[Any]:
    """Does nothing: JAX draws only from seeds that it is given."""
    return contextlib.nullcontext()


class Stepper:
    """Runs the step of `fit` on `(x, y, sample_weight)`, or that of `predict` on `(x,)`.

    A step consumes its state and gives the next, so all steps of one model share theirs.
    """

    def __init__(self, model: keras.Model, batch: tuple[Any, ...]) -> None:
        self.model, self.batch, self.trains = model, batch, len(batch) > 1
        self.state: Any = None

    def start(self) -> Callable[[], Any]:
        """Compiles the step for the model as it is now, runs it once, and returns it."""
        model = self.model
        model.train_function = model.predict_function = None
        groups = [model.trainable_variables, model.non_trainable_variables]
        if self.trains:
            # This builds the optimizer and the metrics too.
            x, y, weights = self.batch
            model.fit(x, y, len(keras.tree.flatten(x)[0]), verbose=0, sample_weight=weights)
            groups += [model.optimizer.variables, model.metrics_variables]
        else:
            model.predict_on_batch(*self.batch)
        self.state = tuple([variable.value for variable in group] for group in groups)
        function = model.train_function if self.trains else model.predict_function

        data = keras.utils.pack_x_y_sample_weight(*self.batch) if self.trains else self.batch

        def run() -> Any:
            out, self.state = function(self.state, iter([data]))
            return out

        return run


def peak_bytes(step: Callable[[], Any], held: list[Tensor]) -> None:
    """Returns nothing: JAX keeps one peak for the whole process."""
