"""Later steps on PyTorch skip `Layer.__call__`, but only while that would do the same again."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

from keras import layers, ops
from steps import Block, compare, step, twin
from torch_models import X, subclass

import keras_fused as kf

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def test_keras_prepares_only_the_models_call_in_a_later_step():
    step(model := twin(subclass, X, kf.fuse), X)
    with mock.patch(
        "keras.src.layers.layer.CallSpec", wraps=keras.src.layers.layer.CallSpec
    ) as spec:
        step(model, X)
    assert spec.call_count == 1


def doubled(stock):
    @functools.wraps(stock)
    def call(self, *args, **kwargs):
        return stock(self, *args, **kwargs) * (1 + isinstance(self, layers.Conv1D))

    return call


CHANGES = {
    "a hook": lambda model, _: model.convs[0].register_forward_hook(lambda *call: call[-1] * 2),
    "a regularizer": lambda model, _: setattr(model.convs[0], "activity_regularizer", ops.sum),
    "an activation": lambda model, _: setattr(model.convs[0], "activation", ops.tanh),
    "a policy": lambda model, _: setattr(model.norms[2], "dtype_policy", "float16"),
    "a mask": lambda model, _: setattr(model, "masks", True),
    "training": lambda model, _: setattr(model, "flags", {"training": False}),
    "a patched call": lambda _, patch: patch(layers.Conv1D, "call", doubled(layers.Conv1D.call)),
    "a patched base": lambda _, patch: patch(
        keras.Layer, "__call__", doubled(keras.Layer.__call__)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_some_steps_is_followed(name):
    """The dropout and the last norm inherit the `training` that the norm before them was given."""

    def action(self, y, x):
        if getattr(self, "masks", False):
            y._keras_mask = x[..., 0] > 0
        return self.dropout(self.norms[2](y, **getattr(self, "flags", {})))

    def run(model, x, _):
        found = [step(model, x + number) for number in range(2)]
        with pytest.MonkeyPatch.context() as patches:
            CHANGES[name](model, patches.setattr)
            found += [step(model, x - number) for number in range(3)]
        return keras.tree.flatten(found)

    assert compare(lambda: Block(action), X, run=run, tolerance=2e-3)[2]["Norm"] >= 6


def test_a_mask_is_handed_on_in_every_step():
    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            self.chain = [layers.Embedding(9, 8, mask_zero=True), layers.LayerNormalization()]
            self.chain += [layers.Dense(8), layers.GlobalAveragePooling1D()]

        def call(self, x):
            return functools.reduce(lambda x, layer: layer(x), self.chain, x)

    def run(model, x, _):
        return keras.tree.flatten([step(model, np.roll(x, i, 1)) for i in range(3)])

    tokens = np.array([[1, 2, 0, 0], [3, 0, 0, 0]], "int32")
    assert compare(Pooled, tokens, run=run)[2]["LayerNorm"] == 3
