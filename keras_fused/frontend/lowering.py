"""Turns a recorded trace into a graph."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from keras import tree

from keras_fused.frontend.converters import NotUnderstood, attention, raw, refuse
from keras_fused.frontend.emission import Tie, Traced
from keras_fused.frontend.function_calls import AttentionCall
from keras_fused.frontend.layer_call import DeferredCall
from keras_fused.ir.nodes import Node, Norm, Opaque, Value
from keras_fused.native.recording import Recorder, Step, Var

_HEAVY = {"matmul": "matrix product", "conv": "convolution"}


class Lowering(Traced):
    """The graph of a trace. Its outputs are the vars that Python still holds."""

    def __init__(
        self,
        recorder: Recorder,
        deferred: Mapping[Step, DeferredCall],
        dropouts: attention.Dropouts,
        held: Collection[Var],
        rematerialized: Collection[Step],
    ) -> None:
        super().__init__(recorder, deferred)
        self._rematerialized, steps = rematerialized, recorder.steps
        self._moved: dict[tuple[Var, Any], Value] = {}
        self._measuring: list[Node] = []
        self._readers: dict[Var, list[Step | None]] = collections.defaultdict(list)
        for step in (*steps, None):
            for x in step.inputs if step else held:
                self._readers[x].append(step)
        attentions, self._reasons = attention.find(steps, self._readers, dropouts)
        calls = ((step, call) for step, call in deferred.items() if isinstance(call, AttentionCall))
        found = (attention.without_repeats(x, call.convert, self._readers) for x, call in calls)
        attentions += filter(None, found)
        self._add_all(steps, raw.find(steps, self._readers, attentions))
        self.graph = self.graph_of([self._value(x) for x in held])

    def _add_all(self, steps: Sequence[Step], found: Sequence[raw.Match]) -> None:
        """The update of a moving average waits until it is read, so that it parts no region."""
        matches, deferred = {match.steps[0]: match for match in found}, self.deferred
        inner = {step for match in matches.values() for step in match.steps[1:]}
        positions = {step: position for position, step in enumerate(steps)}
        moments: set[Var] = set()  # and all that stems from those alone
        updates: list[Step] = []
        closed: list[Step] = []  # the ops so far of a layer that runs as it is

        def flush(waiting: list[Step]) -> None:
            if waiting:
                self._add_opaque(list(waiting), is_named=waiting is closed)
                waiting.clear()

        for step in steps:
            stems = [x in moments for x in step.inputs if x.is_tracked]
            if stems and all(stems) and step not in deferred and not step.scope.is_open:
                updates.append(step)
                moments.update(step.outputs)
                continue
            if closed and (step.scope is not closed[0].scope or step in deferred):
                flush(closed)
            if any(stems) and updates:
                flush(closed)
                flush(updates)
                self.deadlines |= dict.fromkeys(self._measuring, self.nodes[-1])
                self._measuring.clear()
            if step in inner:
                continue
            if match := matches.get(step):
                self._add(sorted(match.steps, key=positions.__getitem__), *match[1:])
            elif call := deferred.get(step):
                self._add([step], step.inputs, call.convert)
                moments.update(step.outputs[1:])
            elif not step.scope.is_open:
                closed.append(step)
            else:
                self._add_opaque([step])
        flush(closed)
        flush(updates)

    def _value(self, x: Var) -> Value:
        if x not in self.values:
            self.bind(x, Value(x.shape, x.dtype))
            self.constants[self.values[x]] = x.tensor
        return self.values[x]

    def bind(self, x: Var, value: Value) -> None:
        super().bind(x, value)
        if x.producer and not (x.producer.is_replaceable or x.producer in self.deferred):
            self.bound.add(value)

    def _operand(self, x: Var, place: Any) -> Value:
        """An opaque node between two devices keeps any region on one of them."""
        if not x.producer or x.producer.place == place:
            return self._value(x)
        if (x, place) not in self._moved:
            self._moved[x, place] = self.apply(lambda tensor: tensor, self._value(x))
        return self._moved[x, place]

    def _add(self, steps: list[Step], inputs: list[Var], convert: Any, name: str = "") -> None:
        last = steps[-1]
        self.name, is_raw = name_of(last, name), last.scope.is_open
        given, start = [self._operand(x, last.place) for x in inputs], len(self.nodes)
        try:
            outputs = tree.flatten(convert(self, given))
            forms = [[(x.shape, x.dtype) for x in each] for each in (outputs, last.outputs)]
            # A tensor that Python holds must be one of its own, since it may be given to a tape.
            is_alias = outputs[0] in self.vars and None in self._readers[last.outputs[0]]
            if is_raw and (forms[0] != forms[1] or is_alias):
                refuse()
        except NotUnderstood:
            self.roll_back(start)
            self._add_opaque(steps)
            return
        for x, value in zip(last.outputs, outputs, strict=True):
            self.bind(x, value)
        self._tie(start, steps, last.outputs)
        self._measuring += [n for n in self.nodes[start:] if isinstance(n, Norm) and n.moments]

    def _add_opaque(self, steps: list[Step], is_named: bool = True) -> None:
        own, start, scope = set(steps), len(self.nodes), steps[-1].scope
        read = (x for step in steps for x in step.inputs if x.is_tracked and x.producer not in own)
        inputs = [self._value(x) for x in dict.fromkeys(read)]
        outputs = [
            x for step in steps for x in step.outputs if not own.issuperset(self._readers[x])
        ]
        for x in outputs:
            self.bind(x, Value(x.shape, x.dtype))
        heavy = next(filter(_is_heavy, steps), None)
        kind, reason = scope.kind or "notable" * bool(heavy), scope.reason
        if scope.is_open:
            kind = kind or "product" * (steps[-1].kind == "mul")
            reason = self._reasons.get(heavy) or _why_heavy(heavy) if heavy else reason
            reason += f" ({steps[-1].source})" * bool(steps[-1].source)
        if kind in ("norm", "notable") and not scope.is_open:  # which has one row in the report
            kind, scope.is_explained = "" if scope.is_explained else kind, True
        self.name = name_of(steps[-1]) * is_named
        self.node(Opaque, inputs, [self.values[x] for x in outputs], reason=reason, kind=kind)
        self._tie(start, steps, outputs)

    def _tie(self, start: int, steps: list[Step], outputs: list[Var]) -> None:
        """Makes the nodes from number `start` on run as these steps, unless a region takes any."""
        self.tie(Tie(self.nodes_from(start), steps, outputs))
        if any(step.place != self.recorder.steps[0].place for step in steps):
            self.once.update(self.nodes[start:])
        self.places |= dict.fromkeys(self.nodes[start:], steps[-1].place)
        if steps[-1] in self._rematerialized:
            self.rematerialized.update(self.nodes[start:])


def name_of(step: Step, name: str = "") -> str:
    """Returns what the report calls a step."""
    scope = step.scope
    return scope.name if scope.is_leaf else scope.path_of(name or step.kind.lower())


def _is_heavy(step: Step) -> bool:
    """An outer product, which sums over nothing, is not."""
    *operands, result = step.settings.get("labels") or ([None], [])
    return step.kind in _HEAVY and not set(operands[0]) <= set(result)


def _why_heavy(step: Step) -> str:
    if step.kind == "matmul" and sum(x.is_tracked for x in step.inputs) > 1:
        return "it multiplies two activations, and is no attention that the kernels know"
    return f"it is a {_HEAVY[step.kind]} outside any stock layer"
