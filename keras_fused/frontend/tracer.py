"""Fuses one call while the backend traces it.

The call's Python runs once, in order, on the backend's tensors. Nothing is undone or replayed.
Only the arithmetic of the stock layers is deferred to the end of the call, when the whole graph is
known and can be planned.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers, tree

from keras_fused import native
from keras_fused.frontend import function_calls, heads, hooks, kinds, losses, planning, references
from keras_fused.frontend.converters import NotUnderstood, calls, refuse
from keras_fused.frontend.emission import Emission, Traced
from keras_fused.frontend.layer_call import DeferredCall, LayerCall, Trial
from keras_fused.frontend.lowering import Lowering, name_of
from keras_fused.frontend.options import SKIPPED, Options
from keras_fused.frontend.shapes import is_symbolic, tensors_in
from keras_fused.ir.plan import Plan
from keras_fused.native.recording import Recorder, Scope, Step, Var
from keras_fused.runtime.lru import LruCache


class Tracer:
    """It is the listener for the layers and Keras ops that the call runs."""

    # These are a few ops each, which the raw converters know.
    transparent: tuple[type, ...] = (layers.Add, layers.Multiply, layers.Lambda, layers.Softmax)
    transparent += (layers.ReversibleEmbedding,)
    trials: LruCache[Trial] | None = None

    def __init__(self, root: keras.Layer, options: Options, args: Any, kwargs: Any) -> None:
        self.options, self.dry, inputs = options, planning.dry_run.get(), tensors_in((args, kwargs))
        self.target, self.arguments = planning.target_for(kwargs, inputs), [args, kwargs]
        self.scope, self.is_skipping = Scope(self.dry.path_of(root) if self.dry else ""), False
        self.called = {id(root): root}
        self.root, self.may_recompute = root, planning.may_recompute(kwargs, self.target)
        self.rematerialized: set[Step] = set()
        self._remat_starts: list[int] = []  # the first step of each such layer that is running
        self.deferred: dict[Step, DeferredCall] = {}
        self.dropouts: dict[Step, Any] = {}
        locate = kinds.users_line if self.dry else str
        self.recorder: Recorder = native.backend().Recorder(inputs, self.scope, locate)

    def run(self, call: Callable[[], Any]) -> Any:
        """Returns what the call does."""
        outputs = []
        try:
            with self.recorder, hooks.listening(self), self._noting_remat(self.root):
                outputs.append(call())
        except Exception:
            self._finish(outputs)  # since the caller may go on tracing
            raise
        self._finish(outputs)
        return outputs[0]

    def __call__(self, op: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        if is_symbolic(args, kwargs):
            return proceed()
        if inspect.isfunction(op):
            return self._call_function(op, args, kwargs, proceed)
        if not hooks.is_rematerialized(op):
            return self._call_operation(op, args, kwargs, proceed)
        with self._noting_remat(op):
            return self._call_operation(op, args, kwargs, proceed)

    @contextlib.contextmanager
    def _noting_remat(self, op: Any) -> Iterator[None]:
        """Notes the steps of a layer that was built in a `RematScope`."""
        if not (hooks.is_rematerialized(op) and self.recorder.is_current()):
            yield
            return
        self.recorder.enter(self.scope)  # which brings its steps up to date
        self._remat_starts.append(len(self.recorder.steps))
        try:
            yield
        finally:
            start = self._remat_starts.pop()
        self.recorder.enter(self.scope)
        self.rematerialized.update(self.recorder.steps[start:])

    def _call_operation(self, op: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        name = self.scope.path_of(op.name)
        if is_layer := isinstance(op, keras.Layer):
            self.called[id(op)] = op
        if not self.recorder.is_current():
            if self.dry and kinds.is_notable(op) and not self.is_skipping:
                reason = "it is called in a branch, a loop or a compiled function"
                self.dry.left.append((name, f"{reason} ({kinds.users_line()})"))
            return proceed()
        if self.is_skipping:
            return proceed()
        if self.options.skips(op):
            kind = calls.kind_of(op) or "notable"
            with self._within(Scope(name, False, True, SKIPPED, kind), is_skipping=True):
                return proceed()
        if kinds.can_open(op) or isinstance(op, kinds.ATTENTION):
            scope = Scope(name)
        elif not is_layer or isinstance(op, self.transparent):
            scope = Scope(name, is_leaf=True) if self.scope.is_open else self.scope
        else:
            try:
                call = self._checked(LayerCall(op, args, kwargs, self.trials))
            except NotUnderstood as error:
                scope = self._left(op, name, str(error))
            else:
                return self._defer(call, name)
        with self._within(scope):
            return proceed()

    def _call_function(
        self, function: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]
    ) -> Any:
        if function.__name__ == "remat" and self.recorder.is_current() and not self.is_skipping:
            return args[0]  # since the plan recomputes it
        if not (self.scope.is_open and self.recorder.is_current()):
            return proceed()
        try:
            call = self._checked(function_calls.deferred_call(function, args, kwargs, self.trials))
        except NotUnderstood:
            return proceed()
        return self._defer(call, self.scope.path_of(function.__name__))

    def _left(self, layer: keras.Layer, name: str, reason: str) -> Scope:
        if type(layer) is layers.Activation:  # whose function may be made of ops that are known
            return Scope(name, is_leaf=True, reason=reason, kind="activation")
        if self.scope.is_open:
            return Scope(name, False, True, reason, calls.kind_of(layer))
        return self.scope

    @contextlib.contextmanager
    def _within(self, scope: Scope, is_skipping: bool = False) -> Iterator[None]:
        before, self.scope, self.is_skipping = self.scope, scope, is_skipping
        self.recorder.enter(scope)
        try:
            yield
        finally:
            self.scope, self.is_skipping = before, False
            self.recorder.enter(before)

    def _checked(self, call: DeferredCall) -> DeferredCall:
        weights = call.read()
        if reason := self.recorder.obstacle([*call.inputs, *weights]):
            refuse(reason)
        if any(map(self.recorder.tracked, weights)):
            refuse("its weights are computed in the same call")
        return call

    def _defer(self, call: DeferredCall, name: str) -> Any:
        with self._within(Scope(name, False, True)):
            dropout = call.draw()
            inputs, call.inputs = call.inputs, []
            step, (y, *moments) = self._record(call, inputs)
            self.deferred[step] = call
            self.dropouts |= {step: dropout} if dropout else {}
            call.update(moments)
        if not call.activation:
            return y
        with self._within(Scope(name, is_leaf=True, kind="activation")):
            return call.activation(y)

    def _record(self, call: DeferredCall, inputs: list[Any]) -> tuple[Step, list[Any]]:
        return self.recorder.defer(inputs, call.weights, call.outputs, call.run)

    def _finish(self, outputs: list[Any]) -> None:
        """Computes the graph. Its outputs are all the tensors that outlive the call."""
        recorder, called = self.recorder, self.called.values()
        roots = [outputs, *self.arguments, *hooks.state_of(called), *called]
        holders = references.containers(roots)
        held = {id(x): x for x in references.contents(holders) if recorder.tracked(x)}
        held |= self._masks(held)
        strays = recorder.strays({var for x in held.values() if (var := recorder.tracked(x))})
        held |= {id(x): x for x in strays}
        wanted = [*filter(None, map(recorder.tracked, held.values()))]
        found = self._heads(outputs)
        wanted += [head.x for _, head in found if head.x not in wanted]
        self._compute(wanted)
        recorder.finish()
        final = {key: new for key, x in held.items() if (new := recorder.final(x)) is not x}
        if final:
            masks = hooks.masks_of([held[key] for key in final])
            hooks.set_masks(list(final.values()), [final.get(id(x), x) for x in masks])
            hooks.rename_losses(called, {key: id(x) for key, x in final.items()})
            references.replace(holders, final)
            references.replace_anywhere(strays, final)
        for y, head in [] if self.dry else found:
            operands = head.tensors(head.x.tensor, self.target.training)
            losses.mark(self.root, final.get(id(y), y), operands, head.has_softmax)

    def _compute(self, wanted: list[Var]) -> None:
        """Plans and runs the recorder's steps."""
        traced, plan = self._planned(wanted)
        with hooks.listening(None):
            Emission(traced, plan).run()

    def _planned(self, wanted: list[Var]) -> tuple[Traced, Plan]:
        lowering = Lowering(
            self.recorder, self.deferred, self.dropouts, wanted, self.rematerialized
        )
        options = self.options if self.may_recompute else None
        plan = planning.plan(lowering, lowering.graph, self.target, options)
        if self.dry:
            self.dry.plans.append(plan)
            self.dry.called.update(self.called)
            plan = Plan(plan.graph)  # since a function of the user's may cache this trace
        return lowering, plan

    def _heads(self, outputs: list[Any]) -> list[tuple[Any, heads.FoundHead]]:
        """Returns each output of a compiled model that a large head gives, and a loss may take."""
        found = []
        for y in tree.flatten(outputs) if getattr(self.root, "compiled", False) else ():
            if (var := self.recorder.tracked(y)) and (head := heads.find(var, self.deferred)):
                reason = losses.why_unfused(self.root, head.has_softmax)
                found += [] if reason else [(y, head)]
                if self.dry:
                    self.dry.heads[name_of(head.step)] = reason
        return found

    def _masks(self, tensors: dict[int, Any]) -> dict[int, Any]:
        return {id(x): x for x in hooks.masks_of([*tensors.values()]) if self.recorder.tracked(x)}
