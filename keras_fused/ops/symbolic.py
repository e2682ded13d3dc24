"""Lets an op take Keras's symbolic tensors, so that it can stand in a Functional model."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import keras

from keras_fused.frontend import dynamo
from keras_fused.frontend.shapes import abstractly

P = ParamSpec("P")


@keras.saving.register_keras_serializable("keras_fused")
class SymbolicOp(keras.Operation):
    """A node of a Functional model that calls one of the ops."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return dynamo.FUNCTIONS[self.function](*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Keras would trace the numbers in a tuple too."""
        return abstractly(self.call, args, kwargs)


def symbolic(function: Callable[P, Any]) -> Callable[P, Any]:
    """Decorates an op, so that a call on a `KerasTensor` adds a node to the graph."""
    dynamo.FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Any:
        if any(isinstance(value, keras.KerasTensor) for value in (*args, *kwargs.values())):
            return SymbolicOp(function.__name__)(*args, **kwargs)
        if dynamo.is_dynamo():
            return dynamo.call_function(function, args, kwargs)
        return function(*args, **kwargs)

    return dispatch
