"""How the benchmark runs a step on TensorFlow."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from keras_fused.bench import measure
from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a traced function."""
    return tf.function(function, jit_compile=jit, autograph=False)


def variables_in(objects: list[Any]) -> list[Any]:
    """Returns TensorFlow's own variables among or in some objects, and its global generator's."""
    generators = [x for x in objects if isinstance(x, tf.random.Generator)]
    modules = [x for x in objects if isinstance(x, tf.Module)]
    found = [x for x in objects if isinstance(x, tf.Variable)]
    found += [each.state for each in (tf.random.get_global_generator(), *generators)]
    return found + [x for module in modules for x in module.variables]


@contextlib.contextmanager
def seeded() -> Iterator[list[str]]:
    """Makes `tf.random` repeat its draws. Yields the ops that drew, which XLA would not repeat."""

    def note(kind: str, *_: Any, graph: Any = None, **__: Any) -> None:
        if graph and re.match("Random|Multinomial|(Parameterized)?TruncatedNormal", kind):
            draws.append(kind)

    draws: list[str] = []
    before = {name: getattr(context.context(), name, None) for name in ("_seed", "_rng")}
    tf.random.set_seed(0)
    op_callbacks.add_op_callback(note)
    try:
        yield draws
    finally:
        op_callbacks.remove_op_callback(note)
        vars(context.context()).update(before)


class Stepper:
    """Runs the step of `fit` on `(x, y, sample_weight)`, or that of `predict` on `(x,)`."""

    def __init__(self, model: keras.Model, batch: tuple[Any, ...]) -> None:
        self.model, self.batch = model, batch

    def start(self) -> Callable[[], Any]:
        """Compiles the step for the model as it is now, runs it once, and returns it."""
        model = self.model
        if len(self.batch) == 1:
            model.make_predict_function(force=True)
            step = functools.partial(model.predict_function, [self.batch])
        else:
            model.make_train_function(force=True)
            batches = itertools.repeat(keras.utils.pack_x_y_sample_weight(*self.batch))
            step = functools.partial(model.train_function, batches)
        step()
        return step


def peak_bytes(step: Callable[[], Any], held: list[Tensor]) -> int | None:
    """Returns the most GPU memory that a step adds, plus that of the tensors which it holds."""
    if not tf.config.get_visible_devices("GPU"):
        return None
    measure.seconds(step)
    tf.config.experimental.reset_memory_stats("GPU:0")
    measure.seconds(step)
    memory = tf.config.experimental.get_memory_info("GPU:0")
    resident = sum(math.prod(each.shape) * tf.as_dtype(each.dtype).size for each in held)
    return int(memory["peak"] - memory["current"] + resident)


@functools.cache
def strategy() -> Any:
    """Returns one for all cases, since the collective ops of two would share their keys."""
    return tf.distribute.MirroredStrategy()
