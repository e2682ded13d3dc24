"""Fuses an eager call of a Functional or Sequential model, which is a graph already.

Each run of calls that the converters understand has a plan of its own. Any other call, such as a
subclass's, is made between two runs as Keras would make it.
"""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import KerasTensor, layers, tree

from keras_fused import arguments, native, planner, runtime
from keras_fused.frontend import heads, hooks, kinds, planning
from keras_fused.frontend.converters import CONVERTERS, UNSEEDED, NotUnderstood, calls, refuse
from keras_fused.frontend.options import SKIPPED, Options
from keras_fused.frontend.shapes import is_dense, tensors_in
from keras_fused.frontend.snapshot import Snapshot
from keras_fused.ir.nodes import Value
from keras_fused.ir.plan import Plan
from keras_fused.native import Tensor
from keras_fused.native.adapter import Orders

MOST_RUNS = 32  # that start at one call
_PRODUCTS = ("ops.DotProductAttention", "ops.Einsum", "ops.Matmul")

Tensors = dict[int, Tensor]  # by the id of the model's `KerasTensor`


class _Key(NamedTuple):
    """What a run depends on, besides its layers and its inputs. `flags` are the model's."""

    target: planner.Target
    recomputes: bool
    flags: list[bool | None]
    context: hooks.Context


class EagerGraph:
    """The calls of one Functional model, and the runs that were planned for them."""

    def __init__(self, graph: Any, options: Options) -> None:
        self.graph, self.options, self.calls = graph, options, _ordered(hooks.calls_of(graph))
        self.last_reads = {
            id(x): i for i, call in enumerate(self.calls) for x in call.input_tensors
        }
        self.last_reads |= dict.fromkeys(map(id, graph.outputs), len(self.calls))
        self._spent = collections.defaultdict(list)
        for key, position in self.last_reads.items():
            self._spent[position].append(key)
        self._runs: dict[int, collections.deque[_Run]] = {}
        self.orders: dict[Any, Orders] = collections.defaultdict(dict)

    @functools.cached_property
    def needs_tracer(self) -> bool:
        """Only a tracer finds attention and a large head, and fuses or recomputes past any call.

        It costs the host more, and so follows the graph around subclasses only if that is smaller.
        """
        held = [layer for layer, _ in kinds.nested_layers(self.graph)]
        recomputes = self.options.share < 1 or any(map(hooks.is_rematerialized, held))
        has_head = any(heads.is_large(x.shape) for x in self.graph.outputs)
        has_product = any(calls.name_of(call.operation) in _PRODUCTS for call in self.calls)
        has_attention = has_product or any(isinstance(x, kinds.ATTENTION) for x in held)
        own = sum(kinds.is_notable(call.operation) for call in self.calls)
        has_blocks = not all(kinds.is_graph(x) for x in held if kinds.can_open(x))
        is_of_blocks = has_blocks and 2 * own < sum(map(kinds.is_notable, held))
        return recomputes or has_head or has_attention or is_of_blocks

    def run(self, model: keras.Model, args: Any, kwargs: Any, plans: bool = True) -> Any:
        """Returns `model.call(*args, **kwargs)`. Unlike that, it holds no tensor past its use."""
        target = planning.target_for(kwargs, tensors_in((args, kwargs)))
        recomputes = planning.may_recompute(kwargs, target)
        flags = [x for x in (*args[1:], kwargs.get("training")) if isinstance(x, bool | None)]

        def walk(inputs: list[Tensor], wrap: Any) -> list[Tensor]:
            tensors, position = dict(zip(map(id, self.graph.inputs), inputs, strict=False)), 0
            while position < len(self.calls):
                key = plans and _Key(target, recomputes, flags, hooks.context())
                fused = self._run_at(position, tensors, wrap, key) if key else None
                end = max(fused.end if fused else 0, position + 1)
                has_run = fused and fused.run(tensors)
                for turn in range(position, end):
                    if not has_run:
                        self._call_stock(self.calls[turn], tensors, wrap)
                    for spent in self._spent.get(turn, ()):
                        tensors.pop(spent, None)
                position = end
            return [tensors[id(x)] for x in self.graph.outputs]

        return type(model).call(hooks.with_walk(model, walk), *args, **kwargs)

    def _call_stock(self, call: Any, tensors: Tensors, wrap: Any) -> None:
        args, kwargs = call.arguments.fill_in(tensors)
        outputs = tree.flatten(wrap(call.operation)(*args, **kwargs))
        tensors.update(zip(map(id, call.outputs), outputs, strict=False))

    def _run_at(self, start: int, tensors: Tensors, wrap: Any, key: _Key) -> "_Run | None":
        if calls.name_of(self.calls[start].operation) not in CONVERTERS:
            return None
        if planning.dry_run.get() or native.backend().compiling():  # whose tensors are not real
            return _Run(self, start, tensors, wrap, key)
        kept = self._runs.setdefault(start, collections.deque(maxlen=MOST_RUNS))
        if not (found := next((x for x in kept if x.key == key and x.fits(tensors)), None)):
            kept.appendleft(found := _Run(self, start, tensors, wrap, key))
        return found


