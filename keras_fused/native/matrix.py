"""Which GPUs and dtypes the matrix kernels serve, and the tiling that each call gets."""

import os
from typing import Any

from keras_fused.native import search
from keras_fused.native.backend import backend, call
from keras_fused.native.library import load

SETTINGS = ("auto", "sm80", "off")


def setting() -> str:
    """Returns `KERAS_FUSED_MATRIX`."""
    value = os.environ.get("KERAS_FUSED_MATRIX") or "auto"
    if value not in SETTINGS:
        raise ValueError(f"KERAS_FUSED_MATRIX must be one of {SETTINGS}. Received: {value!r}")
    return value


def architecture() -> int:
    """Returns the oldest architecture whose code runs on a GPU in use, or 0 without a GPU."""
    return min((gpu.code_architecture for gpu in load().gpus), default=0)


def matrix_kernels_serve(dtype: str, *widths: int) -> bool:
    """Returns whether a product of matrices with these widths should use the matrix kernels."""
    lanes = {"float16": 8, "bfloat16": 8, "float32": 4}.get(dtype)
    if not lanes or setting() == "off" or architecture() < 80:
        return False
    fits = all(0 < width <= 1 << 15 and width % lanes == 0 for width in widths)
    return fits and (dtype != "float32" or backend().allows_tf32())


def uses_hopper() -> bool:
    """Returns whether the matrix kernels may use TMA and wgmma."""
    return setting() == "auto" and architecture() == 90


def dense_kernels_serve(dtype: str, *widths: int) -> bool:
    """Returns whether our product with an epilogue beats the framework's and a pass after it."""
    return (
        dtype in ("float16", "bfloat16") and uses_hopper() and matrix_kernels_serve(dtype, *widths)
    )


def candidates() -> list[search.Tiling]:
    """Returns every tiling that a search may pick."""
    return [{"hopper": h, "tile": tile} for h in range(uses_hopper() + 1) for tile in (64, 128)]


def call_matrix(kernel: str, exhaustive_search: bool, **arguments: Any) -> Any:
    """Runs a kernel that multiplies matrices. Without a search, it picks its tile when launched."""
    tiling = {"hopper": int(uses_hopper()), "tile": 0}
    # Timings on one GPU serve the others only if they are the same model.
    alike = len({gpu.name for gpu in load().gpus}) == 1
    if exhaustive_search and alike and not backend().deterministic():
        tiling = search.fastest(kernel, arguments, candidates()) or tiling
    return call(kernel, **arguments, **tiling)
