"""Keeps what each trace was lowered to, for code that is traced again at every step."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from keras_fused.frontend.emission import Tie, Traced
from keras_fused.frontend.layer_call import DeferredCall, Trial
from keras_fused.frontend.shortcuts import Shortcut
from keras_fused.ir.plan import Plan
from keras_fused.native.adapter import Orders
from keras_fused.native.recording import Recorder, Step, Var
from keras_fused.runtime.lru import LruCache

MOST_TRACES = 256
_MOST_CALLS = 1 << 13


class TraceCache:
    """That of one model. It holds the model's layers, and no tensor of any step.

    Attributes:
        attentions: The plan for attention alone on operands of some forms.
    """

    def __init__(self) -> None:
        self.trials = LruCache[Trial](_MOST_CALLS)
        self.orders = LruCache[Orders](_MOST_CALLS)
        self.shortcuts = LruCache[Shortcut](_MOST_CALLS)
        self.attentions = LruCache[Plan](MOST_TRACES)
        self.templates = LruCache[Template](MOST_TRACES)


class Trace:
    """Numbers the steps, vars, tensors and seeds of a trace, in the order in which they appear.

    Attributes:
        key: Is the same for two traces that are lowered alike, whatever their tensors hold.
    """

    def __init__(
        self,
        recorder: Recorder,
        deferred: Mapping[Step, DeferredCall],
        held: Collection[Var],
        rematerialized: Collection[Step],
    ) -> None:
        self.recorder, self.deferred = recorder, deferred
        self.items: list[Any] = []
        self.numbers: dict[int, int] = {}
        steps = [(self._step(step), step in rematerialized) for step in recorder.steps]
        self.key: Hashable = *steps, *map(self._var, held)

    def _number(self, x: Any) -> int:
        number = self.numbers.setdefault(id(x), len(self.items))
        if number == len(self.items):
            self.items.append(x)
        return number

    def _var(self, x: Var) -> Hashable:
        if id(x) in self.numbers:
            return self.numbers[id(x)]
        return self._number(x), self._number(x.tensor), x.shape, x.dtype, x.is_tracked, x.number

    def _step(self, step: Step) -> Hashable:
        call, scope, inputs = (
            self.deferred.get(step),
            step.scope,
            tuple(map(self._var, step.inputs)),
        )
        others = [step, scope, *step.outputs, *step.weights, call and call.seed]
        return (
            call.key if call else step.key,
            inputs,
            tuple(map(self._number, others)),
            (bool(step.operands), scope.is_open, scope.kind),
        )


class Template:
    """A lowered trace and its plan, with numbers in the place of all that belongs to one step."""

    def __init__(self, traced: Traced, plan: Plan, trace: Trace) -> None:
        """Raises `KeyError` if a weight stems from none of the trace's own tensors."""

        def numbers(items: Any) -> list[int]:
            return [trace.numbers[id(x)] for x in items]

        self.plan, self._shared = plan, (traced.views, traced.casts, traced.deadlines)
        self._floats = {x: fill for x, fill in traced.sources.items() if isinstance(fill, float)}
        sources = {x: source for x, source in traced.sources.items() if x not in self._floats}
        self._sources = dict(zip(sources, numbers(sources.values()), strict=True))
        self._constants = {x: trace.numbers[id(y)] for x, y in traced.constants.items()}
        self._values = dict(zip(numbers(traced.values), traced.values.values(), strict=True))
        self._ties = [(tie.nodes, numbers(tie.steps), numbers(tie.outputs)) for tie in traced.ties]

    def filled(self, trace: Trace) -> Traced:
        """Returns what another trace with the same key would be lowered to."""
        traced, items = Traced(trace.recorder, trace.deferred), trace.items
        traced.views, traced.casts, traced.deadlines = self._shared
        traced.sources = self._floats | {x: items[n] for x, n in self._sources.items()}
        traced.constants = {x: items[n] for x, n in self._constants.items()}
        for number, value in self._values.items():
            traced.bind(items[number], value)
        for nodes, steps, outputs in self._ties:
            traced.tie(Tie(nodes, [items[n] for n in steps], [items[n] for n in outputs]))
        return traced
