"""What `fuse` puts in the place of a layer's `call`.

Keras neither tracks nor saves an instance's `call`, so all else about the layer stays stock.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import KerasTensor, ops, tree

from keras_fused import native, planner, runtime
from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.opaque import Sample
from keras_fused.frontend.options import Options
from keras_fused.frontend.recorder import Recorder, stock_call
from keras_fused.frontend.recording import Recording
from keras_fused.frontend.shapes import is_dense
from keras_fused.frontend.symbols import Untraceable
from keras_fused.ir.plan import Plan

_KEPT_PLANS = 32


def installed(layer: keras.Layer) -> "FusedCall | None":
    call = vars(layer).get("call")
    return call if isinstance(call, FusedCall) else None


def is_training(context: hooks.Context, kwargs: dict[str, Any]) -> bool:
    """Returns whether a backward pass is to be expected."""
    training = kwargs.get("training", (context or {}).get("training"))
    return bool(ops.is_tensor(training) or training)


def complaint(layer: keras.Layer, reason: str) -> str:
    """Returns what to tell a user who named this layer's class in `inside`."""
    return (
        f"`{type(layer).__name__}` cannot be traced. Leave it out of `inside`, or write its `call` "
        f"in layers and `keras.ops` alone. Tracing `{layer.name}` failed because {reason}."
    )


class FusedCall:
    """Records, plans and runs each traced call. Whatever it cannot record runs stock.

    Attributes:
        sample: The form of the first call, for a report on a model that does not know its inputs.
    """

    def __init__(self, layer: keras.Layer, options: Options) -> None:
        self.layer, self.stock, self.options = layer, stock_call(layer), options
        self.sample: Sample | None = None
        self._eager = _EagerPlans(layer)
        functools.update_wrapper(self, self.stock, updated=())

    def configure(self, options: Options) -> None:
        self.options, self._eager = options, _EagerPlans(self.layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        may_fuse = self.layer.built and not hooks.is_listening()
        if not (may_fuse and native.enabled(*_inputs((args, kwargs)))):
            return self.stock(*args, **kwargs)
        tracing = native.backend().tracing()
        if self.sample is None and not kinds.is_graph(self.layer):
            self.sample = Sample.of(self.layer, (args, kwargs), None)
        is_worth = tracing or self._eager.may_gain(lambda: self._target(args, kwargs))
        plan_for = self._planned if tracing else self._remembered
        if (given := is_worth and self._tensors((args, kwargs))) and (found := plan_for(*given)):
            return found[0].run(found[1], _inputs(given))
        return self.stock(*args, **kwargs)

    def _tensors(self, given: Any) -> Any:
        """Returns the arguments with arrays as tensors, unless symbols cannot stand for them."""
        if any(isinstance(x, KerasTensor) for x in tree.flatten(given)):
            return None
        args, kwargs = given
        if ops.is_tensor(kwargs.get("training")):
            return None
        if kinds.is_graph(self.layer):  # which converts its inputs by itself
            first = [args[:1], kwargs.get("inputs")]
            if not all(x is None or hasattr(x, "shape") for x in tree.flatten(first)):
                return None
            args, kwargs = tree.map_structure(_as_tensor, given)
        tensors = _inputs((args, kwargs))
        is_plain = all(is_dense(x) and getattr(x.shape, "rank", 0) is not None for x in tensors)
        masks = tree.flatten([kwargs.get("mask"), args[2:] if kinds.is_graph(self.layer) else ()])
        masked = any(x is not None for x in masks) or hooks.has_mask(tensors)
        return (args, kwargs) if tensors and is_plain and not masked else None

    def _target(self, args: Any, kwargs: dict[str, Any]) -> planner.Target:
        return runtime.current_target(is_training(hooks.context(), kwargs), _inputs((args, kwargs)))

    def _planned(self, args: Any, kwargs: Any) -> tuple[Recording, Plan] | None:
        try:
            recording = Recorder(self.options).record(self.layer, args, kwargs)
        except Untraceable as error:
            if error.by_nature and isinstance(self.layer, self.options.inside):
                message = complaint(self.layer, error.reason)
                warnings.warn(f"{message} It runs unfused.", stacklevel=3)
            return None
        return recording, planner.plan(recording.graph(), self._target(args, kwargs))

    def _remembered(self, args: Any, kwargs: Any) -> tuple[Recording, Plan] | None:
        def form(x: Any) -> Any:
            return (tuple(x.shape), str(x.dtype)) if _is_input(x) else x

        forms = tree.map_structure(form, (args, kwargs))
        key = repr((forms, hooks.context(), self._target(args, kwargs), native.replica() is None))
        plans = self._eager.plans
        if key not in plans:
            if len(plans) >= _KEPT_PLANS:
                plans.clear()
            found = self._planned(args, kwargs)
            plans[key] = found
            if not (found and found[1].regions):
                self._eager.idle.add(self._target(args, kwargs))
        return plans.get(key)


def _is_input(x: Any) -> bool:
    return bool(ops.is_tensor(x)) and not isinstance(x, keras.Variable)


def _inputs(given: Any) -> list[Any]:
    return [x for x in tree.flatten(given) if _is_input(x)]


def _as_tensor(x: Any) -> Any:
    return ops.convert_to_tensor(x) if hasattr(x, "shape") and not _is_input(x) else x


class _EagerPlans:
    """The plans of a model's eager calls. They hold while no layer in it gets a new attribute.

    A user's code may depend on anything, so an eager call of a model that has any runs stock.
    """

    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.is_stock = layer, False
        self.plans: dict[str, tuple[Recording, Plan] | None] = {}
        self.idle: set[planner.Target] = set()  # for which nothing was fused
        self._layers: list[keras.Layer] = [layer]
        self._attributes: list[Any] = []

    def may_gain(self, target: Callable[[], planner.Target]) -> bool:
        """Stock is always right, so it takes only a glance at the model itself to stay with it."""
        own = zip(vars(self.layer).values(), self._attributes, strict=False)
        if self.idle and target() in self.idle and all(now is before for now, before in own):
            return False
        return self._hold()

    def _hold(self) -> bool:
        """Forgets the plans if need be, and returns whether plans can be kept for this model."""
        if not kinds.is_graph(self.layer):
            return False
        if list(map(id, self._current())) != list(map(id, self._attributes)):
            held = [each for each, _ in kinds.nested_layers(self.layer)]
            self.is_stock = all(map(_is_predictable, held))
            self._layers, self.plans = held if self.is_stock else [self.layer], {}
            self.idle = set()
            self._attributes = self._current()
        return self.is_stock

    def _current(self) -> list[Any]:
        return [value for layer in self._layers for value in vars(layer).values()]


def _is_predictable(layer: keras.Layer) -> bool:
    if kinds.is_graph(layer):
        return kinds.is_stock(type(layer).__call__) and not kinds.has_foreign_call(layer)
    return not kinds.runs_user_code(layer)
