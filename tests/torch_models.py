"""A small model for the tests on PyTorch, as a graph and as a subclass."""

import keras
import pytest
from keras import layers, ops
from portable import normal
from steps import Block

X = normal((4, 6, 8))


def graph():
    x = inputs = keras.Input(X.shape[1:])
    for index in range(2):
        y = layers.BatchNormalization(name=f"norm{index}")(layers.Conv1D(8, 3, padding="same")(x))
        x = layers.Activation("silu")(y + x)
    return keras.Model(inputs, x)


def subclass():
    return Block(lambda self, y, x: ops.silu(y + x))


def norm_of(model):
    return model.norms[0] if isinstance(model, Block) else model.get_layer("norm0")


both = pytest.mark.parametrize("build", [graph, subclass])


def gradients(model):
    return [x.value.grad for x in model.trainable_variables if x.value.grad is not None]
