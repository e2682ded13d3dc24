"""Runs the comparisons in other processes, and prints their table."""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from keras_fused.check import worker
from keras_fused.check.families import FAMILIES
from keras_fused.native import info

# Eight roundings' worth of each dtype, as a share of a tensor's 2-norm. A GPU may multiply float32
# as TF32, which rounds like float16.
TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-5, "float32": 2**-8}
_VISIBLE = "CUDA_VISIBLE_DEVICES"
PATIENCE = 240  # seconds for one comparison, in which the driver may have to compile PTX


class _Cell(NamedTuple):
    text: str
    fault: str = ""


class _Worker:
    """A process for one device. After any failure, the next call gets a new one."""

    def __init__(self, gpu: str | None) -> None:
        self.gpu = gpu
        self.pool: concurrent.futures.Executor | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.pool:
            spawn = multiprocessing.get_context("spawn")
            # PyTorch looks for GPUs as Keras is imported, which is before any function of ours.
            setting = (None, ()) if self.gpu is None else (os.putenv, (_VISIBLE, self.gpu))
            self.pool = concurrent.futures.ProcessPoolExecutor(1, spawn, *setting)
            self.pid = self.pool.submit(worker.start, self.gpu).result()
        try:
            return self.pool.submit(function, *arguments).result(PATIENCE)
        except Exception as error:
            if isinstance(error, TimeoutError):
                os.kill(self.pid, signal.SIGKILL)
            self.close()  # CUDA refuses all work after a fault
            raise

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown()
        self.pool = None


def _cell(process: _Worker, family: str, dtype: str) -> _Cell:
    try:
        error, kernels = process.call(worker.compare, family, dtype)
    except concurrent.futures.BrokenExecutor:
        return _Cell("CRASHED", "the process died")
    except TimeoutError:
        return _Cell("HUNG", f"there was no result in {PATIENCE} s")
    except Exception as failure:
        return _Cell("ERROR", f"{type(failure).__name__}: {' '.join(str(failure).split())[:400]}")
    if not error <= TOLERANCES[dtype]:
        return _Cell(
            f"WRONG {error:.0e}", f"the error is {error:.2g}, above {TOLERANCES[dtype]:.2g}"
        )
    return _Cell(f"ok {error:.0e}" if FAMILIES[family].kernel in kernels else "not used")


def _check_device(gpu: str) -> dict[tuple[str, str], _Cell]:
    process = _Worker(gpu)
    cells = {key: _cell(process, *key) for key in itertools.product(FAMILIES, TOLERANCES)}
    process.close()
    return cells


def find_devices() -> tuple[str, dict[str, str]]:
    """Returns what `info` prints, and each device's entry in `CUDA_VISIBLE_DEVICES` by its name."""
    process = _Worker(None)
    try:
        lines, gpus = process.call(worker.describe)
    except concurrent.futures.BrokenExecutor:
        raise RuntimeError("The process died while it loaded the kernels.") from None
    process.close()
    facts = info.formatted([line for line in lines if line[0] != "Note"])
    if gpus is None:
        print(facts)
        sys.exit(1)
    visible = os.environ.get(_VISIBLE)
    entries = visible.split(",") if visible else map(str, itertools.count())
    names = (f"GPU {index}, {name}" for index, name in enumerate(gpus))
    return facts, dict(zip(names, entries, strict=False)) | {"CPU": ""}


def run(_: argparse.Namespace) -> None:
    """Prints a table for each device, and exits with 1 if anything is wrong."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    facts, devices = find_devices()
    print("Checking the kernels, which takes a minute or two ...", file=sys.stderr)
    with concurrent.futures.ThreadPoolExecutor(len(devices)) as pool:
        tables = dict(zip(devices, pool.map(_check_device, devices.values()), strict=True))

    def row(first: str, rest: Iterable[str]) -> str:
        return f"{first:36}" + "".join(f"{each:14}" for each in rest).rstrip()

    print(facts)
    faults = []
    for device, cells in tables.items():
        print(f"\n{row(device, TOLERANCES)}")
        for family in FAMILIES:
            print(row(f"  {family}", (cells[family, dtype].text for dtype in TOLERANCES)))
        faults += [f"{device}, {', '.join(key)}: {c.fault}" for key, c in cells.items() if c.fault]
    print("\nEach number is the largest relative error of an output or a gradient.")
    print(*faults, f"{len(faults)} failed." if faults else "All passed.", sep="\n")
    if faults:
        sys.exit(1)
