"""The `Recorder` for JAX: a trace of its own, on top of the one that is current.

An op that depends on no tracked array goes to that trace at once. Any other is noted, and gives
tracers of ours. It is bound later, unless a region takes its place.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax._src.config import trace_context
from jax.extend import core, source_info_util

from keras_fused.ir.nodes import Value
from keras_fused.native.adapter import Tensor
from keras_fused.native.jax.kinds import describe, describe_call
from keras_fused.native.jax.sharding import shards
from keras_fused.native.recording import OPEN, Scope, Step, Var

_traces = core if hasattr(core, "set_current_trace") else jax.core  # where JAX 0.7 has them
# How the number that fills an array follows from those that fill an op's operands.
_ON_NUMBERS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "gt": np.greater}
_ON_NUMBERS |= {"mul": np.multiply, "div": np.divide, "sqrt": np.sqrt, "pow": np.power}
_ON_NUMBERS |= {"rsqrt": lambda x: np.power(x, -0.5)}
_ON_NUMBERS |= dict.fromkeys(
    ("convert_element_type", "broadcast_in_dim", "copy", "stage"), np.array
)
_MOST_INLINED = 24  # ops in a `jit`, such as those around `jax.numpy` and `jax.nn`


class _Var(Var):
    def __init__(self, aval: Any, tensor: Tensor = None, number: float | None = None) -> None:
        self.aval, self.tensor, self.number = aval, tensor, number
        self.shape, self.dtype = tuple(getattr(aval, "shape", ())), str(getattr(aval, "dtype", ""))
        self.is_plain = isinstance(aval, jax.core.ShapedArray) and not aval.weak_type


class _Tracer(jax.core.Tracer):
    __slots__ = ("aval", "noted")

    def __init__(self, trace: "_Trace", noted: _Var) -> None:
        self._trace: Any = trace  # type: ignore[misc]
        self.aval, self.noted = noted.aval, noted

    def full_lower(self) -> "_Tracer":
        return self


class _Trace(jax.core.Trace):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def process_primitive(self, primitive: Any, tensors: Any, params: Any) -> Any:
        return self.recorder.on_primitive(primitive, list(tensors), params)

    def is_valid(self) -> bool:
        if super().is_valid():
            return True
        raise ValueError(
            f"An array of `{self.recorder.leaker}` was kept where `fuse` cannot replace it, such "
            "as in a generator. Return it or store it on a layer, or name that layer in `skip`."
        )

    def stage_value(self, x: Tensor) -> Tensor:
        if self.recorder.tracked(x):
            return x
        return self.recorder.at_once("stage", lambda: self.recorder.parent.stage_value(x), [x])


def _through_a_jaxpr(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.recorder.on_call(name, args, kwargs)


for _name in ("call", "map", "shard_map", "custom_jvp_call", "custom_vjp_call", "custom_transpose"):
    setattr(_Trace, f"process_{_name}", _through_a_jaxpr(f"process_{_name}"))


def _settings() -> list[Any]:
    """Returns all that an op depends on besides its operands. An empty mesh is the same as none."""
    return [None if getattr(x, "empty", None) is True else x for x in trace_context()]


def _current() -> Any:
    with _traces.take_current_trace() as trace:
        return trace


class Recorder:
    def __init__(self, inputs: Sequence[Tensor], scope: Scope, locate: Callable[[], str]) -> None:
        self.parent, self.trace, self.scope, self.locate = _current(), _Trace(self), scope, locate
        self.steps: list[Step] = []
        self._vars: dict[int, _Var] = {}  # of the arrays that are not ours
        for x in inputs:
            self._var(x).is_tracked = True
        self._tracers = weakref.WeakValueDictionary[Var, _Tracer]()
        self._context, self._has_effects, self.leaker = _settings(), False, "the model"
        self._active = _traces.set_current_trace(self.trace)

    def __enter__(self) -> "Recorder":
        self._active.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._active.__exit__(None, None, None)
        self.trace.invalidate()

    @staticmethod
    def example(function: Callable[..., Tensor], inputs: Sequence[Value]) -> list[Var]:
        def run(*given: Tensor) -> None:
            with Recorder(given[:1], OPEN, str) as recorder:
                output = function(*given)
            found.extend(map(recorder._var, (*given, output)))

        found: list[Var] = []
        jax.eval_shape(run, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
        return found

    def enter(self, scope: Scope) -> None:
        self.scope = scope

    def is_current(self) -> bool:
        return _current() is self.trace

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        if _settings() != self._context:
            return "it is called under other JAX settings than the model"
        if any(jax.typeof(x).weak_type for x in tensors):
            return "its input has a weak dtype"
        return None if shards(tensors[:1], ()) else "its input is split along more than the batch"

    def tracked(self, x: Any) -> Var | None:
        if isinstance(x, _Tracer) and x._trace is self.trace:
            return x.noted
        found = self._vars.get(id(x))
        return found if found and found.is_tracked else None

    def _var(self, x: Tensor) -> _Var:
        if isinstance(x, _Tracer) and x._trace is self.trace:
            return x.noted
        if id(x) not in self._vars:
            is_number = not isinstance(x, jax.core.Tracer) and np.shape(x) == ()
            is_number = is_number and jax.numpy.issubdtype(jax.typeof(x).dtype, np.number)
            self._vars[id(x)] = _Var(jax.typeof(x), x, float(np.real(x)) if is_number else None)
        return self._vars[id(x)]

    def at_once(self, name: str, run: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
        """Runs an op in the trace below, and follows any number that fills its result."""
        with _traces.set_current_trace(self.parent):
            found = run()
        numbers = [self._var(x).number for x in tensors] if name in _ON_NUMBERS else [None]
        if None not in numbers:
            with np.errstate(all="ignore"):
                self._var(found).number = float(_ON_NUMBERS[name](*numbers).astype(found.dtype))
        return found

    def on_primitive(self, primitive: Any, tensors: list[Tensor], params: Any) -> Any:
        is_tracked = any(map(self.tracked, tensors))
        if is_tracked or self._has_effects:
            avals, effects = primitive.abstract_eval(*map(jax.typeof, tensors), **params)
            is_tracked |= bool(effects)  # which must stay in their order
            self._has_effects |= bool(effects)
        if self.scope.is_open and primitive.name == "jit" and _is_small(params):
            is_followed = is_tracked or all(self._var(x).number is not None for x in tensors)
            if is_followed and tensors and _settings() == self._context:
                with _traces.set_current_trace(self.trace):
                    return core.jaxpr_as_fun(params["jaxpr"])(*tensors)
        if not is_tracked:
            return self._untracked(primitive, tensors, params)
        if _settings() != self._context:  # which an equation keeps
            return self.on_call("process_primitive", (primitive, tensors, params), {})
        source = source_info_util.current()

        def run(given: Sequence[Tensor]) -> Sequence[Tensor]:
            with source_info_util.user_context(source.traceback):
                found = primitive.bind(*given, **params)
            return found if primitive.multiple_results else [found]

        step, found = self._add(tensors, avals if primitive.multiple_results else [avals], run)
        describe(step, primitive.name, params, step.outputs)
        step.repeat = None if effects else run
        return found if primitive.multiple_results else found[0]

    def _untracked(self, primitive: Any, tensors: list[Tensor], params: Any) -> Any:
        found = self.at_once(primitive.name, lambda: primitive.bind(*tensors, **params), tensors)
        is_view = primitive.name in ("broadcast_in_dim", "convert_element_type")
        if is_view and self.scope.is_open and found is not tensors[0]:
            given: list[Var] = [self._var(tensors[0])]
            self._var(found).origin = origin = Step(given, [], list, "", given)
            describe(origin, primitive.name, params, [self._var(found)])
        return found

    def on_call(self, method: str, args: Any, kwargs: Any) -> Any:
        """Traces an op that holds functions, which may have closed over tracked arrays."""

        def body() -> list[Tensor]:
            with _traces.take_current_trace() as inner:
                results.append(found := getattr(inner, method)(*args, **kwargs))
            return [found] if isinstance(found, jax.core.Tracer) else list(found)

        def as_returned(found: Sequence[Tensor]) -> Any:
            """A `shard_map` gives a tree of JAX's own."""
            if isinstance(like := results.pop(), jax.core.Tracer):
                return found[0]
            return like.update(found) if hasattr(like, "update") else found

        results: list[Any] = []
        with _traces.set_current_trace(self.parent):
            traced = jax.make_jaxpr(body)()
            jaxpr, tensors = traced.jaxpr, list(traced.consts)
            if hasattr(jaxpr, "with_consts"):  # which would keep our tracers alive
                jaxpr = jaxpr.with_consts([])
            run = functools.partial(_evaluate, jaxpr)
            if not any(map(self.tracked, tensors)) and not (jaxpr.effects and self._has_effects):
                return as_returned(run(tensors))
        self._has_effects |= bool(jaxpr.effects)
        step, found = self._add(tensors, traced.out_avals, run)
        step.kind, step.settings = describe_call(jaxpr)
        step.repeat = None if jaxpr.effects else run
        return as_returned(found)

    def _add(self, tensors: Sequence[Tensor], avals: Any, run: Any) -> tuple[Step, list[Tensor]]:
        inputs: list[Var] = list(map(self._var, tensors))
        outputs = list(map(_Var, avals))
        step = Step(inputs, [*outputs], run, "", inputs, scope=self.scope, source=self.locate())
        self.steps.append(step)
        found = [_Tracer(self.trace, x) for x in outputs]
        self._tracers.update(zip(outputs, found, strict=True))
        return step, found

    def defer(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        outputs: Sequence[Value],
        run: Any,
    ) -> tuple[Step, list[Tensor]]:
        avals = [jax.core.ShapedArray(x.shape, np.dtype(x.dtype)) for x in outputs]
        if any(not jax.typeof(x).sharding.mesh.empty for x in (*inputs, *weights)):
            avals = jax.make_jaxpr(run)([*inputs, *weights]).out_avals  # with their sharding
        step, found = self._add(inputs, avals, lambda tensors: run([*tensors, *weights]))
        step.repeat, step.weights = run, weights
        return step, found

    def strays(self, found: Set[Var]) -> list[Tensor]:
        if set(self._tracers) - found:
            gc.collect()
        strays = {x: tracer for x, tracer in self._tracers.items() if x not in found}
        self.leaker = next((x.producer.scope.name for x in strays if x.producer), "") or "the model"
        return list(strays.values())

    def placed(self, place: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def define(self, x: Var, tensor: Tensor) -> Tensor:
        x.tensor = tensor
        return tensor

    def finish(self) -> None:
        """Does nothing, since an op that was not run is in no trace."""

    def final(self, x: Tensor) -> Tensor:
        return x.noted.tensor if isinstance(x, _Tracer) else x


def _evaluate(jaxpr: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return jax.core.eval_jaxpr(jaxpr, list(tensors))


def _is_small(params: Any) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    is_plain = all(type(each).__name__ == "UnspecifiedValue" for each in shardings)
    return is_plain and len(params["jaxpr"].eqns) <= _MOST_INLINED
