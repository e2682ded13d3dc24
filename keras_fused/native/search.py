"""Times a kernel's candidate tilings while tracing, and remembers the winner on disk."""

import contextlib
import functools
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import keras

from keras_fused.ir.printing import NOMINAL_BATCH
from keras_fused.native.adapter import backend
from keras_fused.native.builds import cache_folder
from keras_fused.native.library import load

Tiling = dict[str, int]
Operands = dict[str, tuple[list[int], str]]

_REPEATS = 20


def problem_of(kernel: str, arguments: dict[str, Any]) -> tuple[Operands, dict[str, int]]:
    """Returns the shapes and dtypes of a call's inputs, and its attributes."""
    description = load().module.kernels()[kernel]
    operands: Operands = {}
    for operand in description.inputs:
        tensor = arguments.get(operand.name)
        if tensor is None or (operand.name == "mask" and tensor.shape[0] is None):
            continue
        shape = [NOMINAL_BATCH if tensor.shape[0] is None else tensor.shape[0], *tensor.shape[1:]]
        operands[operand.name] = shape, keras.backend.standardize_dtype(tensor.dtype)
    return operands, {name: int(arguments.get(name, 0)) for name in description.attributes}


def candidates_for(attributes: dict[str, int]) -> list[Tiling]:
    """Returns every tiling that a call may have. Where it may use wgmma, it need not."""
    return [{"hopper": h, "tile": t} for h in range(attributes["hopper"] + 1) for t in (64, 128)]


def fastest(kernel: str, arguments: dict[str, Any]) -> Tiling:
    """Returns the best tiling, or an empty one where timing is impossible or would mislead."""
    operands, attributes = problem_of(kernel, arguments)
    # Timings on one GPU serve the others only if they are the same model.
    alike = len({gpu.name for gpu in load().gpus}) == 1
    if not alike or backend().deterministic() or not all(all(s) for s, _ in operands.values()):
        return {}
    problem = json.dumps([kernel, operands, attributes, candidates_for(attributes)])
    try:
        return _remembered(problem, cache_folder() / "search")
    except Exception as error:
        if not backend().out_of_memory(error):
            raise
        return {}


@functools.cache
def _remembered(problem: str, folder: Path) -> Tiling:
    kernel, operands, attributes, candidates = json.loads(problem)
    path = folder / f"{hashlib.sha256((_machine() + problem).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return candidates[candidates.index(json.loads(path.read_text()))]
    times = time_candidates(kernel, operands, attributes, candidates)
    winner: Tiling = candidates[times.index(min(times))]
    # A whole file appears at once, so processes need no lock. A cache that cannot be written only
    # costs the next process a search.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            draft = Path(staging, path.name)
            draft.write_text(json.dumps(winner))
            draft.replace(path)
    return winner


@functools.cache
def _machine() -> str:
    code = hashlib.sha256(load().build.library.read_bytes()).hexdigest()
    return f"{load().gpus[0].name} {tuple(load().limits)} {code}"


def time_candidates(
    kernel: str, operands: Operands, attributes: dict[str, int], candidates: list[Tiling]
) -> list[float]:
    """Returns the milliseconds that a kernel takes with each candidate, on random operands."""
    inputs = {name: backend().scratch(*operand) for name, operand in operands.items()}
    calls = [load().module.Call(kernel, inputs, attributes | tiling) for tiling in candidates]
    outputs = {name: backend().scratch(*output) for name, output in calls[0].outputs().items()}
    return [min(call.run(outputs, _REPEATS) for _ in range(2)) for call in calls]
