"""Which units of a chain are faster in the kernels than in stock layers, as measured."""

from collections.abc import Callable, Sequence

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Multiply, Opaque
from keras_fused.planner.choice import choose
from keras_fused.planner.target import Target
from keras_fused.planner.units import Unit
from keras_fused.planner.windowed import WindowConvolver

ONEDNN_IS_AS_FAST = (
    "In inference on a CPU, only chains with a depthwise convolution are fused. "
    "The others are as fast in stock layers."
)


def idleness(graph: Graph, target: Target, units: Sequence[Unit]) -> Callable[[Unit], bool]:
    """Returns whether a unit, at the end of a chain, keeps XLA from as many passes as it saves."""
    by_output = {unit.output: unit for unit in units}
    gaining = set()
    for unit in units:
        first = by_output.get(unit.main.source)
        first = first if first and _is_separable(first, unit) else unit
        if unit.main.norm and first.main.slides:
            gaining |= {first, unit}
            # A depthwise kernel applies whatever comes before it as it loads.
            if first.main.source in by_output and graph.after(first.main.source):
                gaining.add(by_output[first.main.source])
    return lambda unit: target.xla and unit not in gaining and not _beats_xla(graph, target, unit)


def _is_separable(first: Unit, second: Unit) -> bool:
    depthwise = first.main.conv is not None and first.main.conv.depthwise
    return depthwise and first.is_raw and second.main.is_pointwise


def _beats_xla(graph: Graph, target: Target, unit: Unit) -> bool:
    main = unit.main
    if unit.pool:
        return True
    folds = main.is_pointwise and unit.function.is_rectifier
    if folds and target.gains_by_multiplying(main.source.dtype, *main.widths):
        return True
    if main.norm and main.conv and choose(target, main, main.conv.kernel) is WindowConvolver:
        return True
    if main.conv and len(main.window.size) == 3:
        return False  # XLA's convolution wants its channels first, and so a transpose on each side
    if not (main.measures if main.norm else target.training):
        return False  # XLA too applies frozen statistics in one pass
    # XLA would apply the batch norm within a gate or an activation that the kernels lack.
    readers = graph.readers[unit.output]
    kinds = {node.kind for node in readers if isinstance(node, Opaque)}
    gated = "product" in kinds or any(isinstance(node, Multiply) for node in readers)
    return not gated and (bool(unit.activation) or "activation" not in kinds)


def trimmed(chain: list[Unit], is_idle: Callable[[Unit], bool]) -> list[Unit]:
    """Returns a chain without the units at its ends that gain nothing."""
    # A convolution is worth taking only for the batch norm before or after it.
    starts = (i for i, u in enumerate(chain) if (u.main.norm or u.pool) and not is_idle(u))
    start = next(starts, len(chain))
    if 0 < start < len(chain) and _is_separable(chain[start - 1], chain[start]):
        start -= 1
    kept = chain[start:]
    while kept and is_idle(kept[-1]):
        main = kept.pop().main
        # Ending in a bare convolution lets the chain drop the tensor that the convolution reads.
        if main.norm and main.conv and not main.bias:
            kept.append(Unit(main._replace(norm=None)))
    return kept


def beats_onednn(chain: Sequence[Unit], target: Target) -> bool:
    """On a CPU, inference is all arithmetic, but for the depthwise convolutions."""
    if target.training or not target.onednn:
        return True
    return any(unit.main.measures or unit.main.slides for unit in chain)
