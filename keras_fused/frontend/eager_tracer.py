"""Fuses one call on PyTorch, where nothing is traced and the call's Python runs at every step.

The ops are deferred as in a trace, but only until that Python needs the elements of a tensor.
"""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
from keras import layers, ops

from keras_fused import native
from keras_fused.frontend import heads, hooks, kinds, losses, planning, shortcuts
from keras_fused.frontend.converters import UNSEEDED, NotUnderstood, attention, refuse
from keras_fused.frontend.emission import Traced
from keras_fused.frontend.function_calls import AttentionCall
from keras_fused.frontend.layer_call import DeferredCall, LayerCall
from keras_fused.frontend.multi_head import MultiHeadCall
from keras_fused.frontend.options import Options
from keras_fused.frontend.trace_cache import Template, Trace, TraceCache
from keras_fused.frontend.tracer import Tracer
from keras_fused.ir.nodes import Value
from keras_fused.ir.plan import Plan
from keras_fused.ir.settings import Scoring
from keras_fused.native import Tensor
from keras_fused.native.recording import EagerRecorder, Step, Var
from keras_fused.runtime import Computation
from keras_fused.runtime.attention import repeated

_BIASED = "its attention has a bias, which is left to PyTorch's fused kernels"
_EMPTY_ROW = "Attention is left to PyTorch whenever its mask hides all the keys from some query."
_LATER_DRAWS = "Since attention's dropout has no seed, all later draws without one differ too."


