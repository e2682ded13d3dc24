"""The networks of the performance page that are written in stock layers.

Each function takes the side of an image or the length of a sequence, and its model gives logits.
"""

from collections.abc import Callable

import keras

from keras_fused.bench.zoo import classifiers, segmenters, transformers

MODELS: dict[str, Callable[[int], keras.Model]] = {
    build.__name__: build
    for module in (classifiers, segmenters, transformers)
    for build in module.MODELS
}
