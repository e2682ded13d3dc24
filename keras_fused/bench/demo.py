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


def _fit(model: keras.Model, data: Any, epochs: int) -> tuple[list[float], float]:
    """Returns the losses, and a step's milliseconds. Only a whole epoch waits for a GPU."""
    ends = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    losses = model.fit(*data, BATCH, epochs, 0, [clock], shuffle=False).history["loss"]
    steps = np.diff(ends) * 1000 / (len(data[0]) // BATCH)
    return losses, np.median(steps[1:] if epochs > 1 else steps)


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
    parser.add_argument("--epochs", type=measure.positive, default=4)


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
    losses, steps, sizes, summaries = {}, {}, {}, []
    for side in ("stock", "fused"):
        print(f"Training the {side} model on {len(train[0])} digits ...", flush=True)
        keras.utils.set_random_seed(0)
        model = network(zoom=16 if on_gpu else 4)
        if side == "fused":
            fuse(model)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
        losses[side], steps[side] = _fit(model, train, arguments.epochs)
        accuracy = model.evaluate(*test, len(test[0]), verbose=0)[1]
        sizes[side] = _memory(model, [each[:BATCH] for each in train]) if on_gpu else None
        memory = f", {size / 2**30:.2f} GiB" if (size := sizes[side]) else ""
        summaries.append(
            f"{side}: test accuracy {accuracy:.1%}, {steps[side]:.1f} ms a step{memory}, "
            f"XLA {'on' if model.jit_compile else 'off'}"
        )
    print("\nepoch  stock loss  fused loss")
    for epoch, (stock, fused) in enumerate(zip(*losses.values(), strict=True), 1):
        print(f"{epoch:5}  {stock:10.4f}  {fused:10.4f}")
    before, after = sizes.values()
    memory = f", in {after / before:.2f} of the memory" if before and after else ""
    print("", *summaries, f"{steps['stock'] / steps['fused']:.2f}x the speed{memory}.", sep="\n")
