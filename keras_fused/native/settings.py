"""The environment variables that steer the matrix kernels, and XLA's flags."""

import os
import re
from typing import NamedTuple

MATRIX_SETTINGS = ("auto", "sm80", "sm75", "off")


class Limits(NamedTuple):
    """A multiprocessor's shared memory in KiB, and how many there are. Zero is the GPU's own."""

    shared_kib: int = 0
    multiprocessors: int = 0


_CARDS = {"t4": Limits(64, 40), "a100": Limits(164, 108), "l4": Limits(100, 58)}
_LEAST_SHARED_KIB = 64


def matrix() -> str:
    """Returns `KERAS_FUSED_MATRIX`."""
    value = os.environ.get("KERAS_FUSED_MATRIX") or "auto"
    if value not in MATRIX_SETTINGS:
        raise ValueError(
            f"KERAS_FUSED_MATRIX must be one of {MATRIX_SETTINGS}. Received: {value!r}"
        )
    return value


def limits() -> Limits:
    """Returns `KERAS_FUSED_LIMITS`."""
    value = os.environ.get("KERAS_FUSED_LIMITS", "")
    if not value or value.lower() in _CARDS:
        return _CARDS.get(value.lower(), Limits())
    numbers = re.fullmatch(r"(\d{1,4})(?:,([1-9]\d{0,3}))?", value, re.ASCII)
    if not numbers or int(numbers[1]) < _LEAST_SHARED_KIB:
        raise ValueError(
            f"KERAS_FUSED_LIMITS must be one of {tuple(_CARDS)}, or KiB of shared memory (at least "
            f"{_LEAST_SHARED_KIB}) and optionally multiprocessors, as in 100,58. "
            f"Received: {value!r}"
        )
    return Limits(int(numbers[1]), int(numbers[2] or 0))


def tf32_is_overridden() -> bool:
    """Returns whether NVIDIA's own switch turns TF32 off, whatever the backend asks."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


def xla_flag(name: str) -> bool:
    """Returns whether a boolean flag is on in `XLA_FLAGS`, where the last mention counts."""
    values = re.findall(rf"--{name}(?:=(\S*))?(?!\S)", os.environ.get("XLA_FLAGS", ""))
    return bool(values) and values[-1].strip("'\"").lower() not in ("false", "0")
