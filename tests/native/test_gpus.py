"""Other GPUs' kernels and limits, and a launch that fails."""

import pytest
from helpers import HAS_GPU, needs_gpu, normal
from processes import python
from twin import compare_with_stock, make_block

from keras_fused import native
from keras_fused.native import matrix, settings
from keras_fused.planner import Target
from keras_fused.planner.cost import convolution


@pytest.mark.parametrize("rows_per_channel", [0, 1 << 40], ids=["folded", "direct"])
@pytest.mark.parametrize(
    ("kernels", "precision", "sizes"),
    [
        ("sm75", "float16", (64, 40)),
        *(
            pytest.param("sm80", precision, sizes, marks=needs_gpu)
            for precision in ("float16", "bfloat16")
            for sizes in [(164, 108), (100, 58), (64, 2)]
        ),
    ],
    ids=str,
)
def test_a_stage_meets_the_accuracy_rule(
    kernels, precision, sizes, rows_per_channel, limits, monkeypatch
):
    if HAS_GPU and min(matrix.architectures()) < int(kernels[2:]):
        pytest.skip("needs sm_80")
    limits(*sizes)
    monkeypatch.setenv("KERAS_FUSED_MATRIX", kernels)
    monkeypatch.setattr(convolution, "ROWS_PER_CHANNEL", rows_per_channel)
    if not HAS_GPU:
        monkeypatch.setattr(matrix, "architectures", lambda: {75})
    shape = (7, 13, 10, 24)
    block = make_block(precision, shape, [72, 72, 264], [1, 3, 1], shortcut=True, repeats=2)
    lowerings = compare_with_stock(block, normal(shape, precision), precision)
    assert ("folded" in lowerings) == (rows_per_channel == 0)


def test_a_t4_multiplies_only_float16():
    for generations in ({75}, {75, 90}):
        target = Target(gpu=True, generations=frozenset(generations))
        served = [target.has_gemm(dtype, 64) for dtype in ("float16", "bfloat16", "float32")]
        assert served == [True, False, False]


@pytest.mark.parametrize(
    ("text", "expected"), [("", (0, 0)), ("A100", (164, 108)), ("100", (100, 0)), ("64,4", (64, 4))]
)
def test_limits_are_read(text, expected, monkeypatch):
    monkeypatch.setenv("KERAS_FUSED_LIMITS", text)
    assert settings.limits() == expected


@pytest.mark.parametrize("text", ["v100", "16", "100,0", "100,", "-1"])
def test_bad_limits_are_named(text, monkeypatch):
    monkeypatch.setenv("KERAS_FUSED_LIMITS", text)
    with pytest.raises(ValueError, match=f"KERAS_FUSED_LIMITS.*'{text}'"):
        settings.limits()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--f", True),
        ("--f=true", True),
        ("--f=false", False),
        ("--f --f=0", False),
        ("--fg", False),
    ],
)
def test_xla_flags_are_read(flags, expected, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert settings.xla_flag("f") is expected


@needs_gpu
def test_a_launch_that_fails_is_an_error():
    """After a kernel traps, CUDA refuses every launch of the process."""
    pytest.importorskip("cupy")
    script = """
import contextlib, os, sys
sys.path.insert(0, sys.argv[1])
import _kernels, cupy
x = cupy.ones(8, "float32")
call = _kernels.Call("Clip", {"x": x.__dlpack__()}, {"gradient_at_bounds": 0})
outputs = {name: cupy.empty(*each).__dlpack__() for name, each in call.outputs().items()}
call.run(outputs)
cupy.RawKernel('extern "C" __global__ void trap() { __trap(); }', "trap")((1,), (1,), ())
try:
    call.run(outputs)
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    assert python("-c", script, native.load().folder).stdout.startswith("CUDA: ")
