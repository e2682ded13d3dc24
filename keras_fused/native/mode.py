"""The choice between the compiled kernels and the `keras.ops` reference."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

import keras

from keras_fused.native import library
from keras_fused.native.adapter import BACKENDS, Tensor, backend

MODES = ("auto", "native", "reference")

# Shared by all threads, because `tf.distribute` traces each replica in a thread of its own.
_overrides: list[str] = []


def _checked(mode: str, source: str) -> str:
    if mode not in MODES:
        raise ValueError(f"{source} must be one of {MODES}. Received: {mode!r}")
    return mode


def current_mode() -> str:
    """Returns the mode in force."""
    if _overrides:
        return _overrides[-1]
    return _checked(os.environ.get("KERAS_FUSED_KERNELS") or "auto", "KERAS_FUSED_KERNELS")


@contextlib.contextmanager
def kernels(mode: str) -> Iterator[None]:
    """Chooses what computes the layers and ops, overriding `KERAS_FUSED_KERNELS`.

    The mode holds for the whole process, and is read when a function is traced. Compile a model
    again after changing it.

    Args:
        mode: `"auto"` uses the compiled kernels, or warns once and uses the reference. `"native"`
            raises `KernelsUnavailableError` instead. `"reference"` never uses the kernels.

    Example:
        >>> with kf.kernels("reference"):
        ...     kf.ops.swiglu(np.ones((4, 6))).shape
        TensorShape([4, 3])
    """
    _overrides.append(_checked(mode, "`mode`"))
    try:
        yield
    finally:
        _overrides.pop()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message} Until then the slower reference runs.", RuntimeWarning, stacklevel=4)


def enabled(*operands: Tensor, mixes_rows: bool = False) -> bool:
    """Returns whether an op that is called now should use its kernel, which is then loaded.

    It should not if that would gather operands which are spread over several devices, as a
    kernel that `mixes_rows` would even a batch.
    """
    mode = current_mode()
    has_adapter = keras.backend.backend() in BACKENDS
    if mode == "reference" or (has_adapter and backend().exporting()):
        return False
    try:
        library.load()
    except library.KernelsUnavailableError as error:
        if mode == "native":
            raise
        _warn_once(str(error))
        return False
    shards = backend().shards([x for x in operands if x is not None], ())
    return shards == 1 if mixes_rows else shards > 0
