"""The kernels of a convolutional network's backward pass."""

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
from keras_fused.planner.kernels.forward import (
    AFFINE_INPUT,
    CONV_PROLOGUE,
    DROPOUT,
    GEMM_PROLOGUE,
    NORMALIZE_INPUT,
    OUT,
    SCALE,
    SHORTCUT,
    VIEW,
    WINDOW,
    has_conv_slices,
    has_gemm_prologue,
)

_SUMS = named("grad_gamma grad_beta")
# A kernel adds each of these operands once, so no two of its stages can share one.
TERMS = ("grad2", "addend", "shift")

GEMM_DGRAD = Stage("gemm_dgrad", named("weight center second weight2 center2 mixes"))
CONV_DGRAD = Stage("conv_dgrad", named("weight like window"))
NORM_GRAD_INPUT = Stage("norm_grad", {"x": "y"} | named("norm grad_gamma grad_beta", "y_"))
ADDEND = Stage("add_grads", {"y": "addend"})
HALVED = Stage(
    "spread",
    {"like": "", "strides": ""},
    lambda op: op.settings["strides"] == (2, 2),
    sets={"halved": 1},
)
MASKED: list[Stage | Store] = [
    ADDEND,
    Stage("rectifier_grad", named("mask function")),
    Store("grad_z"),
]
NORM_SUMS = Stage(
    "norm_sums", named("x norm x2 norm2"), gives=_SUMS | named("grad_gamma2 activated")
)
BIAS_SUM = Stage("bias_grad", gives={"out": "grad_beta"})
SUMMED: list[Stage | Store] = [
    ADDEND,
    Stage("activation_grad", {"x": "x", **SHORTCUT}, is_basic, named("activated")),
    Store("grad_z", is_optional=True),
    NORM_SUMS,
    BIAS_SUM,
]
NORM_GRAD = Stage("norm_grad", named("x norm") | _SUMS)
UNPOOL = Stage("unpool", {"grad": "grad2"} | named("taps cells firsts"))
ADD_MEAN = Stage("add_mean", named("shift"))
GATHERED = [
    sliced("grad"),
    UNPOOL,
    Stage("add_grads", {"y": "grad2"}),
    DROPOUT,
    SCALE,
    DROPOUT,
    ADD_MEAN,
]
ACTIVATION_GRAD = Stage("activation_grad", named("x norm seed function"))
GATHER_PROLOGUES = {"x": [sliced("x")], "grad2": [sliced("grad2"), UNPOOL]}


def _sums_accepts(given: Arguments, results: Container[str]) -> bool:
    """After a GEMM, its registers hold only one of an addend, a smooth epilogue and a prologue."""
    is_smooth = "activated" in results or not given.get("function", LINEAR).is_rectifier
    extras = is_smooth + ("x2" in given or "addend" in given) + ("x_norm" in given)
    reads_alike = "x_norm" not in given or given["second"] is given.get("x")
    return "x" in given and reads_alike and ("weight" not in given or extras <= 1)


def _depthwise_accepts(given: Arguments, _: Container[str]) -> bool:
    """It goes through an activation only behind squeeze-and-excite, which 7x7 has no room for."""
    if not given.keys() & {"factor", "shift", "y_function"}:
        return True
    return given.keys() >= {"factor", "shift", "norm"} and given["window"].size[0] < 7


