"""The kernels check their own operands."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, normal

import keras_fused as kf
from keras_fused import native

WIDE, NARROW, NORM, WEIGHT = (2, 4, 4, 8), (2, 4, 4, 4), (6, 8), (4, 8)
POOLED = (2, 2, 2, 8)
WINDOW = {"size_h": 2, "size_w": 2, "stride_h": 2, "stride_w": 2}
BATCH_NORM = {"gamma": (8,), "beta": (8,)}
SUMS = {"x": WIDE, "norm": NORM, "grad_beta": (8,), "grad_gamma": (8,)}
PRODUCT = {
    "grad": NARROW,
    "weight": (8, 4),
    "center": (4,),
    "second": WIDE,
    "weight2": (8, 8),
    "center2": (8,),
}

# A valid call of every kernel: shapes for the inputs, and ints for the attributes.
CALLS = {
    "SwiGLU": {"x": (3, 4), "y": (3, 4)},
    "SwiGLUGrad": {"grad": (3, 2), "x": (3, 4), "axis": 1},
    "RReLU": {"x": (5,), "seed": (2,)},
    "RReLUGrad": {"grad": (5,), "x": (5,), "noise": (5,)},
    "Clip": {"x": (5,), "low": (), "high": ()},
    "ClipGrad": {"grad": (5,), "x": (5,), "low": ()},
    "ShuffleChannel": {"x": (3, 4), "groups": 2, "axis": 1},
    "ShuffleChannelGrad": {"x": (3, 4), "groups": 2, "axis": 1},
    "Statistics": {"x": NARROW, "weight": WEIGHT, **BATCH_NORM},
    "Normalize": {"x": WIDE, "norm": NORM, "x2": WIDE, "norm2": NORM},
    "NormalizeSums": {
        **PRODUCT,
        "addend": WIDE,
        "x": WIDE,
        "norm": NORM,
        "x2": WIDE,
        "norm2": NORM,
    },
    "NormalizeGrad": {"grad": WIDE, **SUMS},
    "NormalizePool": {"x": WIDE, "norm": NORM, **WINDOW},
    "NormalizePoolGrad": {"gated": POOLED, "taps": POOLED, **SUMS, **WINDOW},
    "Project": {
        "x": NARROW,
        "weight": WEIGHT,
        "norm": NORM,
        "x2": WIDE,
        "weight2": (8, 8),
        "norm2": NORM,
    },
    "Gate": {**PRODUCT, "addend": POOLED, "mask": (128,), "halved": 1},
    "WeightGrad": {"x": NARROW, "grad": WIDE},
    "FoldStatistics": {"x": NARROW, "weight": WEIGHT, **BATCH_NORM},
    "FoldGrad": {
        "x": NARROW,
        "outer": WEIGHT,
        "grad_beta": (8,),
        "weight": WEIGHT,
        "norm": NORM,
        "mean": (4,),
        "covariance": WEIGHT,
    },
}
DTYPES = {"seed": "int64", "taps": "uint8", "mask": "uint8"}


def call(kernel, arguments):
    shapes = {k: v for k, v in arguments.items() if isinstance(v, tuple)}
    tensors = {name: tf.ones(shape, DTYPES.get(name, "float32")) for name, shape in shapes.items()}
    return native.call(kernel, **arguments | tensors)


def test_every_kernel_is_listed():
    assert set(native.load().module.kernels()) == set(CALLS)


@pytest.mark.parametrize("kernel", CALLS)
def test_shapes_that_disagree(kernel):
    native.load()
    call(kernel, CALLS[kernel])
    for name, shape in CALLS[kernel].items():
        if isinstance(shape, tuple) and (name != "x" or kernel not in ("RReLU", "Clip")):
            wrong = (*shape[:-1], shape[-1] - 1) if shape else (2,)
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"KerasFused>{kernel}"):
                call(kernel, CALLS[kernel] | {name: wrong})


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [
        ("SwiGLUGrad", {"axis": 2}),
        ("ShuffleChannel", {"groups": 0}),
        ("ShuffleChannel", {"axis": -1}),
        ("Normalize", {"x": ()}),
        ("NormalizePool", {"stride_h": 0}),
        ("NormalizePool", {"top": 2}),
        ("NormalizePool", {"size_w": 5}),
        ("Project", {"x2": None}),
        ("Gate", {"second": None}),
    ],
    ids=str,
)
def test_bad_attributes_and_missing_operands(kernel, changes):
    native.load()
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"KerasFused>{kernel}"):
        call(kernel, CALLS[kernel] | changes)


def test_shapes_that_disagree_only_at_run_time(jit):
    spec = tf.TensorSpec((None, None))
    function = tf.function(kf.ops.swiglu_grad, [spec, spec], jit_compile=jit)
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=r"\(3, 2\).*\(9, 2\)"):
        function(tf.ones((9, 2)), tf.ones((3, 4)))


def test_direct_calls_keep_to_their_buffers():
    """Every length and misalignment, through the pybind11 module."""
    module, low = native.load().module, np.array(0, "float32")
    for length in range(40):
        for offset in range(5):
            x = normal([length + offset]).numpy()[offset:]
            guarded = np.full(length + 16, 7, "float32")
            out, workspace = guarded[8 - offset :][:length], np.empty(0, "uint8")
            direct = module.Call(
                "Clip", {"x": x.__dlpack__(), "low": low.__dlpack__()}, {"gradient_at_bounds": 1}
            )
            direct.run({"out": out.__dlpack__(), "workspace": workspace.__dlpack__()})
            assert_close(out, np.maximum(x, 0), 0)
            assert np.sum(guarded == 7) == 16