def _ordered(nodes: list[Any]) -> list[Any]:
    """Moves each pure op that has no converter up to its inputs, where it parts no run."""
    made: dict[int, tuple[int, ...]] = {}
    keys = []
    for position, node in enumerate(nodes):
        op = node.operation
        is_keras = not isinstance(op, keras.Layer) and type(op).__module__.startswith("keras.")
        given = tree.flatten([node.arguments.args, node.arguments.kwargs, [*vars(op).values()]])
        moves = is_keras and not any(map(callable, given)) and calls.name_of(op) not in CONVERTERS
        after = max((made.get(id(x), (-1,)) for x in node.input_tensors), default=(-1,))
        keys.append((after[0], position) if moves else (position,))
        made |= dict.fromkeys(map(id, node.outputs), keys[-1])
    return [node for _, node in sorted(zip(keys, nodes, strict=True), key=operator.itemgetter(0))]


class _Run(runtime.Computation):
    """The calls from `start` up to `end`. It holds no tensor of the call that it was planned in.

    Attributes:
        values: What stands for each `KerasTensor`, by its id. `inputs` has those from outside.
        masks: For each value that carries a mask, the input whose mask that is.
    """

    def __init__(
        self, graph: EagerGraph, start: int, tensors: Tensors, wrap: Any, key: _Key
    ) -> None:
        super().__init__()
        self.key, self.end, self.dry = key, start, planning.dry_run.get()
        self.values: dict[int, Value] = {}
        self.inputs: dict[int, Value] = {}
        self.masks: dict[Value, int] = {}
        self._state: set[int] = set()
        before = self.context = hooks.context()
        for call in graph.calls[start:]:
            count = len(self.nodes)
            try:
                self._add(call, tensors, wrap, graph.options)
            except NotUnderstood as error:
                self.roll_back(count)
                if self.dry and self.end == start and kinds.is_notable(call.operation):
                    self.dry.left.append((self.dry.path_of(call.operation), str(error)))
                    self.dry.called.add(id(call.operation))
                break
            self.end, self.context = self.end + 1, hooks.context()
        hooks.restore(before)
        made = (i for i in self.values if i not in self.inputs)
        self.outputs = [i for i in made if graph.last_reads.get(i, 0) >= self.end]
        own = self.graph_of([self.values[i] for i in self.outputs])
        self.plan = planning.plan(self, own, key.target, graph.options if key.recomputes else None)
        self._operations = [call.operation for call in graph.calls[start : self.end]]
        self._orders = graph.orders[start, self.end, key.target.training]
        self._classes = set(map(type, self._operations))
        self._forms, self._snapshot = self._forms_of(tensors), Snapshot(self._operations)
        if self.dry:
            self.dry.plans.append(self.plan)
            self.dry.called.update(map(id, self._operations))

    def _add(self, call: Any, tensors: Tensors, wrap: Any, options: Options) -> None:
        op, given = call.operation, (call.arguments.args, call.arguments.kwargs)
        if options.skips(op):
            refuse(SKIPPED)
        symbols, constants = calls.operands(op, *given, lambda x: isinstance(x, KerasTensor))
        inputs = [self._value(id(x), tensors) for x in symbols]
        mask, keywords = next((self.masks[x] for x in inputs if x in self.masks), None), {}
        if isinstance(op, keras.Layer):
            if op.activity_regularizer is not None:
                refuse("it has an activity regularizer, and the call is eager")
            if _is_hooked(op):
                refuse("a hook watches it")
            if mask and not _hands_on_masks(op):
                refuse("it reads a mask")
            specs = _filled(given, self.values, lambda x: KerasTensor(x.shape, x.dtype, name="x"))
            found = hooks.prepared(wrap(op), *specs)
            keywords = {"training": found["training"]} if "training" in found else {}
            calls.operands(op, given[0], given[1] | keywords, lambda _: True)
        self.name, start = self.dry.path_of(op) if self.dry else op.name, len(self.nodes)
        outputs = tree.flatten(calls.convert(self, op, inputs, keywords.get("training"), constants))
        if self.draws_globally(start):
            refuse(UNSEEDED)
        # A region runs at its last node's turn, which must not pass another use of its state.
        state = [x for x in op.variables if not x.trainable] if _has_state(op) else []
        if not self._state.isdisjoint(map(id, state)):
            refuse()
        self._state.update(map(id, state))
        self.values.update(zip(map(id, call.outputs), outputs, strict=True))
        if mask and isinstance(op, keras.Layer):
            self.masks[outputs[0]] = mask

        def run(read: Callable[[Value], Tensor]) -> list[Tensor]:
            args, kwargs = _filled(given, self.values, read)
            with hooks.within({}):
                return tree.flatten(op(*args, **kwargs | keywords))

        self.stock(start, outputs, run)
        if hooks.is_rematerialized(op):
            self.rematerialized.update(self.nodes[start:])

    def _value(self, key: int, tensors: Tensors) -> Value:
        if key not in self.values:
            if not is_dense(x := tensors[key]):
                refuse("its input is no dense tensor")
            self.values[key] = self.inputs[key] = Value(tuple(x.shape), arguments.dtype_of(x))
            if hooks.masks_of([x])[0] is not None:
                self.masks[self.values[key]] = key
        return self.values[key]

    def _forms_of(self, tensors: Tensors) -> list[Any] | None:
        given = [tensors[key] for key in self.inputs]
        if not all(map(is_dense, given)):
            return None
        pairs = zip(given, hooks.masks_of(given), strict=True)
        return [(tuple(x.shape), x.dtype, mask is None) for x, mask in pairs]

    def fits(self, tensors: Tensors) -> bool:
        """Returns whether the inputs have the same forms, and no layer or class has changed."""
        if any(x.shape != tuple(getattr(tensors[i], "shape", ())) for i, x in self.inputs.items()):
            return False
        is_same = self._snapshot.describes(self._operations) and not any(
            map(_is_hooked, self._operations)
        )
        is_stock = is_same and not any(map(kinds.foreign_method, self._classes))
        return is_stock and self._forms == self._forms_of(tensors)

    def run(self, tensors: Tensors) -> bool:
        """Adds the outputs to the tensors, unless nothing is fused. Returns whether it did."""
        if self.dry or not (self.plan.regions or self.plan.segments):
            return False
        inputs = {x: tensors[key] for key, x in self.inputs.items()}
        found = runtime.SegmentedExecution(self, self.plan, inputs, hooks.uncast).run()
        if native.is_eager_backend() and not native.backend().compiling():
            found = self._with_stock_strides(found, inputs)
        hooks.restore(self.context)
        tensors.update(zip(self.outputs, found, strict=True))
        masked = [key for key in self.outputs if self.values[key] in self.masks]
        sources = [tensors[self.masks[self.values[key]]] for key in masked]
        hooks.set_masks([tensors[key] for key in masked], hooks.masks_of(sources))
        return True

    def _with_stock_strides(
        self, outputs: list[Tensor], inputs: dict[Value, Tensor]
    ) -> list[Tensor]:
        """Those decide the mask of any dropout that reads an output."""

        def stock(given: list[Tensor]) -> list[Tensor]:
            fakes = dict(zip(inputs, given, strict=True))
            return runtime.Execution(self, Plan(self.plan.graph), fakes, hooks.uncast).run()

        backend, shapes = native.backend(), [y.shape for y in outputs]
        strides = backend.strides_of(stock, list(inputs.values()), shapes, self._orders)
        return list(map(backend.with_strides, outputs, strides))


def _filled(given: Any, values: dict[int, Value], function: Callable[[Value], Any]) -> Any:
    def fill(x: Any) -> Any:
        return function(values[id(x)]) if isinstance(x, KerasTensor) else x

    return tree.map_structure(fill, given)


def _is_hooked(op: Any) -> bool:
    is_module = native.is_eager_backend() and isinstance(op, keras.Layer)
    return is_module and native.backend().is_hooked(op)


def _has_state(op: Any) -> bool:
    return isinstance(op, layers.BatchNormalization) or hasattr(op, "seed_generator")


def _hands_on_masks(layer: keras.Layer) -> bool:
    is_default = type(layer).compute_mask is keras.Layer.compute_mask
    return layer.supports_masking and is_default and "mask" not in layer.call.__code__.co_varnames