KERNELS = [
    Kernel(
        "RectifierGrad",
        "grad",
        [GEMM_DGRAD, *MASKED],
        prologues={"addend": [HALVED]},
        accepts=lambda given, _: "weight" in given or ("mask" in given and "halved" not in given),
    ),
    Kernel(
        "NormalizeSums",
        "grad",
        [GEMM_DGRAD, *SUMMED],
        prologues={"second": [NORMALIZE_INPUT]},
        accepts=_sums_accepts,
    ),
    Kernel(
        "ConvDgrad",
        "grad",
        [NORM_GRAD_INPUT, Store("grad_y", is_optional=True), CONV_DGRAD, *MASKED],
        requires=["conv_dgrad"],
        prologues={"addend": [HALVED], "like": [sliced("x")]},
        accepts=has_conv_slices,
    ),
    Kernel(
        "ConvDgradSums",
        "grad",
        [NORM_GRAD_INPUT, Store("grad_y", is_optional=True), CONV_DGRAD, *SUMMED],
        requires=["conv_dgrad"],
        accepts=lambda given, _: "x" in given,
    ),
    Kernel(
        "GemmWgrad",
        "x",
        [
            *GEMM_PROLOGUE,
            Stage("gemm_wgrad", named("grad low_part"), gives=named("grad_bias")),
            Store("grad_weight"),
        ],
        requires=["gemm_wgrad"],
        accepts=has_gemm_prologue,
    ),
    Kernel(
        "ConvWgrad",
        "x",
        [*CONV_PROLOGUE, Stage("conv_wgrad", WINDOW | named("grad")), Store("grad_weight")],
        requires=["conv_wgrad"],
        accepts=has_conv_slices,
    ),
    Kernel(
        "DepthwiseGrad",
        "grad",
        [
            SCALE,
            ADD_MEAN,
            Stage(
                "activation_grad", {"x": "y", "norm": "norm", "function": "y_function"}, is_basic
            ),
            Stage("norm_grad", {"x": "y", "norm": "norm"} | _SUMS),
            Stage("depthwise_grad", named("x weight window function"), gives=named("grad_weight")),
            Store("grad_z"),
            Stage(
                "norm_sums", {"x": "x", "norm": "x_norm"}, gives=named("grad_gamma grad_beta", "x_")
            ),
        ],
        requires=["depthwise_grad"],
        prologues={"x": [AFFINE_INPUT]},
        accepts=_depthwise_accepts,
    ),
    Kernel(
        "NormalizeGrad",
        "grad",
        [Stage("activation_grad", named("x norm function"), is_basic), NORM_GRAD, Store("grad_x")],
        requires=["norm_grad"],
    ),
    Kernel(
        "GatherSums",
        "grad",
        [
            *GATHERED,
            Stage("prelu_sums", named("x norm function"), gives=_SUMS | named("grad_alpha")),
            ACTIVATION_GRAD,
            Stage("norm_sums", named("x norm"), gives=_SUMS),
        ],
        prologues=GATHER_PROLOGUES,
    ),
    Kernel(
        "Gather",
        "grad",
        [
            *GATHERED,
            ACTIVATION_GRAD,
            NORM_GRAD,
            Stage("add_grads", {"y": "grad2"}, sets={"adds_last": 1}),
            Stage("activation_grad", {"x": "x", "function": "x_function"}),
            Store("grad_x"),
            Stage("bias_grad", gives={"out": "grad_bias"}),
        ],
        prologues=GATHER_PROLOGUES,
        accepts=lambda given, _: not ("x_function" in given and "x_channels" in given),
    ),
    Kernel(
        "Accumulate",
        "grad",
        [
            Stage("gemm_dgrad", {"weight": "weight", "mixes": ""}),
            Stage(
                "accumulate",
                named("x norm function into into_channels earlier"),
                gives=_SUMS | named("activated correction"),
            ),
            Store("total"),
        ],
        requires=["accumulate"],
        prologues={"x": [sliced("x")]},
        accepts=lambda given, _: "weight" not in given or given["function"].is_rectifier,
    ),
    Kernel(
        "ExciteSums",
        "x",
        [
            sliced("x"),
            Stage("excite_sums", VIEW | named("grad factor"), gives=named("excited")),
            OUT,
        ],
        requires=["excite_sums"],
        prologues={"grad": [sliced("grad")]},
    ),
]


def unused(kernel: str, given: Arguments, results: Container[str]) -> list[str]:
    """Returns the arguments of its stages that a kernel must not be given in this case."""
    conditions = {
        # Frozen statistics need no input for their gradient.
        "y": not given.keys() & {"y_grad_beta", "grad_beta", "factor"},
        "factor": kernel == "ExciteSums" and "excited" not in results,
        # A mask and a halved addend each have a layout that tells the rows apart.
        "mixes": "mask" in given or "mask" in results or "halved" in given,
        "like": "x" in given,
    }
    return [name for name, is_unused in conditions.items() if is_unused]
