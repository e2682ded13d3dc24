"""Draws the tables and the chart of the performance page from `results.csv`.

    python docs/figures.py [GROUP ...]

It measures the rows of any groups again on this machine, and then rewrites the page's tables. As a
MkDocs hook, it adds the chart.
"""

import csv
import io
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

RESULTS, PAGE = (Path(__file__).with_name(name) for name in ("results.csv", "performance.md"))
_MEASURED = ("device", "versions", "stock_ms", "fused_ms", "stock_gib", "fused_gib")

Row = dict[str, str]


def read(path: Path = RESULTS) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _ratios(row: Row) -> dict[str, float]:
    found = {"Speed": float(row["stock_ms"]) / float(row["fused_ms"])}
    if row["stock_gib"]:
        found["Memory"] = float(row["fused_gib"]) / float(row["stock_gib"])
    return found


def _table(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        found = {"Model": row["model"], "Setting": row["setting"], "Device": row["device"]}
        for ratio, (unit, digits) in zip(
            _ratios(row).items(), [("ms", 1), ("GiB", 2)], strict=False
        ):
            for side in ("Stock", "Fused"):
                found[f"{side} {unit}"] = f"{float(row[f'{side}_{unit}'.lower()]):.{digits}f}"
            found[ratio[0]] = f"{ratio[1]:.2f}x"
        return found

    header = list(cells(rows[0]))
    lines = [header, ["---"] * len(header), *(cells(row).values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_tables(page: str, rows: list[Row]) -> str:
    """Returns the page with the rows of each group in the table after that group's marker."""

    def table(marker: re.Match[str]) -> str:
        return marker[1] + _table([row for row in rows if row["group"] == marker[2]])

    return re.sub(r"(<!-- results: (\S+) -->\n\n)(?:\|.*\n)*", table, page)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Returns a page with a chart of the GPU's training steps under XLA where its marker stands."""
    if "<!-- chart -->" not in markdown:
        return markdown
    training = [
        row for row in read() if row["group"] in ("transformers", "batch-norm", "other-norms")
    ]
    rows = {row["model"].strip("`"): _ratios(row) for row in reversed(training)}
    figure = Figure(figsize=(7, 1 + 0.25 * len(rows)), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2, sharey=True), ("Speed", "Memory"), strict=True):
        bars = axes.barh(list(rows), [ratios[column] for ratios in rows.values()])
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=f"{column}, as a ratio to stock", xmargin=0.25, ymargin=0.01)
    figure.savefig(drawing := io.StringIO(), format="svg")
    svg = drawing.getvalue()
    return markdown.replace("<!-- chart -->", f"<div>{svg[svg.index('<svg') :]}</div>")


def measured(row: Row) -> Row:
    """Runs a row's benchmark in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "keras_fused", "bench", *shlex.split(row["arguments"])]
        subprocess.run([*command, "--output", f"{folder}/row"], check=True)
        (found,) = read(Path(folder, "row.csv"))
    return row | {name: found[name] for name in _MEASURED}


def main(groups: list[str]) -> None:
    rows = read()
    if unknown := set(groups) - (known := {row["group"] for row in rows}):
        sys.exit(f"The groups are {', '.join(sorted(known))}. Received: {', '.join(unknown)}")
    for index in (i for i, row in enumerate(rows) if row["group"] in groups):
        rows[index] = measured(rows[index])
        with RESULTS.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), rows), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
