"""The way to the Keras backend's adapter, which is imported on first use."""

import functools
import importlib
import struct
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import keras

Tensor = Any

# A rule takes the call's inputs and attributes, its outputs' gradients, and the names of the inputs
# whose gradient is wanted. It returns gradients by input name.
GradientRule = Callable[[SimpleNamespace, SimpleNamespace, set[str]], dict[str, Tensor]]
GRADIENT_RULES: dict[str, GradientRule] = {}

# Takes the inputs. Returns the output, the backward pass, and side results without a gradient.
Schedule = Callable[..., tuple[Tensor, Callable[[Tensor], list[Tensor]], Any]]

KERNEL_BACKENDS = ("tensorflow", "jax")


class KernelsUnavailableError(RuntimeError):
    """The compiled kernels cannot run in this process. The message gives the cause and the cure."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause, cure)
        self.cause, self.cure = cause, cure

    def __str__(self) -> str:
        return f"keras-fused cannot use its compiled kernels: {self.cause}. To fix it, {self.cure}."


@functools.cache
def backend() -> ModuleType:
    """Returns the adapter for the Keras backend in use."""
    if (name := keras.backend.backend()) not in (*KERNEL_BACKENDS, "torch"):
        raise NotImplementedError(f"This needs a backend with gradients. Received: {name}")
    return importlib.import_module(f"keras_fused.native.{name}")


def call(kernel: str, **arguments: Any) -> Any:
    """Runs a kernel on its inputs and attributes, and returns its outputs as a named tuple.

    An input that is left out or `None` is absent, and an attribute that is left out is zero.
    """
    return backend().call(kernel, arguments)


def replica() -> Tensor:
    """Returns the number of the `tf.distribute` replica that is running, or `None` if alone."""
    return backend().replica() if keras.backend.backend() == "tensorflow" else None


def gradient_of(kernel: str) -> Callable[[GradientRule], GradientRule]:
    """Registers the decorated function as a kernel's gradient."""
    return lambda rule: GRADIENT_RULES.setdefault(kernel, rule)


def real(value: float) -> int:
    """Encodes a real attribute, which travels as the bits of its float64."""
    return int(struct.unpack("q", struct.pack("d", value))[0])
