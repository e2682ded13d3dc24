"""The kernels check their own operands."""

import contextlib
import math

import pytest
import tensorflow as tf
from helpers import ones_for
from kernel_calls import SMALL_CALLS, dense_calls, dtype_of, matrix_calls, shapes_in, window_calls

import keras_fused as kf
from keras_fused import native
from keras_fused.native import matrix

# The form of each kernel that has the most operands.
FORMS = [*SMALL_CALLS, *dense_calls((2, 4, 4), 8, 8)]
FORMS += window_calls((2, 4, 4, 8), (3, 3, 8, 8), "bfloat16", same=1)
CALLS = dict(sorted(FORMS, key=lambda form: len(shapes_in(form[1]))))


def call(kernel, arguments):
    needs_16_bits = "matrix" in arguments or kernel == "ConvWgrad"
    # The CPU has every kernel. Only some GPUs have these, or any product in float32.
    on_cpu = needs_16_bits or min(matrix.architectures(), default=80) < 80
    with tf.device("CPU") if on_cpu else contextlib.nullcontext():
        tensors = ones_for(arguments, "bfloat16" if needs_16_bits else "float32")
        return native.call(kernel, **arguments | tensors)


def test_every_kernel_is_listed():
    assert set(native.load().module.kernels()) == set(CALLS)


@pytest.mark.parametrize("kernel", CALLS)
def test_shapes_that_disagree(kernel):
    native.load()
    call(kernel, CALLS[kernel])
    for name, shape in CALLS[kernel].items():
        if isinstance(shape, tuple) and (name != "x" or kernel not in ("RReLU", "Clip")):
            # A narrower table may only ask for a narrower slice.
            change = 1 if name in ("norm", "like") else -1
            wrong = (*shape[:-1], shape[-1] + change) if shape else (2,)
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"KerasFused>{kernel}"):
                call(kernel, CALLS[kernel] | {name: wrong})


@pytest.mark.parametrize(
    ("kernel", "changes"),
    [
        ("SwiGLUGrad", {"y": None, "axis": 4}),
        ("ShuffleChannel", {"groups": 0}),
        ("ShuffleChannel", {"axis": -1}),
        ("Normalize", {"x": ()}),
        ("NormalizePool", {"stride_h": 0}),
        ("NormalizePool", {"same": 0, "top": 3}),
        ("NormalizePool", {"same": 0, "size_w": 5}),
        ("Depthwise", {"stride_h": 3}),
        ("Depthwise", {"beta": None}),
        ("DepthwiseGrad", {"size_h": 4, "size_w": 4}),
        ("DepthwiseGrad", {"y": None}),
        ("FeedForwardGate", {"matrix": (8, 8), "bias": None}),
        ("FeedForwardGateGrad", {"want_grad_bias": 1, "plain": 0, "packed": (2, 4, 4, 16)}),
        ("GroupNorm", {"x2": (2, 4, 4, 8), "shortcut": (2, 4, 4, 8)}),
        ("GroupNorm", {"gamma": (3, 8)}),
        ("GroupNormGrad", {"addend": (2, 4, 4, 8), "shortcut": (2, 4, 4, 8)}),
        ("Attention", {"value": None}),
        ("Attention", {"key": None, "value": None}),
        ("Attention", {"seed": None}),
        ("Attention", {"bits": None}),
        ("Attention", {"key": (2, 6, 3, 8), "value": (2, 6, 3, 8)}),
        ("AttentionBiasGrad", {"bias": None}),
        ("Rotary", {"first_head": 2}),
        ("CrossEntropy", {"classes": 9}),
        ("Gemm", {"x2": None}),
        ("RectifierGrad", {"second": None}),
        ("Normalize", {"activation": 3}),
        ("Activate", {"activation": 16}),
        ("Activate", {"x_start": -1}),
        ("Activate", {"into_start": 9}),
        ("Activate", {"into": None, "width": 15}),
        ("Activate", {"into": None, "into_start": 0, "width": -8}),
        ("Activate", {"x": (16,)}),
        ("Pool", {"size1": 0}),
        ("Pool", {"size0": 8, "size1": 9}),
        ("Pool", {"x": (4, 16)}),
        ("Gather", {"x": (2, 4, 4, 0), "x_start": 0}),
        ("Gather", {"grad_beta": None}),
        ("Accumulate", {"x_start": 2}),
        ("Accumulate", {"into": None}),
        ("Statistics", {"x_width": 8}),
        ("GemmWgrad", {"x_start": 8}),
        ("ConvFprop", {"stride1": 3}),
        ("ConvFprop", {"dilation0": 0}),
        ("ConvFprop", {"dilation0": 500}),
        ("ConvFprop", {"same": 0, "before0": 3}),
        ("ConvFprop", {"same": 0, "dilation0": 2}),
        ("ConvFprop", {"weight": (11, 11, 8, 8)}),
        ("ConvFprop", {"weight": (3, 3, 3, 8)}),
        ("ConvFprop", {"weight": (3, 8, 8)}),
        ("ConvFprop", {"weight": (0, 3, 8, 8)}),
        ("ConvFprop", {"x_start": 4, "x_width": 8, "x": (2, 4, 4, 16)}),
        ("ConvFprop", {"transposed": 1, "weight": (3, 3, 8, 16)}),
        ("ConvFprop", {"transposed": 1, "same": 0, "before0": 2, "after0": 2, "x": (2, 1, 4, 8)}),
        ("ConvFpropNormalize", {"width": 16, "into_start": 4}),
        ("ConvFpropNormalize", {"width": 16, "into_start": 16}),
        (
            "ConvDgrad",
            {"transposed": 1, "stride0": 2, "weight": (1, 3, 8, 8), "grad": (2, 8, 4, 8)},
        ),
        ("ConvDgradSums", {"x": (2, 4, 4, 16), "x_width": 8}),
        ("ConvWgrad", {"transposed": 1}),
        ("ConvDgradSums", {"y": None}),
        ("ConvWgrad", {"weight": (3, 3, 1, 8)}),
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


def test_no_emulation_takes_a_tensor_of_workspace():
    """On JAX a GPU is given as much workspace as a CPU asks for."""
    module, size = native.load().module, (64, 128, 128)
    for kernel, arguments in matrix_calls(size, 8, 16, "bfloat16"):
        inputs = {n: (shape, dtype_of(n, "bfloat16")) for n, shape in shapes_in(arguments).items()}
        attributes = {name: arguments.get(name, 0) for name in module.kernels()[kernel].attributes}
        (workspace,), _ = module.Launch(kernel, inputs, attributes, False).outputs()["workspace"]
        assert workspace < math.prod(size), kernel
