"""Bilinear upsampling inside a region, which needs XLA."""

import keras
import pytest
from keras import layers, ops
from portable import assert_near, normal, with_gradients
from small_networks import conv, conv_block
from steps import IS_TORCH, compare

import keras_fused as kf
from keras_fused.runtime import interpolation

pytestmark = pytest.mark.skipif(IS_TORCH, reason="PyTorch has a kernel for it")


@pytest.fixture(autouse=True)
def _under_xla(pretend):
    pretend(xla=True, onednn=False)


def bilinear(x, size=2, **options):
    return layers.UpSampling2D(size, interpolation="bilinear", **options)(x)


@pytest.mark.parametrize("cells", [(2, 2), (1, 3), (4, 1), (5, 8)])
@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (1, 1, 2, 8), (0, 2, 2, 8)])
def test_both_passes_equal_the_backends(shape, cells):
    x = ops.array(normal(shape))
    y = interpolation.bilinear(x, cells)
    assert tuple(y.shape) == (shape[0], shape[1] * cells[0], shape[2] * cells[1], shape[3])
    grad = ops.cast(ops.cast(normal(tuple(y.shape), 99), "bfloat16"), "float32")
    found = interpolation.bilinear_grad(grad, cells)
    assert tuple(found.shape) == shape
    if shape[0]:
        assert_near([y, found], with_gradients(lambda x: bilinear(x, cells), x))


def unet():
    skip = conv_block(x := keras.Input((6, 4, 8)))
    y = bilinear(conv_block(layers.AveragePooling2D(2)(skip), 16, 3))
    return keras.Model(x, conv_block(layers.Concatenate()([y, skip]), 8, 3))


def without_norms():
    x = keras.Input((3, 4, 8))
    return keras.Model(x, conv(bilinear(conv(x, 40, activation="tanh"), (2, 3)), 40))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("build", [unet, without_norms])
def test_it_is_inside_the_region(build, policy):
    keras.config.set_dtype_policy(policy)
    (region,) = kf.fusion_report(build()).fused
    assert "bilinear upsampling" in region.note
    tolerance = 1e-4 if policy == "float32" else 5e-2
    compare(build, normal((4, *build().input_shape[1:])), tolerance=tolerance)
