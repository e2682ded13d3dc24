"""The kernels of a convolutional network's forward pass."""

from collections.abc import Container

from keras_fused.ir.settings import LINEAR
from keras_fused.planner.kernels.declaration import (
    Arguments,
    Kernel,
    Stage,
    Store,
    is_basic,
    named,
    sliced,
)
from keras_fused.planner.target import WIDEST


def _affine(operand: str) -> Stage:
    takes = {"norm": operand, "function": ""}
    return Stage("normalize", takes, lambda op: op.settings["function"] == LINEAR)


VIEW = named("norm function")
SHORTCUT = named("norm x2 norm2 function")
WINDOW = named("weight window halved_tap")

NORMALIZE = Stage("normalize", VIEW)
NORMALIZE_INPUT = Stage("normalize", named("norm function", "x_"), is_basic)
AFFINE_INPUT = _affine("x_norm")
SCALE = Stage("scale", named("factor"))
DROPOUT = Stage("dropout", named("keep boost"))
STATISTICS = Stage("statistics", named("gamma beta epsilon"), gives=named("norm"))
MOMENTS = Stage("statistics", dict.fromkeys(STATISTICS.takes, ""), gives={"norm": "moments"})
INSERT = Stage("insert", named("into into_channels width"), gives=named("moments"))
CONV_PROLOGUE = [sliced("x"), NORMALIZE_INPUT]
GEMM_PROLOGUE = [*CONV_PROLOGUE, SCALE]
FPROP = [*CONV_PROLOGUE, Stage("fprop", WINDOW)]
OUT = Store("out")


def has_gemm_prologue(given: Arguments, results: Container[str]) -> bool:
    """It serves 16 bits and one GEMM, and takes the registers of the moments."""
    if "x_norm" not in given and "factor" not in given:
        return "x_channels" not in given
    is_alone = "weight2" not in given and "moments" not in results
    return is_alone and given["x"].dtype != "float32"


def has_conv_slices(given: Arguments, _: Container[str]) -> bool:
    """To read the tensor that it updates, it would need a copy of that."""
    x, width = given.get("x") or given["like"], given.get("width", 0)
    return max(x.width, width) <= WIDEST and not ("x_channels" in given and x.width == width)


def _gemm_accepts(given: Arguments, results: Container[str]) -> bool:
    measures = "moments" not in results or given.get("function", LINEAR) == LINEAR
    return measures and has_gemm_prologue(given, results)


KERNELS = [
    Kernel("Statistics", "x", [STATISTICS]),
    Kernel(
        "Statistics",
        "x",
        [*GEMM_PROLOGUE, Stage("gemm", named("weight mixes")), OUT, STATISTICS],
        requires=["gemm", "statistics"],
        accepts=has_gemm_prologue,
    ),
    *(
        Kernel("Gemm", "x", [*GEMM_PROLOGUE, gemm, OUT, MOMENTS], [gemm.op], accepts=_gemm_accepts)
        for gemm in (
            Stage("gemm", {"weight": "weight", "mixes": ""}),
            Stage("folded_gemm", SHORTCUT | named("weight weight2 mixes"), gives=named("mask")),
        )
    ),
    Kernel("ConvFprop", "x", [*FPROP, OUT, STATISTICS], ["fprop"], accepts=has_conv_slices),
    *(
        Kernel(
            "ConvFpropNormalize",
            "x",
            [*FPROP, *epilogue, MOMENTS, INSERT, OUT],
            ["fprop"],
            accepts=has_conv_slices,
        )
        for epilogue in (
            [Stage("normalize", SHORTCUT, is_basic)],
            [_affine("norm"), Stage("residual", named("x2 function"))],
        )
    ),
    Kernel(
        "Depthwise",
        "x",
        [AFFINE_INPUT, Stage("depthwise", named("weight window function")), OUT, STATISTICS],
        requires=["depthwise"],
    ),
    Kernel("Normalize", "x", [Stage("normalize", SHORTCUT, is_basic), OUT]),
    Kernel(
        "Activate",
        "x",
        [
            sliced("x"),
            Stage("normalize", VIEW | named("seed")),
            Stage("upsample", named("cells")),
            DROPOUT,
            SCALE,
            DROPOUT,
            Stage("residual", {"x2": "x2", "function": "out_function"}),
            MOMENTS,
            INSERT,
            OUT,
        ],
        prologues={"x2": [sliced("x2")]},
        # An RReLU's slopes follow from the index of the result.
        accepts=lambda given, _: not ("cells" in given and "seed" in given),
    ),
    Kernel(
        "Activate",
        "x",
        [sliced("x"), Stage("corrected", named("norm x2"), sets={"dithers": 1}), OUT],
        requires=["corrected"],
        prologues={"x2": [sliced("x2")]},
    ),
    Kernel(
        "Pool",
        "x",
        [
            sliced("x"),
            NORMALIZE,
            Stage("pool", named("cells mean largest"), gives=named("taps")),
            OUT,
        ],
        requires=["pool"],
    ),
    Kernel(
        "NormalizePool",
        "x",
        [
            # It picks before it activates, so that must never fall.
            Stage("normalize", VIEW, lambda op: op.settings["function"].rises),
            Stage("max_pool", named("window"), gives=named("taps")),
            OUT,
        ],
        requires=["max_pool"],
    ),
    Kernel("Squeeze", "x", [sliced("x"), NORMALIZE, Stage("squeeze"), OUT], ["squeeze"]),
]