class EagerTracer(Tracer):
    # What these give shares memory with their input, which the recorder must know.
    transparent = (*Tracer.transparent, layers.Reshape, layers.Flatten, layers.Permute)
    recorder: EagerRecorder

    def __init__(
        self, root: keras.Layer, options: Options, args: Any, kwargs: Any, cache: TraceCache
    ) -> None:
        super().__init__(root, options, args, kwargs)
        self.trials, self._cache = cache.trials, cache
        self._latest: tuple[DeferredCall, list[int]] | None = None  # with its tensors' ids

    def run(self, call: Callable[[], Any]) -> Any:
        self.recorder.compute = self._compute
        try:
            with (
                _uncollected(),
                self.recorder,
                hooks.listening(self),
                self._noting_remat(self.root),
            ):
                try:
                    found = self._postponed_heads(outputs := call())
                finally:
                    self.recorder.flush()
        finally:
            del self.recorder.compute
        for y, x, head in found:
            losses.mark(self.root, y, head.tensors(x, self.target.training), head.has_softmax)
        return outputs

    def _postponed_heads(self, outputs: Any) -> list[tuple[Tensor, Tensor, heads.FoundHead]]:
        """No compiler drops a head whose logits nobody reads, so it runs only once they are."""
        if not (self.dry or kinds.is_called_by("train_step", "test_step", owner=self.root)):
            return []
        found = []
        for y, head in [] if native.backend().is_hooked(self.root) else self._heads([outputs]):
            vars(y).pop("_keras_logits", None)  # which no loss reads on PyTorch
            if not self.dry and (x := self.recorder.postpone(y, head.x)) is not None:
                found.append((y, x, head))
        return found

    def call_layer(self, layer: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        """Takes a shortcut to the deferred call, where an earlier step has made the same one."""
        is_followed = self.recorder.is_current() and not (self.dry or self.is_skipping)
        if not (key := is_followed and shortcuts.key_of(layer, args, kwargs, self.recorder)):
            return proceed()
        if (known := self._cache.shortcuts.get(key)) and known.holds_for(layer):
            try:
                call = self._checked(known.call.with_inputs(list(args)))
            except NotUnderstood:
                return proceed()
            hooks.restore(known.context)
            y = self._defer(call, self.scope.path_of(layer.name))
            hooks.set_masks([y], hooks.masks_of(args))
            return y
        self._latest = None
        y = proceed()
        self._keep_shortcut(key, layer, args[0], y)
        return y

    def _keep_shortcut(self, key: Hashable, layer: keras.Layer, x: Tensor, y: Any) -> None:
        call, ids = self._latest or (None, [])
        is_whole = ids == [id(x), id(y)]  # since Keras may have cast the input
        if not (is_whole and isinstance(call, LayerCall)):
            return
        if found := shortcuts.Shortcut.of(layer, call, x, y):
            self._cache.shortcuts.put(key, found)

    def _call_function(
        self, function: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]
    ) -> Any:
        if self.dry and function.__name__ == "repeat":
            x, count, axis = (*args, *kwargs.values(), None)[:3]
            if isinstance(count, int) and axis is not None:
                return repeated(x, count, axis)
        if function.__name__ == "_compute_attention":
            return self._call_multi_head(function, args, kwargs) or proceed()
        return super()._call_function(function, args, kwargs, proceed)

    def _call_multi_head(self, function: Any, args: Any, kwargs: Any) -> tuple[Tensor, None] | None:
        """Returns the output and no scores, or `None` to have its ops followed, as in a report."""
        if self.dry or not (self.scope.is_open and self.recorder.is_current()):
            return None
        try:
            call = self._checked(MultiHeadCall(function, args, kwargs, self.options))
        except NotUnderstood:
            return None
        operands = [Value(tuple(x.shape), call.outputs[0].dtype) for x in call.inputs]
        if not self._plan_of_attention(operands).regions:
            return None
        return self._defer(call, f"{self.scope.name}/attention"), None

    def _checked(self, call: DeferredCall) -> DeferredCall:
        if isinstance(call, AttentionCall) and self._may_have_empty_row(call):
            if self.dry:
                self.dry.left.append((self.scope.name or self.root.name, _BIASED))
            refuse()
        if call.draws_globally and not self._is_in_fused_attention(call.inputs[0]):
            refuse(UNSEEDED)
        return super()._checked(call)

    def _record(self, call: DeferredCall, inputs: list[Tensor]) -> tuple[Step, list[Tensor]]:
        orders = None  # for a report, whose tensors are on no real device
        if not self.dry and (orders := self._cache.orders.get(call.callee)) is None:
            orders = self._cache.orders.put(call.callee, {})
        step, outputs = self.recorder.defer(inputs, call.weights, call.outputs, call.run, orders)
        self._latest = call, [*map(id, inputs), id(outputs[0])]
        return step, outputs

    def _is_in_fused_attention(self, weights: Tensor) -> bool:
        """Foresees it for a dropout's input, since any other dropout must draw in its turn."""
        x = self.recorder.tracked(weights)
        if not (x and (depth := attention.depth_before(x))):
            return False
        batch, *_, queries, keys = x.shape
        operands = [Value((batch, length, 1, depth), x.dtype) for length in (queries, keys, keys)]
        plan = self._plan_of_attention(operands)
        if self.dry:
            self.dry.remarks.update([_LATER_DRAWS] * bool(plan.regions))
            self.dry.left += [(self.scope.name, left.reason) for left in plan.left]
        return bool(plan.regions)

    def _plan_of_attention(self, operands: list[Value]) -> Plan:
        key = self.target, *((x.shape, x.dtype) for x in operands)
        if plan := self._cache.attentions.get(key):
            return plan
        y = (c := Computation()).attention(operands, scoring=Scoring(1.0), hides=())
        return self._cache.attentions.put(key, planning.plan(c, c.graph_of([y]), self.target, None))

    def _may_have_empty_row(self, call: AttentionCall) -> bool:
        """Each of PyTorch's kernels gives a query without keys a gradient of its own."""
        given = dict(zip(call.names, call.inputs, strict=True))
        if "bias" in given or "mask" not in given:
            return "bias" in given
        if self.dry:
            self.dry.remarks.add(_EMPTY_ROW)
            return False
        mask = given["mask"]
        if call.settings.get("is_causal"):
            mask = mask & ops.tri(given["query"].shape[1], given["key"].shape[1], dtype="bool")
        return not ops.all(ops.any(mask, -1))

    def _compute(self, wanted: list[Var]) -> None:
        if self._remat_starts:
            self.rematerialized.update(self.recorder.steps[self._remat_starts[0] :])
            self._remat_starts = [0] * len(self._remat_starts)
        try:
            super()._compute(wanted)
        finally:
            self.deferred, self.dropouts, self.rematerialized = {}, {}, set()

    def _planned(self, wanted: list[Var]) -> tuple[Traced, Plan]:
        if self.dry:
            return super()._planned(wanted)
        trace = Trace(self.recorder, self.deferred, wanted, self.rematerialized)
        key = trace.key, self.target, self.may_recompute
        if template := self._cache.templates.get(key):
            return template.filled(trace), template.plan
        traced, plan = super()._planned(wanted)
        with contextlib.suppress(KeyError):
            self._cache.templates.put(key, Template(traced, plan, trace))
        return traced, plan


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """A trace's many objects would outlive young collections, and so bring on full ones."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
