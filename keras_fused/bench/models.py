"""Whole models: the step that `fit` or `predict` runs, on a batch that is already on the device."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import keras_fused as kf
from keras_fused.bench import kits, measure, networks
from keras_fused.native import Tensor


def _step(
    model: keras.Model, x: Tensor, y: Tensor, arguments: argparse.Namespace
) -> Callable[[], Any]:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss, jit_compile=arguments.jit)
    if arguments.predict:
        model.make_predict_function()
        return lambda: model.predict_function([(x,)])
    model.optimizer.build(model.trainable_variables)
    model.make_train_function()
    batches = itertools.repeat((x, y))
    return lambda: model.train_function(batches)["loss"]


def _peak_gib(step: Callable[[], Any], resident: int) -> float | None:
    """Returns the most GPU memory that a step adds, plus `resident` bytes of its own."""
    if not tf.config.get_visible_devices("GPU"):
        return None
    measure.seconds(step)
    tf.config.experimental.reset_memory_stats("GPU:0")
    measure.seconds(step)
    memory = tf.config.experimental.get_memory_info("GPU:0")
    return (memory["peak"] - memory["current"] + resident) / 2**30


@functools.cache
def _strategy() -> Any:
    """Returns one for all cases, since the collective ops of two would share their keys."""
    return tf.distribute.MirroredStrategy()


def _twins(name: str, arguments: argparse.Namespace) -> dict[str, keras.Model]:
    """Builds a network from each kit, or a `keras.applications` model twice and fuses one."""
    shape = (arguments.size, arguments.size, 3)
    if name in networks.NETWORKS:
        return kits.twins(networks.NETWORKS[name], shape)
    options = {"weights": None, "input_shape": shape, "classifier_activation": None}
    models = {}
    for side in ("stock", "fused"):
        keras.utils.set_random_seed(0)
        models[side] = getattr(keras.applications, name)(**options)
        for layer in models[side].layers:
            if arguments.frozen and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
    kf.fuse(models["fused"])
    return models


def compare(name: str, arguments: argparse.Namespace) -> measure.Result:
    """Checks and times one network."""
    keras.config.set_dtype_policy(arguments.policy)
    keras.utils.set_random_seed(0)
    mirrored = arguments.mirrored
    with _strategy().scope() if mirrored else contextlib.nullcontext():
        models = _twins(name, arguments)
        shape = (arguments.batch, *models["stock"].input_shape[1:])
        x = keras.random.normal(shape, dtype=models["stock"].compute_dtype, seed=1)
        y = keras.random.randint((arguments.batch,), 0, 1000, seed=2)
        steps = {side: _step(model, x, y, arguments) for side, model in models.items()}
    # From equal weights, the first step gives equal losses or predictions.
    measure.check(name, steps["fused"](), steps["stock"](), 0.05)
    held = [x, *models["stock"].variables, *models["stock"].optimizer.variables]
    resident = sum(int(tf.size(each)) * tf.as_dtype(each.dtype).size for each in held)
    gib = {side: _peak_gib(step, resident) for side, step in steps.items()}
    ms = measure.milliseconds(steps)
    setting = (
        f"{arguments.policy}, {'predict' if arguments.predict else 'train'}, "
        f"{arguments.batch} x {arguments.size}², XLA {'on' if arguments.jit else 'off'}"
    )
    setting += ", frozen" * arguments.frozen + ", mirrored" * mirrored
    return measure.Result(name, setting, ms["stock"], ms["fused"], gib["stock"], gib["fused"])
