"""The benchmark's table and chart."""

import csv
import importlib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import keras

from keras_fused.bench.measure import Result


def describe(result: Result) -> str:
    """Returns a result as one line."""
    line = (
        f"{result.case} ({result.setting}): {result.speedup:.2f}x the speed, "
        f"{result.stock_ms:.3f} -> {result.fused_ms:.3f} ms"
    )
    if result.stock_gib and result.fused_gib:
        line += f", {result.stock_gib:.2f} -> {result.fused_gib:.2f} GiB"
    if result.share_of_copy:
        line += f", {result.share_of_copy:.0%} of a copy's bandwidth"
    return line


def write_table(results: Sequence[Result], device: str, path: Path) -> None:
    """Writes the results as CSV."""
    backend = importlib.import_module(keras.backend.backend())
    versions = f"keras-fused {metadata.version('keras-fused')}, keras {keras.__version__}, "
    versions += f"{backend.__name__} {backend.__version__}"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["device", "versions", *Result._fields, "speedup"])
        for result in results:
            values = (*result, result.speedup)
            writer.writerow(
                [device, versions, *(round(v, 4) if isinstance(v, float) else v for v in values)]
            )


def write_chart(results: Sequence[Result], device: str, path: Path) -> None:
    """Draws each result's speed as a ratio to stock's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.55 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.case}\n{result.setting}" for result in results]
    bars = axes.barh(labels, [result.speedup for result in results], height=0.6)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="Speed as a ratio to stock Keras", title=f"keras-fused on {device}")
    figure.savefig(path)
