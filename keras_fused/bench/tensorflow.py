"""How the benchmark runs a step on TensorFlow."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_fused.bench import measure
from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a traced function."""
    return tf.function(function, jit_compile=jit, autograph=False)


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
