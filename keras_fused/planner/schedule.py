"""The order in which the kernels compute a chain, forward and backward."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from keras_fused.ir.graph import Graph, inputs_of
from keras_fused.ir.nodes import Value
from keras_fused.ir.plan import Call, pruned
from keras_fused.ir.settings import LINEAR
from keras_fused.planner import accumulated, biased, folded, joints, linking
from keras_fused.planner.accumulated import Accumulated
from keras_fused.planner.backflows import Backflow, Backflows, Unwound
from keras_fused.planner.choice import choose
from keras_fused.planner.convolvers import BackendConvolver, Convolver, MatrixConvolver
from keras_fused.planner.direct import Direct, Writer
from keras_fused.planner.links import Link, Step, Unwind
from keras_fused.planner.norms import Normalizer
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, Sources, bias_table
from keras_fused.planner.target import Target
from keras_fused.planner.units import Branch, Unit, find_units
from keras_fused.planner.windowed import WindowConvolver, is_stem, widths_of

# Making one adds a unit's forward pass to the program, and leaves its output in `result`.
Route = Direct | folded.Folded | biased.Biased | Accumulated

_LINKS = {
    "sum": linking.add,
    "split": joints.split,
    "max-pool": linking.pool,
    "average pool": linking.pool,
    "overlapping max-pool": linking.overlapping_pool,
    "subsampling": linking.pick,
    "global pool": linking.mean,
    "upsampling": linking.upsample,
    "dropout": linking.dropout,
    "scale": linking.scale,
    "squeeze-and-excite": linking.excite,
}
# A product repeats its prologue for every 128 columns. Twice pays only for a rectifier.
_TILE = 128


class Schedule:
    """Making one adds a chain's forward pass to a program.

    Args:
        values: Each input, and each weight of a unit, in the form that the kernels take.
        trimmed: Whether the output is going to be sliced.
        drops: Whether to drop a unit's output where that pays, and write it again going backward.
    """

    def __init__(
        self,
        program: Program,
        steps: Sequence[Step],
        values: Mapping[Value, Value],
        trimmed: bool = False,
        drops: bool = True,
    ) -> None:
        self.program, self.values, self.trimmed, self.drops = program, values, trimmed, drops
        self.steps, self.sources = joints.nested(steps), Sources(program)
        self.sources.update({x: Source(y) for x, y in values.items()})
        self.joints = joints.Joints(self.sources, self.steps)
        self.readers: dict[Value, list[Step]] = collections.defaultdict(list)
        for step in self.steps:
            for x in step.inputs:
                self.readers[x].append(step)
        links = (step for step in self.steps if isinstance(step, Link))
        self.gated = {link.outputs[0] for link in links if link.kind == "squeeze-and-excite"}
        self.routes: dict[Value, Route] = {}  # by the unit's output
        self.unwinds: dict[Step, Unwind] = {}  # of the links
        self.moments: dict[Value, Value] = {}  # where those of the batch norms are
        for step in self.steps:
            if isinstance(step, Unit):
                self.routes[step.output] = route = self._route(step)
                self.sources[step.output] = route.result
            elif step.kind == "concatenation":
                self.unwinds[step] = self.joints.join(step)
            else:
                self.unwinds[step] = _LINKS[step.kind](self.sources, step)
        self.output = self.sources.tensor(self.steps[-1].outputs[0]).x

    def _writer(self, unit: Unit, accumulates: bool) -> Writer:
        """Whatever reads a unit applies its batch norm and activation as it loads, if it can."""
        readers = self.readers[unit.output]
        if unit.seed:
            return "kernel"
        if not readers:
            # XLA merges it into a slice, or into a gate after a smooth activation.
            merges = self.trimmed or not unit.function.is_rectifier
            return "xla" if merges and self.program.target.xla and not unit.alpha else "kernel"
        if unit.shortcut or unit.is_raw:
            return "kernel"
        if all(isinstance(reader, Link) for reader in readers):
            return "links"
        if not (reader := self._only_convolution(unit.output)) or not unit.function.is_basic:
            return "kernel"
        main = reader.main
        assert main.conv
        kernel = self.values[main.conv.kernel]
        kind, (width, _) = choose(self.program.target, main, kernel, True), widths_of(kernel)
        if kind is MatrixConvolver:
            is_cheap = unit.function.is_rectifier
            # These are worth it however often the product repeats it.
            is_large = unit.main.slides or self.joints.grows(unit.main.source)
            widest = _TILE if not is_cheap else math.inf if is_large else 2 * _TILE
            return "loader" if self._has_prologue(reader, widest) else "kernel"
        if kind is WindowConvolver and self.drops and not accumulates:
            return "kernel" if is_stem(width * main.groups, kernel) else "loader"
        return "reader" if main.slides and not accumulates else "kernel"

    def _only_convolution(self, x: Value) -> Unit | None:
        """Returns the unit whose main convolution is all that reads a value."""
        reader, *others = self.readers[x]
        is_main = isinstance(reader, Unit) and reader.main.conv and reader.main.source is x
        return reader if isinstance(reader, Unit) and is_main and not others else None

    def _has_prologue(self, unit: Unit, widest: float) -> bool:
        """A product has one in 16 bits. It pays for a narrowing one that would not be folded."""
        main = unit.main
        assert main.conv
        width, columns = widths_of(kernel := self.values[main.conv.kernel])
        if choose(self.program.target, main, kernel, True) is not MatrixConvolver:
            return False
        fits = main.source.dtype != "float32" and max(main.window.strides) == 1
        pays = columns < 2 * width and columns <= widest and not unit.has_two_branches
        return fits and pays and self.drops

    def _route(self, unit: Unit) -> Route:
        program, accumulates = self.program, accumulated.serves(self.program, unit, self.joints)
        writer = self._writer(unit, accumulates)
        convolvers = [] if accumulates else [self._convolver(branch) for branch in unit.branches]
        normalizers = [Normalizer(program, branch, self.values) for branch in unit.branches]
        function = LINEAR if writer == "reader" else unit.function
        route: Route
        if accumulates:
            defers = writer in ("loader", "links")
            route = Accumulated(program, unit, self.joints, normalizers[0], defers)
        elif folded.serves(unit, function, convolvers):
            route = folded.Folded(program, function, convolvers, normalizers)
            route.main.origin = self._origin(unit)
            if writer == "reader":
                route.result = Source(route.like, None, unit.function, pending=True)
        else:
            self._drop_input(unit, convolvers[0])
            if biased.serves(unit):
                defers = writer == "links"
                route = biased.Biased(program, unit.function, convolvers[0], normalizers[0], defers)
            else:
                route = Direct(program, unit, convolvers, normalizers, writer)
        for normalizer in normalizers:
            self.moments |= normalizer.moments
        return route

    def _convolver(self, branch: Branch) -> Convolver:
        x = branch.source
        # A unit that one convolution reads has left it only what that can apply.
        is_ready = x in self.routes and self._only_convolution(x)
        source = self.sources[x] if is_ready else self._gated(x) or self.sources.tensor(x)
        if branch.conv is None:
            return Convolver(self.program, source)
        kernel = self.values[branch.conv.kernel]
        kind = choose(self.program.target, branch, kernel, source.pending)
        return kind(self.program, source, branch, kernel)

    def _gated(self, x: Value) -> Source | None:
        """Returns a squeeze-and-excite step's output, if a product is to compute it as it loads."""
        reader, source = x in self.gated and self._only_convolution(x), self.sources[x]
        if not (reader and source.function.is_basic and self._has_prologue(reader, _TILE)):
            return None
        table = source.table or bias_table(self.program, source.like)
        return dataclasses.replace(source, table=table, pending=True)

    def _origin(self, unit: Unit) -> Source | None:
        """Returns the view that a folded unit's input was written from, if that is kept anyway."""
        x, (width, *_) = unit.main.source, unit.main.widths
        previous = self.routes.get(x)
        if not (self.drops and isinstance(previous, Direct) and self._only_convolution(x)):
            return None
        fits = x.dtype != "float32" and max(unit.main.window.strides) == 1
        if not (fits and (width or 0) <= _TILE and previous.is_rectified_view):
            return None
        previous.is_replaced = True
        return previous.view

    def _drop_input(self, unit: Unit, reader: Convolver) -> None:
        """Before the backend's convolution, writing an output again costs one store.

        Before a product it may cost a pass more, which pays for wide pre-activations and gates.
        """
        x = unit.main.source
        is_backends = type(reader) is BackendConvolver and not reader.needs_its_input
        if not (self.drops and self._only_convolution(x)):
            return
        previous, takes_any = self.routes.get(x), is_backends or isinstance(reader, MatrixConvolver)
        if x in self.gated and takes_any and not reader.source.pending:
            self.sources.dropped.add(x)
        elif isinstance(previous, Accumulated):
            previous.dropped = takes_any and not previous.result.pending
        elif isinstance(previous, Direct) and previous.result.pending:
            previous.dropped = reader.reads_activated
        elif isinstance(previous, Direct) and previous.can_drop:
            first = self.steps[0]
            is_first = isinstance(first, Unit) and first.output is x and not first.main.conv
            adds = any(isinstance(step, Unit) and step.shortcut for step in self.steps)
            previous.dropped = is_backends or (is_first and not adds and takes_any)

    def backward(self, upstream: Mapping[Value, Value]) -> dict[Value, Value]:
        """Adds the backward pass, and returns the gradients of the inputs and weights.

        Each step goes back through whatever reads a unit's output, and then through the unit's
        activation and batch norms. That is PaddlePaddle's `fused_dconv_drelu_dbn`.
        """
        backflows = Backflows()
        for x, grad in upstream.items():
            backflows.add(x, Backflow.through(self.program, grad))
        found: dict[Value, Value] = {}
        self.program.scope = "fused_dconv_drelu_dbn"
        for step in reversed(self.steps):
            unwound = self._unwind(step, backflows)
            found |= unwound.gradients
            for x in step.outputs:
                found |= backflows.to_kernels(x, unwound.rebuilt or self.sources[x].x)
            for x, backflow in reversed([*zip(step.inputs, unwound.backflows, strict=True)]):
                backflows.add(x, backflow)
        self.program.scope = ""
        for x in backflows.waiting():
            found[x] = backflows.take(x, self.values[x]).gated()
            found |= backflows.to_kernels(x, self.values[x])
        return found

    def _unwind(self, step: Step, backflows: Backflows) -> Unwound:
        if isinstance(step, Link):
            return self.unwinds[step](
                *(backflows.take(x, self.sources[x].like) for x in step.outputs)
            )
        route, x = self.routes[step.output], step.main.source
        gradient = backflows.take(step.output, route.like)
        if isinstance(route, Accumulated) and x in backflows:
            return route.unwind(gradient, backflows.take(x, self.sources[x].like))
        return route.unwind(gradient)


def plan_gradients(
    graph: Graph, target: Target, upstream: Mapping[Value, Value], known: Collection[Value]
) -> tuple[list[Call], dict[Value, Value], dict[Value, Value]]:
    """Plans the backward pass alone, of a graph that is one chain with its channels last.

    It returns the calls, where they expect each `known` value, and where they leave each gradient.
    """
    program, units = Program(target), find_units(graph, dataclasses.replace(target, insist=True))
    values = {x: x for x in inputs_of(graph.nodes)} | {w: w for n in graph.nodes for w in n.weights}
    schedule = Schedule(program, units, values, drops=not known)
    gradients = schedule.backward(upstream)
    places = {x: schedule.sources[x].x for x in known}
    return pruned(program.calls, gradients.values(), places.values()), places, gradients
