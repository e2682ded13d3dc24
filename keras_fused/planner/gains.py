"""Which steps of a chain are faster in the kernels than in stock layers."""

from collections.abc import Sequence

from keras_fused.ir.graph import Graph
from keras_fused.ir.nodes import Activation, Multiply, Node, Opaque, Rescale, Scale, Value
from keras_fused.planner.choice import choose
from keras_fused.planner.links import Link, Step
from keras_fused.planner.target import Target
from keras_fused.planner.units import Unit
from keras_fused.planner.windowed import WindowConvolver

ONEDNN_IS_AS_FAST = "in inference on a CPU, stock layers run it as fast"


class Gains:
    """Judges the steps at the ends of a chain. Those between two that gain are always taken."""

    def __init__(self, graph: Graph, target: Target, steps: Sequence[Step]) -> None:
        self.graph, self.target = graph, target
        self.units = {step.output: step for step in steps if isinstance(step, Unit)}
        self.linked = {node for step in steps if isinstance(step, Link) for node in step.nodes}
        self.around_depthwise = set()
        for unit in self.units.values():
            first = self.units.get(unit.main.source)
            first = first if first and _is_separable(first, unit) else unit
            if unit.main.norm and first.main.slides:
                self.around_depthwise |= {first, unit}
                # A depthwise kernel applies whatever comes before it as it loads.
                if first.main.source in self.units and graph.after(first.main.source):
                    self.around_depthwise.add(self.units[first.main.source])

    def trimmed(self, chain: list[Step]) -> list[Step]:
        """Returns a chain without its first steps that gain nothing, or else without its last."""
        readers = {step.main.source: step for step in chain if isinstance(step, Unit)}
        kept: list[Step] = []
        made: set[Value] = set()
        for step in chain:
            if not made.isdisjoint(step.inputs) or self._starts(step, readers.get(step.outputs[0])):
                kept.append(step)
                made.update(step.outputs)
        if kept == chain and not self._ends(last := kept[-1]):
            kept.pop()
            # Ending in a bare convolution lets the chain drop the tensor that it reads.
            if isinstance(last, Unit) and last.main.conv and not (last.main.bias or last.is_raw):
                kept.append(Unit(last.main._replace(norm=None)))
        return kept

    def _starts(self, step: Step, reader: Unit | None = None) -> bool:
        """Most convolutions are worth starting with only for a batch norm after them."""
        if isinstance(step, Link):
            return False
        if step.main.norm or step.pool:
            return self._gains(step)
        if self._is_a_wide_depthwise(step):
            return True
        if reader and step.activation and reader.main.norm and not reader.main.conv:
            return self._gains(reader) or self._is_in_a_window_kernel(step)
        return bool(reader and _is_separable(step, reader) and self._starts(reader))

    def _ends(self, step: Step) -> bool:
        if isinstance(step, Unit):
            # A bias or an activation would cost any other convolution a pass of its own.
            if self._is_a_wide_depthwise(step):
                return True
            main = step.main
            may_end = main.norm or main.is_pointwise or step.pool or step.is_raw
            return bool(may_end) and self._gains(step)
        if step.kind in ("dropout", "global pool"):  # which save a pass only behind a batch norm
            unit = self.units.get(step.inputs[0])
            return bool(unit and unit.main.norm and not unit.shortcut)
        # XLA merges these into their readers.
        return step.kind not in ("split", "subsampling", "upsampling", "scale")

    def _gains(self, unit: Unit) -> bool:
        """Returns whether a unit saves more passes than it keeps XLA from saving."""
        main, target = unit.main, self.target
        if not target.xla or unit.pool or unit in self.around_depthwise:
            return True
        folds = main.is_pointwise and unit.function.is_rectifier
        if folds and target.gains_by_multiplying(main.source.dtype, *main.widths):
            return True
        if main.norm and self._is_in_a_window_kernel(unit):
            return True
        if main.conv and len(main.window.size) == 3:
            # XLA's convolution wants its channels first, and so a transpose on each side.
            return False
        if not (main.measures if main.norm else target.training):
            return False  # XLA too applies frozen statistics in one pass
        readers = (node for node in self.graph.readers[unit.output] if node not in self.linked)
        return not any(_absorbs(node, unit) for node in readers)

    def _is_a_wide_depthwise(self, unit: Unit) -> bool:
        """The backend's gradients of a 7x7 one are so slow that ours gain without a batch norm."""
        main, trains = unit.main, self.target.gpu and self.target.training
        return trains and main.slides and main.window.size[0] == 7 and not main.norm

    def _is_in_a_window_kernel(self, unit: Unit) -> bool:
        conv = unit.main.conv
        return conv is not None and choose(self.target, unit.main, conv.kernel) is WindowConvolver


def _absorbs(reader: Node | None, unit: Unit) -> bool:
    """XLA would apply a batch norm within a gate, or an activation that the unit could not take."""
    kind = reader.kind if isinstance(reader, Opaque) else ""
    activates = kind == "activation" or isinstance(reader, Activation)
    gates = kind == "product" or isinstance(reader, Multiply | Scale | Rescale)
    return gates or (activates and not unit.activation)


def _is_separable(first: Unit, second: Unit) -> bool:
    depthwise = first.main.conv is not None and first.main.conv.depthwise
    return depthwise and first.is_raw and second.main.is_pointwise


def beats_onednn(chain: Sequence[Step], target: Target) -> bool:
    """On a CPU, inference is all arithmetic, but for the small depthwise convolutions.

    An activation with an exponential is faster in oneDNN by more than the passes saved.
    """
    units = [step for step in chain if isinstance(step, Unit)]
    if not target.infers_with_onednn or any(unit.main.measures for unit in units):
        return True
    sizes = {unit.main.window.size for unit in units if unit.main.slides}
    return sizes == {(3, 3)} and all(u.function.kind in ("rectifier", "hard_silu") for u in units)
