"""A plan as text, with the bytes that each call moves."""

import math
import textwrap
from collections.abc import Iterable, Iterator

from keras_fused.ir.nodes import Value
from keras_fused.ir.plan import Call, Plan, Region

# Stand-ins for sizes that are unknown while tracing, wherever a cost must be estimated.
NOMINAL_BATCH = 128
NOMINAL_SIDE = 32
GUESSES = f"The bytes are for a batch of {NOMINAL_BATCH}, and {NOMINAL_SIDE} for any other ?."

_DTYPES = {
    "bool": ("bool", 1),
    "uint8": ("u8", 1),
    "float16": ("f16", 2),
    "bfloat16": ("bf16", 2),
    "float32": ("f32", 4),
    "float64": ("f64", 8),
    "int64": ("i64", 8),
}
_WRAPPER = textwrap.TextWrapper(100, "stock: ", " " * 7)
_SHOWN_SETTINGS = ("window", "form", "strides", "groups", "into_start", "grad_start", "x_width")
_GENERATIONS = {"hopper": "wgmma", "turing": "sm75"}


def nominal_shape(x: Value) -> list[int]:
    """Returns a shape with the stand-ins filled in."""
    guesses = [NOMINAL_BATCH, *[NOMINAL_SIDE] * len(x.shape)]
    return [guesses[axis] if size is None else size for axis, size in enumerate(x.shape)]


def bytes_of(values: Iterable[Value]) -> int:
    return sum(math.prod(nominal_shape(x)) * _DTYPES[x.dtype][1] for x in set(values))


def bytes_moved(call: Call) -> int:
    """Counts each operand and result once, and of a slice only its channels."""
    if call.name in ("reshape", "regroup", "lengths"):
        return 0
    read = {name: x for name, x in call.operands.items() if name != "like"}
    if call.name == "columns":
        return 2 * bytes_of(call.results.values())
    if call.name == "FoldGrad":  # which takes only its shape
        del read["x"]
    if call.name == "Activate":  # which leaves the rest of `into` alone
        read.pop("into", None)
    sliced = {name for name in read if f"{name}_start" in call.settings}
    sliced |= {"out", "total"} if "into_start" in call.settings else set()
    width = call.settings.get("x_width") or (read["norm"].shape[-1] if sliced else 0)
    tensors = {x: name in sliced for name, x in (read | call.results).items()}
    return bytes_of(x.like((*x.shape[:-1], width)) if cut else x for x, cut in tensors.items())


def describe(plan: Plan) -> str:
    """Returns the kernel calls of each region, and between them the layers that run as they are."""
    lines: list[str] = []
    stock: dict[str, None] = {}

    def flush() -> None:
        lines.extend(_WRAPPER.wrap(", ".join(filter(None, stock))))
        stock.clear()

    for node in plan.graph.nodes:
        if node not in plan.owners:
            stock[node.name] = None
        elif node is plan.owners[node].anchor:
            flush()
            lines.extend(_region(plan.owners[node]))
    flush()
    return "\n".join(lines)


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB"


def _region(region: Region) -> Iterator[str]:
    names = {x: f"grad{i or ''}" for i, x in enumerate(region.upstream)}
    names |= {x: f"in{i}" for i, x in enumerate(region.inputs)}

    def name(x: Value) -> str:
        return names.get(x) or x.name or names.setdefault(x, f"t{len(names)}")

    def typed(x: Value) -> str:
        sizes = ",".join("?" if size is None else str(size) for size in x.shape)
        return f"{name(x)}:{_DTYPES[x.dtype][0]}[{sizes}]"

    def line(call: Call) -> str:
        given = [f"{key}={name(x)}" for key, x in call.operands.items()]
        given += [f"{key}={call.settings[key]}" for key in _SHOWN_SETTINGS if key in call.settings]
        given += [label for key, label in _GENERATIONS.items() if call.settings.get(key)]
        results = ", ".join(map(typed, call.results.values()))
        return f"  {_megabytes(bytes_moved(call)):>10}  {results} = {call.name}({', '.join(given)})"

    ends = dict.fromkeys(node.name for node in (region.nodes[0], region.nodes[-1]))
    yield f"fused: {' .. '.join(ends)} ({region.pattern})"
    yield f"  forward from {', '.join(map(typed, region.inputs))}"
    yield from map(line, region.forward)
    kept = [x for x in region.kept if not x.name]
    yield f"  keeps {_megabytes(bytes_of(kept))}: {', '.join(map(name, kept)) or 'nothing'}"
    yield "  backward"
    yield from map(line, region.backward)
