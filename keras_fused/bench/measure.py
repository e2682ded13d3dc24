"""Checking and timing two sides of a comparison."""

import importlib
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np

ROUNDS = 7
ROUND_SECONDS = 0.2


class Result(NamedTuple):
    """One row of the benchmark's table."""

    case: str
    setting: str
    stock_ms: float
    fused_ms: float
    stock_gib: float | None = None
    fused_gib: float | None = None
    share_of_copy: float | None = None

    @property
    def speedup(self) -> float:
        return self.stock_ms / self.fused_ms


def driver() -> ModuleType:
    """Returns the module that runs steps on the backend in use."""
    return importlib.import_module(f"keras_fused.bench.{keras.backend.backend()}")


def positive(text: str) -> int:
    """Parses a command-line integer of at least 1."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def check(case: str, fused: Any, stock: Any, tolerance: float) -> None:
    """Raises unless each fused tensor is within `tolerance` of stock's, by relative 2-norm."""

    def norm(x: Any) -> float:
        return float(keras.ops.sqrt(keras.ops.sum(keras.ops.square(x))))

    for ours, theirs in zip(keras.tree.flatten(fused), keras.tree.flatten(stock), strict=True):
        ours, theirs = keras.ops.cast(ours, "float32"), keras.ops.cast(theirs, "float32")
        if not norm(ours - theirs) <= tolerance * norm(theirs):
            error = np.divide(norm(ours - theirs), norm(theirs))
            raise RuntimeError(f"{case} differs from stock by {error:.2g}, so it was not timed")


def seconds(step: Callable[[], Any], calls: int = 1) -> float:
    """Times calls of `step`, until the device has finished the last."""
    start = time.perf_counter()
    for _ in range(calls):
        out = step()
    float(keras.ops.reshape(keras.tree.flatten(out)[-1], (-1,))[0])
    return time.perf_counter() - start


def milliseconds(
    steps: dict[str, Callable[[], Any]],
    before_turn: Callable[[str], None] = lambda _: None,
    after_round: Callable[[int], None] = lambda _: None,
) -> dict[str, float]:
    """Returns each step's median time. The steps take turns, so that noise falls on all alike."""
    calls: dict[str, int] = {}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for done in range(1, ROUNDS + 1):
        for name, step in steps.items():
            before_turn(name)
            if name not in calls:
                seconds(step)
                calls[name] = int(ROUND_SECONDS / seconds(step)) + 1
            times[name].append(seconds(step, calls[name]) / calls[name])
        after_round(done)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}
