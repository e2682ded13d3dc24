"""Convolutions that read the input of an upsampling, or the parts of a concatenation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import (
    assert_as_accurate,
    assert_same,
    batch_for,
    calls_of,
    check_fused,
    model_of,
    results,
)
from helpers import HAS_GPU, f64
from keras import layers, ops
from portable import seeds
from random_networks import upsampling_decoder
from samples import randomize
from small_networks import conv, conv_block, norm

import keras_fused as kf
from keras_fused import planner

H100 = planner.Target(gpu=True, generations=frozenset({90}), xla=True)


def terms_in(model, target=H100):
    return calls_of(model, target).count("term_kernel")


@pytest.mark.usefixtures("float64", "free_terms")
@pytest.mark.parametrize("seed", seeds(12, 120))
def test_equals_stock(seed, pretend):
    randomize(model := upsampling_decoder(seed))
    assert terms_in(model, planner.Target()) >= 2
    x, training = batch_for(model), seed % 5 > 0
    stock = results(model, x, training)
    pretend(xla=seed % 3 == 0, onednn=False, lean=seed % 10 == 0)
    assert_same(results(kf.fuse(model), x, training, False), stock)
    assert_same(results(kf.fuse(model, recompute=True), x, training), stock)


@pytest.mark.usefixtures("free_terms")
@pytest.mark.parametrize("seed", seeds(6, 60))
def test_on_the_matrix_kernels(seed, generation, pretend, request):
    training = seed % 5 > 0
    pretend(gpu=True, xla=seed % 2 == 0, onednn=False, lean=not training)
    policy = ["mixed_float16", "mixed_bfloat16", "float32"][seed % 3]
    if policy == "mixed_bfloat16" and seed % 4 == 3 and not HAS_GPU:
        policy = "mixed_float16"  # since oneDNN can give a stock `Conv3D` a gradient with NaN
    count = 20 if request.node.get_closest_marker("release") else 5
    assert_as_accurate(lambda: upsampling_decoder(seed), policy, training, count)


def twice(x):
    return layers.UpSampling2D()(x)


def joined(x):
    return layers.Concatenate()([twice(x), conv_block(twice(x), 16, 2)])


def with_a_projection(x):
    x = twice(x)
    return ops.relu(norm(conv(x, 16)) + norm(conv(x, 16, 1)))


CASES = {  # what follows a block, and its number of terms
    "padding of its own": (lambda x: layers.Conv2D(8, 3)(layers.ZeroPadding2D()(twice(x))), 1),
    "two convolutions": (with_a_projection, 2),
    "a sum that reads it too": (lambda x: norm(conv(x := twice(x))) + x, 1),
    "one part twice": (lambda x: conv(layers.Concatenate()([x := twice(x), x])), 2),
    "a pool after it": (lambda x: layers.MaxPooling2D(3, 2)(conv_block(joined(x), 8, 3)), 2),
    "large cells before 1x1": (lambda x: conv_block(layers.UpSampling2D((3, 4))(x)), 1),
    "large cells": (lambda x: conv_block(layers.UpSampling2D(3)(x), 8, 3), 0),
    "no padding": (lambda x: norm(layers.Conv2D(8, 3)(twice(x))), 0),
    "an even window": (lambda x: conv_block(twice(x), 8, 2), 0),
    "strides": (lambda x: norm(conv(twice(x), strides=2)), 0),
    "dilation": (lambda x: norm(conv(twice(x), dilation_rate=2)), 0),
    "groups": (lambda x: norm(conv(twice(x), groups=2)), 0),
    "a shared concatenation": (lambda x: norm(conv(x := joined(x), 24)) + x, 0),
}


@pytest.mark.usefixtures("float64", "free_terms", "as_on_a_cpu")
@pytest.mark.parametrize("name", CASES)
def test_which_convolutions_can(name):
    network, count = CASES[name]
    model = model_of(lambda x: network(conv_block(x)), (3, 4, 8))
    assert terms_in(model) == count
    check_fused(model)


@pytest.mark.usefixtures("float64", "free_terms", "as_on_a_cpu")
@pytest.mark.parametrize(("size", "count"), [(1, 1), (3, 0)])
def test_a_window_needs_the_size_of_the_image(size, count):
    model = model_of(lambda x: conv_block(twice(conv_block(x)), 8, size), (None, None, 8))
    assert terms_in(model) == count
    check_fused(model)


@pytest.mark.parametrize(("batch", "count"), [(2, 0), (4096, 2)])
def test_a_small_concatenation_is_not_worth_the_launches(batch, count):
    x = keras.Input((8, 8, 32), batch)
    assert terms_in(keras.Model(x, conv_block(joined(conv_block(x, 32)), 32, 3))) == count


@pytest.mark.usefixtures("as_on_a_cpu")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_same_pixels(value):
    model = model_of(lambda x: conv(twice(conv(x, size=1)), 8, (3, 5)), (6, 7, 8))
    assert terms_in(model, planner.Target()) == 1
    x = f64(batch_for(model))
    x[0, 2, 3, 1] = x[1, 0, 6, 5] = value
    with tf.device("CPU"):
        stock = f64(model(x, training=True))
    ours = f64(kf.fuse(model)(x, training=True))
    assert 0 < np.isfinite(stock).mean() < 1
    np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(stock))


def with_a_skip(has_norms):
    def block(x, filters):
        return conv_block(x, filters, 3) if has_norms else conv(x, filters, activation="relu")

    skip = block(inputs := keras.Input((6, 8, 16)), 16)
    x = layers.Conv2DTranspose(24, 2, 2)(block(layers.AveragePooling2D(2)(skip), 32))
    return keras.Model(inputs, block(block(layers.Concatenate()([x, skip]), 32), 16))


@pytest.mark.implicit_gemm
@pytest.mark.usefixtures("free_terms")
@pytest.mark.parametrize("has_norms", [True, False])
def test_a_skip_connection_is_not_copied(has_norms, generation, pretend):
    pretend(gpu=True, xla=True, onednn=False)
    keras.config.set_dtype_policy("mixed_bfloat16")
    assert terms_in(with_a_skip(has_norms)) == 2
    assert_as_accurate(lambda: with_a_skip(has_norms), "mixed_bfloat16", True)
