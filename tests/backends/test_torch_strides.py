"""PyTorch draws in the order of memory, so what leaves a fused group must have stock's strides."""

from unittest import mock

import keras
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from keras import layers
from portable import normal
from steps import Block, compare, step, twin
from torch.nn import functional
from torch_models import X, both

import keras_fused as kf
from keras_fused.native.torch import strides

CONVOLUTIONS = {
    "1D": ((6, 8), lambda: layers.Conv1D(8, 3)),
    "2D": ((5, 6, 8), lambda: layers.Conv2D(8, 3)),
    "2D of one channel": ((5, 6, 1), lambda: layers.Conv2D(8, 3)),
    "3D": ((4, 5, 6, 8), lambda: layers.Conv3D(8, 3)),
    "depthwise": ((5, 6, 8), lambda: layers.DepthwiseConv2D(3)),
    "depthwise 1D": ((6, 8), lambda: layers.DepthwiseConv1D(3)),
    "transposed": ((5, 6, 8), lambda: layers.Conv2DTranspose(8, 3, 2)),
    "our own block": ((6, 8), lambda: kf.FusedConvBNReLUBlock(8, 3)),
}


class Chain(keras.Model):
    def __init__(self, chain):
        super().__init__()
        self.chain = chain

    def call(self, x):
        for layer in self.chain:
            x = layer(x)
        return x


@pytest.mark.parametrize("kind", [keras.Sequential, Chain])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_dropout_without_a_seed_has_stocks_mask(name, kind):
    shape, convolution = CONVOLUTIONS[name]

    def build():
        unit = keras.Sequential([convolution(), layers.BatchNormalization(), layers.ReLU()])
        return kind([unit, layers.Dropout(0.5)])

    def run(model, x, after):
        return keras.tree.flatten([step(model, x[:rows]) for rows in (4, 4, 3, 1)])

    *_, nodes = compare(build, normal((4, *shape)), run=run, tolerance=2e-3)
    assert nodes["Norm"]


def after_a_flush(self, y, x):
    assert y.sum().isfinite()
    return functional.dropout(y.cos(), 0.5)


def on_shared_memory(self, y, x):
    left, right = y.transpose(1, 2), y[...]
    del y
    assert left.sum().isfinite()
    left.mul_(2)
    return functional.dropout(right, 0.5)


def after_a_raw_convolution(self, y, x):
    image = y.contiguous().view(4, 2, 3, 8).permute(0, 3, 1, 2)
    image = functional.conv2d(image, torch.ones(8, 8, 1, 1, device=y.device) / 8)
    return functional.dropout(image, 0.5).flatten(2).transpose(1, 2)


ACTIONS = {
    "twice": lambda self, y, x: functional.dropout(functional.dropout(y, 0.2) * 2, 0.2),
    "noise like it": lambda self, y, x: y * torch.rand_like(y),
    "after a sum": lambda self, y, x: functional.dropout(x + y) + functional.dropout(y + x),
    **{f.__name__: f for f in (after_a_flush, on_shared_memory, after_a_raw_convolution)},
}


@pytest.mark.parametrize("name", ACTIONS)
def test_a_subclass_draws_what_stock_does(name):
    *_, nodes = compare(lambda: Block(ACTIONS[name]), X)
    assert nodes["Norm"] == 2


@both
def test_other_sizes_try_no_call_again(build):
    step(model := twin(build, X, kf.fuse), X)
    with mock.patch.object(strides, "_tried", wraps=strides._tried) as tried:
        step(model, X[:3])
        assert not tried.called
        step(model, X[:1])
        assert tried.called
