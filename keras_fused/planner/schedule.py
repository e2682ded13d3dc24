"""The order in which the kernels compute a chain, forward and backward."""

import collections
import functools
from collections.abc import Collection, Mapping, Sequence

from keras_fused.ir.graph import Graph, inputs_of
from keras_fused.ir.nodes import Value
from keras_fused.ir.plan import Call, pruned
from keras_fused.ir.settings import LINEAR
from keras_fused.planner import folded
from keras_fused.planner.choice import choose
from keras_fused.planner.convolvers import BackendConvolver, Convolver, MatrixConvolver, Source
from keras_fused.planner.direct import Direct, Writer
from keras_fused.planner.gradient import Backflow, Gradient
from keras_fused.planner.norms import Normalizer
from keras_fused.planner.program import Program
from keras_fused.planner.target import Target
from keras_fused.planner.units import Branch, Unit, find_units
from keras_fused.planner.windowed import WindowConvolver, is_stem, widths_of

# Making one adds a unit's forward pass to the program, and leaves its output in `result`.
Route = Direct | folded.Folded


class Schedule:
    """Making one adds a chain's forward pass to a program.

    Args:
        values: Each input and weight of the chain, in the form that the kernels take.
        trimmed: Whether the output is going to be sliced.
        drops: Whether to drop a unit's output where that pays, and write it again going backward.
    """

    def __init__(
        self,
        program: Program,
        units: Sequence[Unit],
        values: Mapping[Value, Value],
        trimmed: bool = False,
        drops: bool = True,
    ) -> None:
        self.program, self.units, self.values = program, units, values
        self.shortcut_sources = {unit.shortcut.source for unit in units if unit.shortcut}
        self.sources = {x: Source(y) for x, y in values.items()}
        self.routes: list[Route] = []
        self.moments: dict[Value, Value] = {}  # where those of the batch norms are
        for unit, reader in zip(units, [*units[1:], None], strict=True):
            writer = self._writer(unit, reader) if reader else self._last_writer(unit, trimmed)
            writer = "kernel" if writer == "loader" and not drops else writer
            self.routes.append(self._route(unit, writer, drops))
            self.sources[unit.output] = self.routes[-1].result
        self.output = self.routes[-1].result.x

    def _writer(self, unit: Unit, reader: Unit) -> Writer:
        """A convolution that can applies the batch norm and activation before it as it loads."""
        main = reader.main
        if unit.shortcut or unit.is_raw or not main.conv or unit.output in self.shortcut_sources:
            return "kernel"
        kernel = self.values[main.conv.kernel]
        kind, (width, columns) = choose(self.program.target, main, kernel, True), widths_of(kernel)
        if kind is WindowConvolver:
            return "kernel" if is_stem(width * main.groups, kernel) else "loader"
        # A product has a prologue in 16 bits and in training, and if it is never folded.
        plain = max(main.window.strides) == 1 and main.measures and columns < 2 * width
        narrow = unit.output.dtype != "float32" and kind is MatrixConvolver
        projected = unit.main.slides and unit.function.is_rectifier and plain and narrow
        return "reader" if main.slides or projected else "kernel"

    def _last_writer(self, unit: Unit, trimmed: bool) -> Writer:
        """XLA merges it into a slice, or into the squeeze-and-excite after a smooth activation."""
        merges = trimmed or not unit.function.is_rectifier
        return "xla" if merges and self.program.target.xla else "kernel"

    def _route(self, unit: Unit, writer: Writer, drops: bool) -> Route:
        program, values = self.program, self.values
        convolvers = [self._convolver(branch) for branch in unit.branches]
        normalizers = [Normalizer(program, branch, values) for branch in unit.branches]
        function = LINEAR if writer == "reader" else unit.function
        route: Route
        if folded.serves(unit, function, convolvers):
            route = folded.Folded(program, function, convolvers, normalizers)
            if writer == "reader":
                route.result = Source(route.like, None, unit.function, pending=True)
        else:
            if drops:
                self._drop_input(unit, convolvers[0])
            route = Direct(program, unit, convolvers, normalizers, writer)
        for normalizer in normalizers:
            self.moments |= normalizer.moments
        return route

    def _convolver(self, branch: Branch) -> Convolver:
        source = self.sources[branch.source]
        if branch.conv is None:
            return Convolver(self.program, source)
        kernel = self.values[branch.conv.kernel]
        kind = choose(self.program.target, branch, kernel, source.pending)
        return kind(self.program, source, branch, kernel)

    def _drop_input(self, unit: Unit, reader: Convolver) -> None:
        """Before the backend's convolution, writing an output again costs one store.

        Before a product it costs a pass more, which pays only for the wide inputs of a DenseNet.
        """
        previous = self.routes[-1] if self.routes else None
        if isinstance(previous, Direct) and unit.main.source not in self.shortcut_sources:
            dense = len(self.routes) == 1 and not (self.units[0].main.conv or self.shortcut_sources)
            if previous.result.pending:
                previous.dropped = reader.reads_activated
            elif not (previous.is_raw or previous.is_lean):
                previous.dropped = dense or type(reader) is BackendConvolver

    def backward(self, upstream: Mapping[Value, Value]) -> dict[Value, Value]:
        """Adds the backward pass, and returns the gradients of the inputs and weights.

        Each step goes back through whatever reads a unit's output, and then through the unit's
        activation and batch norms. That is PaddlePaddle's `fused_dconv_drelu_dbn`.
        """
        # For each value, what waits to flow back into it. A main branch comes first, as the one
        # whose product is worth fusing.
        readers: dict[Value, list[Backflow]] = collections.defaultdict(list)
        for x, grad in upstream.items():
            readers[x].append(Backflow.through(self.program, grad))
        found: dict[Value, Value] = {}
        self.program.scope = "fused_dconv_drelu_dbn"
        for unit, route in zip(self.units[::-1], self.routes[::-1], strict=True):
            backflows = readers.pop(unit.output)
            unwound = route.unwind(_total(backflows, route.like))
            found |= unwound.gradients
            for backflow in backflows:
                found |= backflow.to_kernel(unwound.output)
            for branch, backflow in reversed([*zip(unit.branches, unwound.backflows, strict=True)]):
                readers[branch.source].insert(0, backflow)
        self.program.scope = ""
        for x, backflows in readers.items():
            found[x] = _total(backflows, self.values[x]).gated()
            for backflow in backflows:
                found |= backflow.to_kernel(self.values[x])
        return found


def _total(backflows: Sequence[Backflow], like: Value) -> Gradient:
    first, *others = (backflow.to_input(like) for backflow in backflows)
    return functools.reduce(lambda a, b: a.plus(b, like), others, first).whole(like)


def plan_gradients(
    graph: Graph, target: Target, upstream: Mapping[Value, Value], known: Collection[Value]
) -> tuple[list[Call], dict[Value, Value], dict[Value, Value]]:
    """Plans the backward pass alone, of a graph that is one chain with its channels last.

    It returns the calls, where they expect each `known` value, and where they leave each gradient.
    """
    program, units = Program(target), find_units(graph, insist=True)
    values = {x: x for x in inputs_of(graph.nodes)} | {w: w for n in graph.nodes for w in n.weights}
    schedule = Schedule(program, units, values, drops=not known)
    gradients = schedule.backward(upstream)
    places = {x: schedule.sources[x].x for x in known}
    return pruned(program.calls, gradients.values(), places.values()), places, gradients
