"""`python -m keras_fused demo`: the four layers in a default `model.fit`, beside a stock twin."""

import argparse
import time
from typing import Any

import keras
import numpy as np

from keras_fused import extras
from keras_fused.bench import kits, networks
from keras_fused.bench.measure import positive
from keras_fused.native import info

BATCH = 64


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
    parser.add_argument("--epochs", type=positive, default=8)


def run(arguments: argparse.Namespace) -> None:
    """Trains both models from the same weights on the same batches, and prints how they did."""
    facts = dict(info.report())
    print(f"Kernels: {facts['Kernels']}")
    train, test = digits()
    keras.utils.set_random_seed(0)
    losses, summaries = {}, []
    for side, model in kits.twins(networks.digit_classifier, (8, 8, 1), momentum=0.9).items():
        print(f"Training the {side} model on {len(train[0])} digits ...", flush=True)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
        losses[side], step = _fit(model, train, arguments.epochs)
        accuracy = model.evaluate(*test, len(test[0]), verbose=0)[1]
        xla = "on" if model.jit_compile else "off"
        summaries.append(f"{side}: test accuracy {accuracy:.1%}, {step:.1f} ms a step, XLA {xla}")
    print("\nepoch  stock loss  fused loss")
    for epoch, (stock, fused) in enumerate(zip(*losses.values(), strict=True), 1):
        print(f"{epoch:5}  {stock:10.4f}  {fused:10.4f}")
    print("", *summaries, sep="\n")
