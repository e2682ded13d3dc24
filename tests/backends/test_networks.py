"""Whole networks under the plans that a GPU gets. The other folders have them for TensorFlow."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, errors, normal, seeds, with_gradients
from random_networks import SHAPE, Drawing, upsampling_decoder
from steps import IS_TORCH, compare, step

import keras_fused as kf
from keras_fused.bench import zoo
from keras_fused.ir.settings import Window
from keras_fused.runtime import operations, windows

pytestmark = pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="see above")


def drawn(seed):
    return keras.Model(x := keras.Input(SHAPE), Drawing(seed)(x))


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_each_form_of_a_convolution_and_its_gradients(seed):
    rng, form = np.random.default_rng(seed), ("plain", "even", "blocks", "plain")[seed % 4]
    rank, depthwise = (
        2 if form != "plain" else rng.integers(1, 4),
        seed % 8 == 0 and form == "plain",
    )
    rank = min(rank, 2) if depthwise else rank
    size, strides, dilation = (rng.integers(1, top, rank).tolist() for top in (5, 4, 3))
    size = [1] * rank if seed % 4 == 3 else size
    strides = [2, 2] if form == "blocks" else strides[:1] * rank if depthwise else strides
    dilation = dilation if form == "plain" and max(strides) == 1 else [1] * rank
    padding = "same" if seed % 3 else tuple(map(tuple, rng.integers(0, 4, (rank, 2)).tolist()))
    settings = {"window": Window.of(size, strides, padding, dilation), "depthwise": depthwise}
    x, kernel = (
        ops.array(normal((2, *rng.integers(8, 13, rank), 3))),
        ops.array(normal((*size, 3, 2))),
    )
    expected = with_gradients(functools.partial(windows.convolve, **settings), x, kernel)
    settings["form"] = form
    y = operations.conv(x, kernel, **settings)
    grad = ops.cast(ops.cast(normal(tuple(y.shape), 99), "bfloat16"), "float32")
    passes = operations.conv_input_grad, operations.conv_kernel_grad
    assert_near([y, *(each(grad, x, kernel, **settings) for each in passes)], expected)


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_a_transposed_convolution_and_its_gradients(seed):
    rng, padding = np.random.default_rng(seed), ("same", "valid")[seed % 2]
    size, strides, dilation = (rng.integers(1, top, 1 + seed % 3).tolist() for top in (6, 4, 3))
    dilation = dilation if max(strides) == 1 else [1] * len(size)
    x, kernel = normal((2, *rng.integers(1, 6, len(size)), 3)), normal((*size, 2, 3))
    stock = functools.partial(ops.conv_transpose, strides=strides, dilation_rate=dilation)
    expected = with_gradients(functools.partial(stock, padding=padding), x, kernel)
    window = Window.of(size, strides, padding, dilation)._replace(transposed=True)
    given = ops.array(x), ops.array(kernel)
    y = operations.conv(
        *given, **(settings := {"window": window, "depthwise": False, "form": "plain"})
    )
    grad = ops.cast(ops.cast(normal(tuple(y.shape), 99), "bfloat16"), "float32")
    passes = operations.conv_input_grad, operations.conv_kernel_grad
    assert_near([y, *(each(grad, *given, **settings) for each in passes)], expected)


@pytest.mark.implicit_gemm
@pytest.mark.parametrize("seed", seeds(10, 100))
def test_a_transposed_convolution_on_the_kernels(seed, generation, pretend):
    """A crop on the wrong side would be off by far more than TF32 is."""
    pretend(gpu=True, xla=False, implicit_gemm="always")
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    size, strides = rng.integers(2, 5, rank).tolist(), rng.integers(1, 3, rank).tolist()
    dilation, filters = 2 if max(strides) == 1 else 1, int(rng.choice([3, 8, 24]))
    shape = (*rng.integers(2, 6, rank).tolist(), 16)

    def build():
        transposed = getattr(layers, f"Conv{rank}DTranspose")(
            filters, size, strides, ("same", "valid")[seed % 2], dilation_rate=dilation
        )
        y = ops.silu(layers.BatchNormalization()(x := keras.Input(shape)))
        return keras.Model(x, ops.silu(layers.BatchNormalization()(transposed(y))))

    assert compare(build, normal((4, *shape)), tolerance=1e-2)[2]


@pytest.mark.parametrize("seed", seeds(8, 150))
def test_a_random_network_equals_stock(seed, pretend):
    pretend(gpu=seed % 2 == 0, xla=False)
    x, recompute = normal((4, *SHAPE)), seed % 3 == 0

    def run(model, x, _):
        """PyTorch replays its calls from the third step on."""
        return keras.tree.flatten([step(model, x + i) for i in range(1 + 2 * IS_TORCH)])

    assert compare(lambda: drawn(seed), x, run=run, tolerance=2e-3, recompute=recompute)[2]


@pytest.mark.usefixtures("free_terms")
@pytest.mark.parametrize("seed", seeds(6, 60))
def test_a_decoder_that_upsamples_equals_stock(seed, pretend):
    pretend(gpu=seed % 3 > 0, xla=False)
    build = functools.partial(upsampling_decoder, seed)
    assert compare(build, normal((4, *build().input_shape[1:])), tolerance=2e-3)[2]


@pytest.mark.release
@pytest.mark.parametrize("name", ["resnet18", "resnet1d", "unet", "yolo"])
def test_the_benchmarks_networks_equal_stock(name, pretend):
    """A few ReLUs flip in such depths, so the gradients are held to their whole length."""
    pretend(gpu=True, xla=False)
    build = functools.partial(zoo.MODELS[name], 64)
    x, found = normal((4, *build().input_shape[1:])), []
    for prepare in (lambda model: model, kf.fuse):
        keras.utils.set_random_seed(0)
        found.append(step(prepare(build()), x))
    error, size = errors(*found)
    assert np.linalg.norm(error) < 2e-2 * np.linalg.norm(size)
