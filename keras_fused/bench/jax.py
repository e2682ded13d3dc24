"""How the benchmark runs a step on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import keras

from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a compiled function, or without `jit` the function as it is."""
    return jax.jit(function) if jit else function


def step(model: keras.Model, x: Tensor, y: Tensor) -> Callable[[], Any]:
    """Returns the step of `fit`, or without `y` that of `predict`."""
    variables = [model.trainable_variables, model.non_trainable_variables]
    if y is None:
        model.predict_on_batch(x)
    else:
        model.train_on_batch(x, y)  # which builds the optimizer and the metrics
        variables += [model.optimizer.variables, model.metrics_variables]
    state = tuple([variable.value for variable in group] for group in variables)

    def run() -> Any:
        nonlocal state
        if y is None:
            out, state = model.predict_function(state, iter([(x,)]))
            return out
        logs, state = model.train_function(state, iter([(x, y, None)]))
        return logs["loss"]

    return run


def peak_gib(step: Callable[[], Any], held: list[Tensor]) -> None:
    """Returns nothing: JAX keeps one peak for the whole process."""
