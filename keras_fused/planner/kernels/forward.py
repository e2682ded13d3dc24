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

VIEW = named("norm function")
SHORTCUT = named("norm x2 norm2 function")
WINDOW = named("weight window halved_tap")

NORMALIZE = Stage("normalize", VIEW)
NORMALIZE_INPUT = Stage("normalize", named("norm function", "x_"), is_basic)
AFFINE_INPUT = Stage(
    "normalize", {"norm": "x_norm", "function": ""}, lambda op: op.settings["function"] == LINEAR
)
SCALE = Stage("scale", named("factor"))
DROPOUT = Stage("dropout", named("keep boost"))
STATISTICS = Stage("statistics", named("gamma beta epsilon"), gives=named("norm"))
MOMENTS = Stage("statistics", dict.fromkeys(STATISTICS.takes, ""), gives={"norm": "moments"})
GEMM_PROLOGUE = [sliced("x"), NORMALIZE_INPUT, SCALE]
OUT = Store("out")


def has_gemm_prologue(given: Arguments, results: Container[str]) -> bool:
    """It serves 16 bits and one GEMM, and takes the registers of the moments."""
    if "x_norm" not in given and "factor" not in given:
        return "x_channels" not in given
    is_alone = "weight2" not in given and "moments" not in results
    return is_alone and given["x"].dtype != "float32"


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
    Kernel("ConvFprop", "x", [NORMALIZE_INPUT, Stage("fprop", WINDOW), OUT, STATISTICS], ["fprop"]),
    Kernel(
        "ConvFpropNormalize",
        "x",
        [NORMALIZE_INPUT, Stage("fprop", WINDOW), Stage("normalize", SHORTCUT, is_basic), OUT],
        requires=["fprop"],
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
            Stage("insert", named("into into_channels width"), gives=named("moments")),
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
