"""Times a kernel's candidate tilings while tracing, and remembers the winner on disk."""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import keras

from keras_fused.ir.sizes import NOMINAL_BATCH
from keras_fused.native.adapter import backend
from keras_fused.native.builds import cache_folder
from keras_fused.native.library import load

Tiling = dict[str, int]
Operands = dict[str, tuple[list[int], str]]

C = TypeVar("C")

_REPEATS = 20
_winners: dict[Path, int] = {}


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
    tiles = (32, 64, 128) if "stride0" in attributes else (64, 128)
    return [{"hopper": h, "tile": t} for h in range(attributes["hopper"] + 1) for t in tiles]


def is_possible() -> bool:
    """Timings on one GPU serve the others only if they are the same model."""
    return len({gpu.name for gpu in load().gpus}) == 1 and not backend().deterministic()


def fastest(kernel: str, arguments: dict[str, Any]) -> Tiling:
    """Returns the best tiling, or an empty one where timing is impossible or would mislead."""
    operands, attributes = problem_of(kernel, arguments)
    if not is_possible() or not all(all(shape) for shape, _ in operands.values()):
        return {}
    candidates = candidates_for(attributes)
    timings = functools.partial(time_candidates, kernel, operands, attributes, candidates)
    problem = json.dumps([kernel, operands, attributes, candidates])
    return remembered(problem, candidates, timings) or {}


def remembered(problem: str, candidates: list[C], timings: Callable[[], list[float]]) -> C | None:
    """Returns the fastest candidate, timed once on a machine, or `None` if memory ran out."""
    name = hashlib.sha256((machine() + problem).encode()).hexdigest()[:32]
    path = cache_folder() / "search" / f"{name}.json"
    if path in _winners:
        return candidates[_winners[path]]
    with contextlib.suppress(OSError, ValueError):
        return candidates[_winners.setdefault(path, candidates.index(json.loads(path.read_text())))]
    try:
        times = timings()
    except Exception as error:
        if not backend().out_of_memory(error):
            raise
        return None
    _winners[path] = index = times.index(min(times))
    # A whole file appears at once, so processes need no lock. A cache that cannot be written only
    # costs the next process a search.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_text(json.dumps(candidates[index]))
            draft.replace(path)
    return candidates[index]


@functools.cache
def machine() -> str:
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
