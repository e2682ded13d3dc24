"""Runs a plan's calls, and turns their typed settings into a kernel's attributes."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras import ops

from keras_fused import native
from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op
from keras_fused.ir.settings import GATES, LINEAR, Window
from keras_fused.native import Tensor, activations, search
from keras_fused.runtime import coefficients, operations


def run_calls(calls: Sequence[Op], given: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    """Returns the given values and the results of all calls."""
    values = dict(given)
    for call in calls:
        operands = {name: values[x] for name, x in call.operands.items()}
        if call.is_kernel:
            found = _launch(call, operands)
        else:
            module = operations if hasattr(operations, call.name) else coefficients
            found = getattr(module, call.name)(**operands, **call.settings)
        results = found if isinstance(found, tuple) else [found]
        values.update(zip(call.results.values(), results, strict=True))
    return values


@functools.cache
def _declared(kernel: str) -> tuple[set[str], set[str]]:
    found = native.load().module.kernels()[kernel]
    return {each.name for each in found.inputs}, set(found.attributes)


def arguments_of(call: Op, operands: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a call's operands and attributes, each of which its kernel's C++ declares."""
    inputs, declared = _declared(call.name)
    given = {
        "x" if name == "like" and name not in inputs else name: x for name, x in operands.items()
    }
    settings = dict(call.settings)
    for prefix in (name.removesuffix("slope") for name in declared if name.endswith("slope")):
        found = activations.attributes(settings.pop(f"{prefix}function", LINEAR), prefix)
        given |= {name: x for name, x in found.items() if x or name in declared}
    for name in declared:
        if (result := name.removeprefix("want_")) != name:
            given[name] = result in call.results or f"grad_{result}" in call.results
    for name, setting in settings.items():
        given.update(_attributes(name, setting, declared))
    if unknown := given.keys() - inputs - declared - {"search"}:
        raise TypeError(f"The kernel `{call.name}` has no arguments {sorted(unknown)}")
    return {name: native.real(x) if isinstance(x, float) else x for name, x in given.items()}


def _attributes(name: str, setting: Any, declared: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(setting, Window):
        yield "same", setting.padding == "same"
        yield from _slides(setting) if "stride0" in declared else _window_2d(setting)
    elif isinstance(setting, range):
        operand = name.removesuffix("channels")
        yield f"{operand}start", setting.start
        yield from [(f"{operand}width", len(setting))] * (f"{operand}width" in declared)
    elif name == "cells":
        yield from ((f"size{axis}", size) for axis, size in enumerate(setting))
    else:
        yield ("gate", GATES.index(setting)) if name == "function" else (name, setting)


def _slides(window: Window) -> Iterator[tuple[str, int]]:
    """An implicit GEMM takes any rank, and has the window's size from its weight."""
    for axis, (before, after) in enumerate(window.zeros):
        yield from {f"stride{axis}": window.strides[axis], f"before{axis}": before}.items()
        yield from {f"dilation{axis}": window.dilation[axis], f"after{axis}": after}.items()


def _window_2d(window: Window) -> Iterator[tuple[str, int]]:
    names = ("size_h", "size_w", "stride_h", "stride_w", "top", "bottom", "left", "right")
    return zip(
        names, (*window.size, *window.strides, *window.zeros[0], *window.zeros[1]), strict=True
    )


def _launch(call: Op, operands: dict[str, Tensor]) -> Any:
    if "width" in call.settings and "into" not in operands and native.backend().checks_numerics():
        # The channels that later calls write would hold whatever the memory did.
        batch, *pixels = ops.shape(x := operands["x"])[:-1]
        pixels = list(map(operator.mul, pixels, call.settings.get("cells", [1] * len(pixels))))
        operands["into"] = ops.zeros((batch, *pixels, call.settings["width"]), x.dtype)
    arguments = arguments_of(call, operands)
    if arguments.pop("search", False):
        arguments |= search.fastest(call.name, arguments)
    found = native.call(call.name, **arguments)
    return operator.attrgetter(*call.results)(found) if isinstance(found, tuple) else found
