"""Whole models: the step that `fit` or `predict` runs, on a batch that is already on the device."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import keras

import keras_fused as kf
from keras_fused.bench import kits, measure, networks
from keras_fused.native import Tensor


def _step(
    model: keras.Model, x: Tensor, y: Tensor, arguments: argparse.Namespace
) -> Callable[[], Any]:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss, jit_compile=arguments.jit)
    return measure.driver().step(model, x, None if arguments.predict else y)


def _twins(name: str, arguments: argparse.Namespace) -> dict[str, keras.Model]:
    """Builds a network from each kit, or a stock model twice and fuses one."""
    shape = networks.input_shape(name, arguments.size)
    if name in networks.NETWORKS and not arguments.fuse:
        return kits.twins(networks.NETWORKS[name], shape)
    models = {}
    for side in ("stock", "fused"):
        keras.utils.set_random_seed(0)
        models[side] = _stock(name, shape)
        for layer in models[side].layers:
            if arguments.frozen and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
    kf.fuse(models["fused"])
    return models


def _stock(name: str, shape: tuple[int, ...]) -> keras.Model:
    if name in networks.NETWORKS:
        x = keras.Input(shape)
        return keras.Model(x, networks.NETWORKS[name](kits.StockKit(), x))
    options = {"weights": None, "input_shape": shape, "classifier_activation": None}
    return getattr(keras.applications, name)(**options)


def compare(name: str, arguments: argparse.Namespace) -> measure.Result:
    """Checks and times one network."""
    keras.config.set_dtype_policy(arguments.policy)
    keras.utils.set_random_seed(0)
    mirrored = arguments.mirrored
    with measure.driver().strategy().scope() if mirrored else contextlib.nullcontext():
        models = _twins(name, arguments)
        shape = (arguments.batch, *models["stock"].input_shape[1:])
        x = keras.random.normal(shape, dtype=models["stock"].compute_dtype, seed=1)
        y = keras.random.randint((arguments.batch,), 0, 1000, seed=2)
        steps = {side: _step(model, x, y, arguments) for side, model in models.items()}
    # From equal weights, the first step gives equal losses or predictions.
    measure.check(name, steps["fused"](), steps["stock"](), 0.05)
    held = [x, *models["stock"].variables, *models["stock"].optimizer.variables]
    gib = {side: measure.driver().peak_gib(step, held) for side, step in steps.items()}
    ms = measure.milliseconds(steps)
    setting = (
        f"{arguments.policy}, {'predict' if arguments.predict else 'train'}, "
        f"{'x'.join(map(str, shape[:-1]))}, XLA {'on' if arguments.jit else 'off'}"
    )
    setting += ", fuse" * arguments.fuse + ", frozen" * arguments.frozen + ", mirrored" * mirrored
    return measure.Result(name, setting, ms["stock"], ms["fused"], gib["stock"], gib["fused"])
