"""How the benchmark runs a step on TensorFlow."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_fused.bench import measure
from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a traced function."""
    return tf.function(function, jit_compile=jit)


def step(model: keras.Model, x: Tensor, y: Tensor) -> Callable[[], Any]:
    """Returns the step of `fit`, or without `y` that of `predict`."""
    if y is None:
        model.make_predict_function()
        return lambda: model.predict_function([(x,)])
    model.optimizer.build(model.trainable_variables)
    model.make_train_function()
    batches = itertools.repeat((x, y))
    return lambda: model.train_function(batches)["loss"]


def peak_gib(step: Callable[[], Any], held: list[Tensor]) -> float | None:
    """Returns the most GPU memory that a step adds, plus that of the tensors which it holds."""
    if not tf.config.get_visible_devices("GPU"):
        return None
    measure.seconds(step)
    tf.config.experimental.reset_memory_stats("GPU:0")
    measure.seconds(step)
    memory = tf.config.experimental.get_memory_info("GPU:0")
    resident = sum(int(tf.size(each)) * tf.as_dtype(each.dtype).size for each in held)
    return (memory["peak"] - memory["current"] + resident) / 2**30


@functools.cache
def strategy() -> Any:
    """Returns one for all cases, since the collective ops of two would share their keys."""
    return tf.distribute.MirroredStrategy()
