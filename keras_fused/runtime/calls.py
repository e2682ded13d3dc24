"""Runs a plan's calls, and turns their typed settings into a kernel's attributes."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from typing import Any

from keras import ops

from keras_fused import native
from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import Op, readers_in
from keras_fused.ir.settings import GATES, LINEAR, Window
from keras_fused.native import Tensor, activations, search
from keras_fused.runtime import coefficients, operations

# The backend's ops whose result has memory of its own, and is no view of an operand.
_FRESH = ("matmul", "conv", "conv_input_grad")


class Schedule:
    """Calls in their order. A value that is not `wanted` is let go after its last reader."""

    def __init__(self, calls: Sequence[Op], wanted: Collection[Value]) -> None:
        self.calls, self._wanted, readers = calls, dict.fromkeys(wanted), readers_in(calls)
        makers = {x: call for call in calls for x in call.results.values()}
        self._given = [x for x in readers | self._wanted if x not in makers]
        spent = (makers.keys() | readers.keys()) - self._wanted.keys()
        self._spent: dict[Op, list[Value]] = {call: [] for call in calls}
        for x in spent:
            self._spent[readers[x][-1] if x in readers else makers[x]].append(x)
        fresh = (x for x, call in makers.items() if call.is_kernel or call.name in _FRESH)
        unshared = {x for x in fresh if x in spent and len(readers.get(x, ())) == 1}
        self._functions = [_function_of(call, unshared) for call in calls]
        self._run = native.backend().replayed(self._interpret)

    def run(self, given: dict[Value, Tensor]) -> dict[Value, Tensor]:
        """Returns the wanted values. It empties `given`, which would keep their memory in use."""
        tensors = [given[x] for x in self._given]
        given.clear()
        return dict(zip(self._wanted, self._run(tensors), strict=True))

    def _interpret(self, tensors: list[Tensor]) -> list[Tensor]:
        values = dict(zip(self._given, tensors, strict=True))
        tensors.clear()
        for call, function in zip(self.calls, self._functions, strict=True):
            found = function(**{name: values[x] for name, x in call.operands.items()})
            results = found if isinstance(found, tuple) else [found]
            values.update(zip(call.results.values(), results, strict=True))
            del found, results
            for x in self._spent[call]:
                del values[x]
        return [values[x] for x in self._wanted]


def _function_of(call: Op, unshared: Set[Value]) -> Callable[..., Any]:
    """Returns what takes a call's operands by name. A kernel may overwrite those `unshared`."""
    if not call.is_kernel:
        module = operations if hasattr(operations, call.name) else coefficients
        return functools.partial(getattr(module, call.name), **call.settings)
    operands = list(call.operands.values())
    donated = {k for k, x in call.operands.items() if x in unshared and operands.count(x) == 1}
    return functools.partial(_launch, call, _attributes_of(call), donated)


@functools.cache
def _declared(kernel: str) -> tuple[set[str], set[str]]:
    found = native.load().module.kernels()[kernel]
    return {each.name for each in found.inputs}, set(found.attributes)


def _attributes_of(call: Op) -> dict[str, Any]:
    """Returns a call's attributes, each of which its kernel's C++ declares."""
    inputs, declared = _declared(call.name)
    given: dict[str, Any] = {}
    settings = dict(call.settings)
    for prefix in (name.removesuffix("slope") for name in declared if name.endswith("slope")):
        found = activations.attributes(settings.pop(f"{prefix}function", LINEAR), prefix)
        given |= {name: x for name, x in found.items() if x or name in declared}
    for name in declared:
        if (result := name.removeprefix("want_")) != name:
            given[name] = result in call.results or f"grad_{result}" in call.results
    for name, setting in settings.items():
        given.update(_attributes(name, setting, declared))
    if unknown := {*given, *call.operands} - inputs - declared - {"search", "like"}:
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
    if window.transposed:
        yield "transposed", 1
    for axis, (before, after) in enumerate(window.zeros):
        yield from {f"stride{axis}": window.strides[axis], f"before{axis}": before}.items()
        yield from {f"dilation{axis}": window.dilation[axis], f"after{axis}": after}.items()


def _window_2d(window: Window) -> Iterator[tuple[str, int]]:
    names = ("size_h", "size_w", "stride_h", "stride_w", "top", "bottom", "left", "right")
    return zip(
        names, (*window.size, *window.strides, *window.zeros[0], *window.zeros[1]), strict=True
    )


def _launch(call: Op, attributes: dict[str, Any], donated: Set[str], /, **operands: Tensor) -> Any:
    if "width" in call.settings and "into" not in operands and native.backend().checks_numerics():
        # The channels that later calls write would hold whatever the memory did.
        batch, *pixels = ops.shape(x := operands["x"])[:-1]
        if window := call.settings.get("window"):
            pixels = [window.positions(axis, length) for axis, length in enumerate(pixels)]
        pixels = list(map(operator.mul, pixels, call.settings.get("cells", [1] * len(pixels))))
        operands["into"] = ops.zeros((batch, *pixels, call.settings["width"]), x.dtype)
    if "like" in operands and "like" not in _declared(call.name)[0]:
        operands["x"] = operands.pop("like")
    arguments = operands | attributes
    if arguments.pop("search", False):
        arguments |= search.fastest(call.name, arguments)
    found = native.backend().call(call.name, arguments, donated)
    return operator.attrgetter(*call.results)(found) if isinstance(found, tuple) else found
