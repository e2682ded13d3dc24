"""The `Recorder` for PyTorch, which has no trace: a function mode that defers pure ops.

Each gives a placeholder. When anything needs the elements of one, or may change what a deferred op
reads, the recorder is flushed: its steps run, and its placeholders turn into plain tensors.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch
from torch import overrides
from torch.nn import attention, functional

from keras_fused.ir.nodes import Value
from keras_fused.native.adapter import Orders, Tensor
from keras_fused.native.recording import OPEN, Scope, Step, Var
from keras_fused.native.torch import guards, kinds, lazy
from keras_fused.native.torch.forms import forms_of, key_of, mapped
from keras_fused.native.torch.modes import Modes
from keras_fused.native.torch.placeholders import Form, Placeholder
from keras_fused.native.torch.strides import strides_of, with_strides
from keras_fused.native.torch.variables import (
    TorchVar,
    Variables,
    forget_producers,
    keep_aliases,
    memory_of,
)
from keras_fused.native.torch.writes import Writes

_PLAIN = (torch.Tensor, torch.nn.Parameter, Placeholder)
_looking = torch._C.DisableTorchFunction  # a quicker `_unheard`, for code that runs no op


class _Thread(threading.local):
    recorder: "Recorder | None" = None


_thread = _Thread()


def current() -> "Recorder | None":
    return _thread.recorder


def _flush() -> None:
    if _thread.recorder:
        _thread.recorder.flush()


_guards = guards.around(_flush)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Computes all that this thread has deferred, and then lets its ops run at once."""
    _flush()
    with _unheard():
        yield


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    recorder, _thread.recorder = _thread.recorder, None
    is_on_top = recorder and overrides._get_current_function_mode() is recorder
    try:
        with overrides._pop_mode_temporarily() if is_on_top else contextlib.nullcontext():
            yield
    finally:
        _thread.recorder = recorder


