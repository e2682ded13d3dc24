"""The depthwise kernels in 16 bits, which a GPU runs on tensor cores over packed images.

They are held to the same calls in float64 on a CPU, which test_depthwise.py holds to stock layers.
"""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_accurate, f64
from kernel_calls import EPSILON, SMALL_WINDOWS, dtype_of, real
from portable import seeds

from keras_fused import native

# The identity, ReLU, ReLU6, a leaky ReLU, SiLU and hard SiLU, as kind, slope and ceiling.
ACTIVATIONS = [(0, 1, np.inf), (0, 0, np.inf), (0, 0, 6), (0, 0.25, np.inf), (1, 0, 0), (2, 0, 0)]


def activation(rng, prefix=""):
    kind, slope, ceiling = ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
    found = {"activation": kind, "slope": real(slope), "ceiling": real(ceiling)}
    return {prefix + name: value for name, value in found.items()}


def random_calls(rng, size, stride):
    """Returns the arguments of both passes. A tile is 32 pixels wide, and has up to 32 channels."""
    sides, width = size + rng.choice([0, 1, 4, 11, 25, 70], 2), 8 * int(rng.integers(1, 12))
    batch = int(rng.integers(2, 3 + 12000 // sides.prod()))
    zeros = rng.integers(0, size, (2, 2))
    window = {"size_h": size, "size_w": size, "stride_h": stride, "stride_w": stride}
    if rng.random() < 0.5:
        window["same"], outputs = 1, -(-sides // stride)
    else:
        window |= dict(zip(("top", "bottom", "left", "right"), zeros.flat, strict=True))
        outputs = (sides + zeros.sum(1) - size) // stride + 1

    def normal(*shape, mean=0):
        """Every 16-bit dtype holds these numbers."""
        return np.round((rng.normal(size=shape) + mean) * 16) / 16

    shared = {"x": normal(batch, *sides, width), "weight": normal(size, size, width, 1, mean=1) / 8}
    shared |= {name: int(value) for name, value in window.items()} | activation(rng)
    shared |= {"x_norm": normal(6, width, mean=0.5)} if rng.random() < 0.7 else {}
    measured = {"gamma": normal(width), "beta": normal(width), **EPSILON}
    y, backward = normal(batch, *outputs, width), {"grad": normal(batch, *outputs, width, mean=1)}
    if (form := rng.integers(4 - (size == 7))) > 0:
        backward["norm"] = normal(6, width, mean=0.5)
    if form > 1:
        backward |= {"y": y, "grad_beta": normal(width), "grad_gamma": normal(width)}
    if form > 2:
        backward |= {"factor": normal(batch, width, mean=1), "shift": normal(batch, width) * 8}
        backward |= activation(rng, "y_")
    return shared | (measured if rng.random() < 0.7 else {}), shared | backward


def results(kernel, arguments, dtype):
    given = {
        name: tf.constant(x, dtype_of(name, dtype)) if isinstance(x, np.ndarray) else x
        for name, x in arguments.items()
    }
    found = native.call(kernel, **given)._asdict()
    return {name: f64(x) for name, x in found.items() if x is not None and x.shape.num_elements()}


def both(kernel, arguments, dtype):
    with tf.device("CPU"):
        exact = results(kernel, arguments, "float64")
    return results(kernel, arguments, dtype), exact


@pytest.mark.parametrize("seed", seeds(120, 1200))
def test_any_images_and_operands(seed, limits):
    rng, dtype = np.random.default_rng(seed), ("float16", "bfloat16")[seed // 6 % 2]
    limits(0, (0, 2)[seed // 12 % 2])  # so that a block walks through many images
    for kernel, arguments in zip(
        ("Depthwise", "DepthwiseGrad"), random_calls(rng, *SMALL_WINDOWS[seed % 6]), strict=True
    ):
        ours, exact = both(kernel, arguments, dtype)
        for name in exact:
            assert_accurate(ours[name], exact[name], dtype, name=name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("size", "stride"), SMALL_WINDOWS)
def test_a_bad_element_reaches_only_its_windows(size, stride, dtype):
    """Other channels share its matrix, and other images its tile."""
    forward, backward = random_calls(np.random.default_rng(size), size, stride)
    linear = {"activation": 0, "slope": real(1), "ceiling": real(np.inf)}
    for kernel, arguments, spoiled, result in [
        ("Depthwise", forward | linear, "x", "out"),
        ("DepthwiseGrad", backward | linear | {"factor": None, "shift": None}, "grad", "grad_z"),
    ]:
        x = arguments[spoiled] = arguments[spoiled].copy()
        x[0, 0, -1, 3], x[1, x.shape[1] // 2, 0, 6] = np.nan, np.inf
        ours, exact = (found[result] for found in both(kernel, arguments, dtype))
        np.testing.assert_array_equal(np.isfinite(ours), is_finite := np.isfinite(exact))
        assert not is_finite.all()
        assert_accurate(ours[is_finite], exact[is_finite], dtype)
