"""What `check` runs in a process of its own, which sees one device."""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
from keras import ops

from keras_fused import fuse, native
from keras_fused.check import families
from keras_fused.native import Tensor, info


class Outcome(NamedTuple):
    """The largest error of the output and the gradients, and the kernels that gave them."""

    error: float
    kernels: frozenset[str]


def start(gpu: str | None) -> int:
    """Prepares for one GPU, or with an empty name for the CPU. Returns the process's id."""
    logging.disable(logging.WARNING)
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Each shape runs once, so timing the backend's algorithms for it would take the longest.
    os.environ["TF_CUDNN_USE_AUTOTUNE"] = "0"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    if gpu == "" and keras.backend.backend() == "jax":
        import jax

        jax.config.update("jax_platforms", "cpu")
    return os.getpid()


def describe() -> tuple[list[tuple[str, str]], list[str] | None]:
    """Returns the lines of `info`, and the names of the GPUs unless there are no kernels."""
    with native.kernels("native"):
        lines = info.report()
    has_kernels = "Cure" not in dict(lines)
    return lines, [gpu.name for gpu in native.load().gpus] if has_kernels else None


def compare(family: str, dtype: str) -> Outcome:
    """Runs a family's network on the kernels, and measures it against the reference."""
    (weights, expected), backend = _reference(family), native.backend()
    model = families.build(family, dtype)
    model.set_weights(weights)  # since PyTorch draws others on a GPU
    with (
        native.kernels("native"),
        warnings.catch_warnings(action="ignore"),  # that there is nothing but our layers to fuse
        mock.patch.object(backend, "call", wraps=backend.call) as call,
    ):
        # One dtype goes through XLA on TensorFlow too, as `fit` does on a GPU.
        compiles = dtype == "float16" and bool(native.load().gpus)
        found = _results(fuse(model), compiles)
    sizes = np.array([np.linalg.norm(x) for x in expected])
    errors = np.array([np.linalg.norm(a - b) for a, b in zip(found, expected, strict=True)])
    # Batch norm cancels some gradients nearly to zero, so those are held to the size of the others.
    error = np.max(errors / np.maximum(sizes, np.median(sizes)))
    return Outcome(float(error), frozenset(each.args[0] for each in call.call_args_list))


@functools.cache
def _reference(family: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Gives the weights, and results in float32 from the CPU, with none of the GPU's libraries."""
    cpu = "cpu" if native.is_eager_backend() else "cpu:0"  # which PyTorch takes for another device
    with native.kernels("reference"), keras.device(cpu):
        model = families.build(family, "float32")
        return model.get_weights(), _results(model, False)


def _results(model: keras.Model, compiles: bool) -> list[np.ndarray]:
    """Returns the output in training, the gradients of the input and weights, and the inference."""
    state = [variable.value for variable in model.non_trainable_variables]

    def forward(x: Tensor, *weights: Tensor, training: bool = True) -> Tensor:
        return model.stateless_call(weights, state, x, training=training)[0]

    def run(grad: Tensor, *given: Tensor) -> list[Tensor]:
        gradients = native.backend().vjp(forward, given, grad)
        return [forward(*given), *gradients, forward(*given, training=False)]

    is_jax = keras.backend.backend() == "jax"
    step: Callable[..., Any] = native.backend().compiled(run) if compiles or is_jax else run
    # PyTorch would otherwise differentiate the gradients too, and take the reference's for that.
    weights = [ops.stop_gradient(variable.value) for variable in model.trainable_variables]
    found = step(_numbers(model.output, 1), _numbers(model.input, 2), *weights)
    return [ops.convert_to_numpy(ops.cast(x, "float32")).astype("float64") for x in found]


def _numbers(like: keras.KerasTensor, seed: int) -> Tensor:
    """Returns random numbers that every dtype holds exactly."""
    values = np.random.default_rng(seed).normal(size=like.shape).clip(-3.9, 3.9)
    return ops.cast(np.float32(np.round(values * 64) / 64), like.dtype)
