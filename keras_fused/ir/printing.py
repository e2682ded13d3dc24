"""A plan as text, with the bytes that each call moves."""

import textwrap
from collections.abc import Iterator

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import JointGraph, Op
from keras_fused.ir.plan import Plan, Segment
from keras_fused.ir.sizes import NOMINAL_BATCH, bytes_moved, bytes_of

_WRAPPER = textwrap.TextWrapper(100, "stock: ", " " * 7)
_SHOWN_SETTINGS = ("window", "form", "strides", "groups", "cells")
_MAIN_LOOPS = {"hopper": "wgmma", "turing": "sm75"}


def describe(plan: Plan, batch: int = NOMINAL_BATCH) -> str:
    """Returns the calls of each region, and between them the layers that run as they are."""
    lines: list[str] = []
    stock: dict[str, None] = {}
    starts = {segment.nodes[0]: segment for segment in plan.segments}
    ends = {segment.nodes[-1] for segment in plan.segments}

    def add(*more: str) -> None:
        lines.extend([*_WRAPPER.wrap(", ".join(filter(None, stock))), *more])
        stock.clear()

    for node in plan.graph.nodes:
        if node in starts:
            add(_heading(starts[node], batch))
        if not (region := plan.owners.get(node)):
            stock[node.name] = None
        elif node is region.anchor:
            names = dict.fromkeys(each.name for each in (region.nodes[0], region.nodes[-1]))
            add(f"fused: {' .. '.join(names)} ({region.pattern})")
            add(*describe_calls(region.calls, region.inputs, batch))
        if node in ends:
            add("end of what is recomputed")
    add()
    return "\n".join(lines)


def _heading(segment: Segment, batch: int) -> str:
    return f"recomputed from {_megabytes(bytes_of(segment.inputs, batch))}:"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB"


def describe_calls(
    graph: JointGraph, inputs: list[Value], batch: int = NOMINAL_BATCH
) -> Iterator[str]:
    """Yields the lines of a joint graph, as it is after any pass."""
    names = {x: f"grad{i or ''}" for i, x in enumerate(graph.cotangents)}
    names |= {x: f"in{i}" for i, x in enumerate(inputs)}

    def name(x: Value) -> str:
        return names.get(x) or x.name or names.setdefault(x, f"t{len(names)}")

    def typed(x: Value) -> str:
        sizes = ",".join("?" if size is None else str(size) for size in x.shape)
        dtype = x.dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
        return f"{name(x)}:{dtype}[{sizes}]"

    def operand(op: Op, key: str) -> str:
        part = op.settings.get(f"{key}_channels")
        return f"{key}={name(op.operands[key])}" + (f"[{part.start}:{part.stop}]" if part else "")

    def line(op: Op) -> str:
        given = [operand(op, key) for key in op.operands]
        given += [f"{key}={op.settings[key]}" for key in _SHOWN_SETTINGS if key in op.settings]
        given += [label for key, label in _MAIN_LOOPS.items() if op.settings.get(key)]
        results, size = ", ".join(map(typed, op.results.values())), bytes_moved(op, batch)
        return f"  {_megabytes(size):>10}  {results} = {op.name}({', '.join(given)})"

    yield f"  forward from {', '.join(map(typed, inputs))}"
    yield from map(line, graph.forward)
    kept = [x for x in graph.kept if not x.name]
    size = _megabytes(bytes_of(kept, batch))
    yield f"  keeps {size}: {', '.join(map(name, kept)) or 'nothing'}"
    yield "  backward"
    yield from map(line, graph.backward)
