"""`python -m keras_fused demo`: a small MobileNet in a default `model.fit`, stock and fused."""

import argparse
import time
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_fused import extras, fuse
from keras_fused.bench import measure
from keras_fused.native import Tensor, info

BATCH = 64


def network(zoom: int) -> keras.Model:
    """Returns three inverted residual blocks in stock layers, which enlarge the digits first."""

    def norm(x: Tensor) -> Tensor:
        return layers.BatchNormalization(momentum=0.8)(x)

    digit = keras.Input((8, 8, 1))
    x = layers.UpSampling2D(zoom, interpolation="bilinear")(digit)
    x = layers.ReLU(6)(norm(layers.Conv2D(16, 3, padding="same", use_bias=False)(x)))
    for width in (16, 32, 64):
        x = layers.ReLU(6)(norm(layers.Conv2D(6 * x.shape[-1], 1, use_bias=False)(x)))
        x = layers.ReLU(6)(norm(layers.DepthwiseConv2D(3, 2, "same", use_bias=False)(x)))
        x = norm(layers.Conv2D(width, 1, use_bias=False)(x))
    x = layers.Flatten()(layers.AveragePooling2D(x.shape[1] // 2)(x))
    return keras.Model(digit, layers.Dense(10)(x))


def _epoch(model: keras.Model, data: Any) -> tuple[float, float]:
    """Returns the loss, and a step's milliseconds. Only a whole epoch waits for a GPU."""
    times: list[float] = []

    def note(*_: Any) -> None:
        times.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_epoch_end=note)
    (loss,) = model.fit(*data, BATCH, verbose=0, callbacks=[clock], shuffle=False).history["loss"]
    return loss, (times[1] - times[0]) * 1000 / (len(data[0]) // BATCH)


def digits() -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Returns scikit-learn's handwritten digits as 1,408 training and 389 test images of 8x8."""
    extras.require("demo", "sklearn")
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = (data.images[order, ..., None] / 16).astype("float32"), data.target[order]
    return (images[:1408], labels[:1408]), (images[1408:], labels[1408:])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument("--epochs", type=measure.positive, default=5)


def _memory(model: keras.Model, batch: list[np.ndarray]) -> int | None:
    """Returns the most GPU memory that a training step takes, where the backend can tell."""
    held = [*model.variables, *model.optimizer.variables]
    return measure.driver().peak_bytes(lambda: model.fit(*batch, BATCH, verbose=0).history, held)


def run(arguments: argparse.Namespace) -> None:
    """Trains both models from the same weights on the same batches, and prints how they did."""
    kernels = dict(info.report())["Kernels"]
    print(f"Kernels: {kernels}")
    train, test = digits()
    # A GPU needs larger images to have any work, and is used in mixed precision.
    on_gpu = "CUDA" in kernels
    keras.config.set_dtype_policy("mixed_float16" if on_gpu else "float32")
    models = {}
    for side in ("stock", "fused"):
        keras.utils.set_random_seed(0)
        models[side] = model = network(zoom=16 if on_gpu else 4)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # At a constant rate the moving statistics lag, and the accuracy swings by a tenth.
        rate = keras.optimizers.schedules.CosineDecay(
            2e-3, arguments.epochs * len(train[0]) // BATCH
        )
        optimizer = keras.optimizers.Adam(rate)
        (fuse(model) if side == "fused" else model).compile(optimizer, loss, metrics=["accuracy"])
    print(f"Training both models on {len(train[0])} digits. The first epoch compiles them.")
    print("\nepoch  stock loss  fused loss", flush=True)
    times = []
    for epoch in range(1, arguments.epochs + 1):
        # The models take turns, so that whatever else the machine does falls on both alike.
        losses, milliseconds = zip(*(_epoch(each, train) for each in models.values()), strict=True)
        print("{:5}  {:10.4f}  {:10.4f}".format(epoch, *losses), flush=True)
        times.append(milliseconds)
    steps = np.median(times[1:] or times, axis=0)
    accuracies = [each.evaluate(*test, len(test[0]), verbose=0)[1] for each in models.values()]
    batch = [each[:BATCH] for each in train]
    sizes = [_memory(model, batch) if on_gpu else None for model in models.values()]
    print()
    rows = zip(models.items(), accuracies, steps, sizes, strict=True)
    for (side, model), accuracy, step, size in rows:
        memory = f", {size / 2**30:.2f} GiB" if size else ""
        xla = "on" if model.jit_compile else "off"
        print(f"{side}: test accuracy {accuracy:.1%}, {step:.1f} ms a step{memory}, XLA {xla}")
    before, after = sizes
    share = f", in {after / before:.2f} of the memory" if before and after else ""
    print(f"{steps[0] / steps[1]:.2f}x the speed{share}.")