@_unheard()
def _call_unheard(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function from within `_looking`, which would also hide a Keras variable's ops."""
    with torch._C._EnableTorchFunction():
        return function(*args)


class Recorder(overrides.TorchFunctionMode):
    """An `EagerRecorder`."""

    def __init__(self, inputs: Sequence[Tensor], scope: Scope, locate: Callable[[], str]) -> None:
        super().__init__()
        self.scope, self.locate, self.is_open = scope, locate, True
        self.steps: list[Step] = []
        self.compute: Callable[[list[Var]], None] = lambda held: None
        self.device = (inputs[0] if inputs else keras.ops.zeros(())).device
        self.modes, self._vars = Modes.current(self.device), Variables(inputs)
        self._placeholders = weakref.WeakValueDictionary[Var, Placeholder]()
        self._exposed: set[Var] = set()  # whose memory Python sees once they are computed
        self.writes = Writes()
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Recorder":
        self._exits.enter_context(paused())  # any recorder around this one
        self._exits.enter_context(_guards.applied())
        _thread.recorder = super().__enter__()
        self._exits.callback(super().__exit__, None, None, None)
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.close()

    @staticmethod
    def example(function: Callable[..., Tensor], inputs: Sequence[Value]) -> list[Var]:
        with _unheard(), keras.device("meta"):
            given = [keras.ops.zeros(x.shape, x.dtype) for x in inputs]
            with Recorder(given[:1], OPEN, str) as recorder:
                output = function(*given)
            return list(map(recorder._vars.of, (*given, output)))

    def enter(self, scope: Scope) -> None:
        self.scope = scope

    def is_current(self) -> bool:
        return _thread.recorder is self

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        is_on_top = overrides._get_current_function_mode() is self
        with _looking():
            if not is_on_top or Modes.current(self.device) != self.modes:
                return "it is called under other PyTorch modes than the model, such as `no_grad`"
            if not self._are_plain(tensors):
                return "its tensors are of a special class, or on another device than the model's"
        return None

    def _are_plain(self, tensors: Sequence[Tensor]) -> bool:
        return all(
            type(x) in _PLAIN and x.device == self.device and memory_of(x) is not None
            for x in tensors
        )

    def tracked(self, x: Any) -> Var | None:
        with _looking():
            return self._vars.of(x) if self._vars.is_tracked(x) else None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # which takes no placeholder into a graph
            return function(*args, **kwargs)
        if function is torch.empty_like and args[0].is_meta and "device" in kwargs:
            # This is how Keras converts a tensor while it infers shapes.
            function, kwargs = torch.Tensor.to, {"dtype": kwargs.get("dtype") or args[0].dtype}
        if function in kinds.METADATA or _thread.recorder is not self:
            if not (function in kinds.LIKE and type(args[0] if args else None) is Placeholder):
                return function(*args, **kwargs)
            return function(self._blank(args[0]), *args[1:], **kwargs)
        tensors: list[Tensor] = []

        def read(x: Any) -> Any:
            if isinstance(x, keras.Variable):
                x = x.value
            if isinstance(x, torch.Tensor):
                tensors.append(x)
            return x

        given, keywords = mapped(read, (args, kwargs))
        if self.writes.reach(tensors):
            self.flush()
        if tensors and (found := self._deferred(function, given, keywords, tensors)) is not None:
            return found
        is_pure = function in kinds.PURE and not _changes_operand(function, args, kwargs)
        is_pure = is_pure or function == torch.Tensor.data.__get__
        may_write = not is_pure and any(map(self._vars.is_read, tensors))
        if Placeholder in map(type, tensors) or (
            may_write and not forms_of(key_of(function, given, keywords), self.device)
        ):
            self.flush()
        found = function(*args, **kwargs)
        self._vars.follow(function, given, tensors, found, is_pure)
        return found

    def _blank(self, x: Tensor) -> Tensor:
        """Returns a tensor like a placeholder, whose elements are not set."""
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    def _deferred(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Returns what stands for an op's result, or `None` if it must run now."""
        first, tracks = tensors[0], self._vars.is_tracked
        if not any(
            type(x) is Placeholder or (tracks(x) and x.is_floating_point()) for x in tensors
        ):
            return None
        if not (args and self._are_plain(tensors)):
            return None
        if function in kinds.CASTS:
            if not (dtype := kinds.dtype_of_cast(function, args, kwargs)) or len(tensors) > 1:
                return None
            if dtype == first.dtype:
                return first
            function, args, kwargs = torch.Tensor.to, (first, dtype), {}
        if function is torch.Tensor.copy_:
            return self._write(*args) if len(args) == len(tensors) == 2 and not kwargs else None
        if Modes.current(self.device) != self.modes:
            return None
        if function in kinds.IN_PLACE:
            return self._rebound(kinds.IN_PLACE[function], args, kwargs, tensors)
        if _changes_operand(function, args, kwargs):
            return None
        if function is functional.dropout:
            return self._dropout(*args, **kwargs)
        is_attention = function is functional.scaled_dot_product_attention
        if is_attention and (len(args) > 4 or kwargs.get("dropout_p")):
            return None
        return self._record(function, args, kwargs, tensors)

    def _record(
        self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor], strides: Any = None
    ) -> Any:
        is_indexed = function is torch.Tensor.__getitem__ and len(tensors) > 1
        key = None if is_indexed else key_of(function, args, kwargs)
        if not (forms := forms_of(key, self.device)):
            return None
        if strides:
            forms = forms._replace(strides=strides)
        symbols = mapped(
            lambda x: self._vars.read(x) if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        inputs, is_one = list(map(self._vars.of, tensors)), isinstance(forms, Form)
        # A kernel's result need not have stock's strides, so a view of it may need a copy.
        is_shaping = function is torch.Tensor.view and forms.dtype == tensors[0].dtype
        real = torch.Tensor.reshape if is_shaping and not kwargs else function
        if function is functional.scaled_dot_product_attention:
            real = attention.sdpa_kernel(attention._cur_sdpa_kernel_backends())(function)

        def run(given: Sequence[Tensor]) -> Sequence[Tensor]:
            fill = iter(given)
            args, kwargs = mapped(lambda x: next(fill) if isinstance(x, Var) else x, symbols)
            found = real(*args, **kwargs)
            return [found] if is_one else found

        step, found = self._add(inputs, [forms] if is_one else forms, run)
        step.repeat, step.key = run, key
        kinds.describe(step, function, symbols[0], symbols[1], TorchVar.number_of)
        for x in [y._fused_var for y in found] if function in kinds.VIEWS else ():
            x.view(inputs[0])
        return found[0] if is_one else type(forms)(found)

    def _rebound(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """For `x += y`, where nothing shares its memory, `x` stands for the sum from now on."""
        x = tensors[0]
        if type(x) is not Placeholder or x._fused_var.base or x._fused_var.has_views:
            return None
        form = forms_of(key_of(function, args, kwargs), self.device)
        if not form or (form[0], *form[2:]) != (x.shape, x.dtype, x.requires_grad):
            return None
        var = self._record(function, args, kwargs, tensors)._fused_var
        del self._placeholders[x._fused_var]
        x._fused_var, self._placeholders[var], var.strides = var, x, x.stride()
        return x

    def _dropout(
        self, x: Tensor, p: float = 0.5, training: bool = True, inplace: Any = None
    ) -> Any:
        """The mask comes from PyTorch's own generator, and so is drawn in its turn."""
        if not (training and isinstance(p, float) and 0 < p < 1):
            return None
        if x.is_cuda:  # where this is all that `dropout` calls
            kept = torch.native_dropout(self._blank(x), p, True)[1]
        else:
            kept = functional.dropout(self._blank(x).fill_(1), p) != 0
        function = torch.ops.aten.native_dropout_backward
        return self._record(function, (x, kept, 1 / (1 - p)), {}, [x, kept], kept.stride())

    def _write(self, target: Tensor, x: Tensor) -> Tensor | None:
        """A new value for a variable, such as a moving average, waits until that is next used."""
        is_variable = isinstance(target, torch.nn.Parameter) and not torch.is_grad_enabled()
        if not (is_variable and type(x) is Placeholder and x.shape == target.shape):
            return None
        self.writes.add(target, x)
        return target

    def _add(self, inputs: list[Any], forms: Any, run: Any) -> tuple[Step, list[Tensor]]:
        outputs = [TorchVar(form.shape, form.dtype, self, form.strides) for form in forms]
        step = Step(inputs, [*outputs], run, scope=self.scope, source=self.locate())
        self.steps.append(step)
        found = [Placeholder.of(*each, self.device) for each in zip(outputs, forms, strict=True)]
        self._placeholders.update(zip(outputs, found, strict=True))
        return step, found

    def defer(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        outputs: Sequence[Value],
        run: Any,
        orders: Orders | None = None,
    ) -> tuple[Step, list[Tensor]]:
        given = [*inputs, *weights]
        with _looking():
            is_stale = self.writes.reach(given)
        if is_stale:
            self.flush()
        with _looking():
            is_varied = self.modes.grad and any(x.requires_grad for x in given)
            y, *moments = outputs
            stock = functools.partial(_call_unheard, run)
            strides = None if orders is None else strides_of(stock, given, [y.shape], orders)[0]
            forms = [Form(y.shape, strides or None, getattr(torch, y.dtype), is_varied)]
            forms += [Form(x.shape, None, getattr(torch, x.dtype), False) for x in moments]
            read = list(map(self._vars.read, given))
            step, found = self._add(read[: len(inputs)], forms, None)
        step.run = lambda tensors: run([*tensors, *weights])
        step.repeat, step.weights = run, weights
        return step, found

    def postpone(self, y: Tensor, start: Var) -> Tensor | None:
        with _unheard():
            steps = self._steps_between(start, y) if type(y) is Placeholder else None
            if not steps:
                return None
            x = self._placeholders.get(start, start.tensor)
            if x is None:
                form = Form(start.shape, None, getattr(torch, start.dtype), False)
                x = self._placeholders[start] = Placeholder.of(start, form, self.device)
            self.steps = [step for step in self.steps if step not in steps]
            del self._placeholders[y._fused_var]
            modes, device, compute = self.modes, self.device, lazy.replay(steps, start)
            forget_producers(steps)
            y._fused_var, y.__class__ = lambda: modes.run(lambda: compute(x), device), lazy.Lazy
            return x

    def _steps_between(self, start: Var, y: Tensor) -> list[Step] | None:
        """Returns those that lead from a var to a tensor, if nothing else needs what they give."""
        steps, x = list[Step](), y._fused_var
        while x is not start:
            inputs = [each for each in x.producer.inputs if each.is_tracked] if x.producer else []
            if len(inputs) != 1 or (steps and x in self._placeholders):
                return None
            steps, x = [x.producer, *steps], inputs[0]
        made = {x for step in steps for x in step.outputs}
        is_read = any(x in made for step in self.steps if step not in steps for x in step.inputs)
        return None if is_read else steps

    def flush(self) -> None:
        if not self.steps:
            return
        with _unheard():
            if trees_leave_cycles():
                gc.collect(0)
            # The tensors are held meanwhile, so that each of these vars is sure to be defined.
            held, writes = dict(self._placeholders), self.writes
            self._exposed = keep_aliases(held)

            def run() -> None:
                self.compute(list(held))
                writes.run()
                forget_producers(self.steps)

            try:
                self.modes.run(run, self.device)
            except BaseException:
                self.is_open = False
                raise
            finally:
                self.steps, self.writes, self._exposed = [], Writes(), set()
                self._placeholders.clear()
                self._vars.restart(held.values())

    def placed(self, place: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def define(self, x: Var, tensor: Tensor) -> Tensor:
        if x in self._exposed:
            tensor = with_strides(tensor, x.strides)  # type: ignore[attr-defined]
        if (placeholder := self._placeholders.get(x)) is None:
            return tensor
        if placeholder.requires_grad and placeholder._use_count() > 1:
            placeholder.refuse()  # since a gradient would end at it
        placeholder.become(tensor)
        return placeholder


def _changes_operand(function: Any, args: Any, kwargs: Any) -> bool:
    """The functions of `torch.nn.functional` hand on their `inplace` by its name."""
    return kwargs.get("out") is not None or bool(kwargs.get("inplace"))


@functools.cache
def trees_leave_cycles() -> bool:
    """In older releases of Keras, cycles keep each layer's tensors alive, as if still in use."""
    leaf = weakref.ref(x := torch.empty(0))
    keras.tree.flatten([x])
    keras.tree.map_structure(id, [x])
    del x
    return leaf() is not None
