"""Whole models: the step that `fit` or `predict` runs, on a batch that is already on the device."""

import argparse
import contextlib
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import keras

import keras_fused as kf
from keras_fused.bench import batches, kits, measure, networks, zoo
from keras_fused.bench.benchmark import compile_stand_in
from keras_fused.native import Tensor

DEFAULT_SIDE = 224


def _reads_tokens(model: keras.Model) -> bool:
    return "int" in model.inputs[0].dtype


def _batch(model: keras.Model, rows: int) -> tuple[Tensor, Tensor]:
    """Draws inputs and labels. Up to half of each text is padding, which is the token 0."""
    shape, (*positions, classes) = (rows, *model.input_shape[1:]), model.output_shape[1:]
    y = keras.random.randint((rows, *positions), 0, classes, seed=2)
    if not _reads_tokens(model):
        return keras.random.normal(shape, dtype=model.compute_dtype, seed=1), y
    lengths = keras.random.randint((rows, 1), shape[1] // 2, shape[1] + 1, seed=3)
    tokens = keras.random.randint(shape, 1, 1000, seed=1)
    return keras.ops.where(keras.ops.arange(shape[1]) < lengths, tokens, 0), y


def _step(
    model: keras.Model, x: Tensor, y: Tensor, arguments: argparse.Namespace
) -> Callable[[], Any]:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if _reads_tokens(model):
        metrics = {"weighted_metrics": ["sparse_categorical_accuracy"]}
        model.compile(keras.optimizers.AdamW(1e-4), loss, **metrics, jit_compile=arguments.jit)
    else:
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss, jit_compile=arguments.jit)
    model.optimizer.build(model.trainable_variables)
    return measure.driver().Stepper(model, (x,) if arguments.predict else (x, y, None)).start()


def _twins(name: str, arguments: argparse.Namespace) -> dict[str, keras.Model]:
    """Builds a network from each kit, or a stock model twice and fuses one."""
    shape = networks.input_shape(name, arguments.size)
    if name in networks.NETWORKS and not arguments.fuse:
        return kits.twins(networks.NETWORKS[name], shape)
    models = {}
    for side in ("stock", "fused"):
        keras.utils.set_random_seed(0)
        models[side] = _stock(name, shape, arguments.size)
        for layer in models[side].layers:
            if arguments.frozen and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
    kf.fuse(models["fused"], recompute=arguments.recompute)
    return models


def _stock(name: str, shape: tuple[int, ...], size: int) -> keras.Model:
    if name in zoo.MODELS:
        return zoo.MODELS[name](size)
    if name in networks.NETWORKS:
        x = keras.Input(shape)
        return keras.Model(x, networks.NETWORKS[name](kits.StockKit(), x))
    options = {"weights": None, "input_shape": shape, "classifier_activation": None}
    return getattr(keras.applications, name)(**options)


def _gib(count: int | None) -> float | None:
    return count and count / 2**30


def is_users(case: str) -> bool:
    """Returns whether a case is a saved model or a `module:function`."""
    return case.endswith(".keras") or ":" in case


def _load(case: str) -> Any:
    if case.endswith(".keras"):
        return keras.saving.load_model(case)
    try:
        function = pkgutil.resolve_name(case)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"Cannot import {case}: {error}") from None
    model = function() if callable(function) and not isinstance(function, keras.Model) else function
    if not isinstance(model, keras.Model):
        raise ValueError(f"{case} must return a `keras.Model`. Received: {model!r}")
    return model


def compare_users(case: str, arguments: argparse.Namespace) -> measure.Result:
    """Runs `benchmark` on a user's model. Options that were not given leave it as it is."""
    keras.config.set_dtype_policy(arguments.policy or keras.config.floatx())
    model = _load(case)
    if arguments.jit is not None:
        if not model.compiled:
            compile_stand_in(model)
        model.jit_compile = arguments.jit
    x = batches.random_inputs(model, arguments.batch, arguments.size or DEFAULT_SIDE)
    print(
        found := kf.benchmark(
            model, x, training=not arguments.predict, recompute=arguments.recompute
        )
    )
    gib = _gib(found.stock_bytes), _gib(found.fused_bytes)
    return measure.Result(case, found.setting, found.stock_ms or math.nan, found.fused_ms, *gib)


def compare(name: str, arguments: argparse.Namespace) -> measure.Result:
    """Checks and times one network."""
    keras.config.set_dtype_policy(arguments.policy)
    keras.utils.set_random_seed(0)
    mirrored = arguments.mirrored
    with measure.driver().strategy().scope() if mirrored else contextlib.nullcontext():
        models = _twins(name, arguments)
        x, y = _batch(models["stock"], arguments.batch)
        steps = {side: _step(model, x, y, arguments) for side, model in models.items()}
    # Each side has taken one step from equal weights, so this checks the gradients too.
    measure.check(name, steps["fused"](), steps["stock"](), 0.05)
    held = [x, *models["stock"].variables, *models["stock"].optimizer.variables]
    gib = {side: _gib(measure.driver().peak_bytes(step, held)) for side, step in steps.items()}
    ms = measure.milliseconds(steps)
    setting = (
        f"{arguments.policy}, {'predict' if arguments.predict else 'train'}, "
        f"{'x'.join(map(str, x.shape))}, XLA {'on' if arguments.jit else 'off'}"
    )
    flags = ("fuse", "frozen", "mirrored", "recompute")
    setting += "".join(f", {flag}" for flag in flags if getattr(arguments, flag))
    return measure.Result(name, setting, ms["stock"], ms["fused"], gib["stock"], gib["fused"])
