"""A MkDocs hook that draws the first table of the performance page where its marker stands."""

import io
import re
from typing import Any

from matplotlib.figure import Figure

_MARKER = "<!-- chart -->"


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Returns the page with its chart."""
    if _MARKER not in markdown:
        return markdown
    table = re.findall(r"(?:^\|.*\n)+", markdown.partition(_MARKER)[2], re.MULTILINE)[0]
    header, _rule, *lines = (
        [cell.strip() for cell in line.split("|")] for line in table.splitlines()
    )
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    # A row without a model varies the one above it.
    rows = [row for row in rows if row["Model"]]
    figure = Figure(figsize=(7, 1 + 0.3 * len(rows)), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2, sharey=True), ("Speed", "Memory"), strict=True):
        ratios = [float(row[column].rstrip("x")) for row in rows]
        bars = axes.barh([row["Model"].strip("`") for row in rows], ratios)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=f"{column}, as a ratio to stock", ylim=(len(rows) - 0.5, -0.5), xmargin=0.2)
    figure.savefig(drawing := io.StringIO(), format="svg")
    svg = drawing.getvalue()
    return markdown.replace(_MARKER, f"<div>{svg[svg.index('<svg') :]}</div>")
