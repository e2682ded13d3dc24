"""Learns what a call that runs as written will give, and what it may touch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.shapes import abstractly
from keras_fused.frontend.state import Snapshot
from keras_fused.frontend.symbols import Untraceable, spec_of, symbols_in


class Sample(NamedTuple):
    """A call of a layer, with `KerasTensor`s in the place of tensors."""

    layer: keras.Layer
    args: Any
    kwargs: Any
    context: hooks.Context
    masked: bool = False

    @classmethod
    def of(cls, layer: Any, given: Any, context: hooks.Context, masked: bool = False) -> "Sample":
        """Takes `(args, kwargs)` of tensors or symbols."""
        args, kwargs = tree.map_structure(spec_of, given)
        return cls(layer, args, kwargs, context, masked)


class Inspection(NamedTuple):
    """What a call gives.

    Attributes:
        outputs: Their structure, of `KerasTensor`s.
        special: Whether they may carry a mask.
        variables: Those that it may read or change.
        samples: Its own calls of layers that `fuse` can look into.
    """

    outputs: Any
    special: bool
    variables: list[keras.Variable]
    samples: list[Sample]


def unwrapped_call(layer: keras.Layer) -> Callable[..., Any]:
    """Returns `__call__` without a subclass's own wrapping, which is recorded as any other code."""
    owners = (each for each in type(layer).__mro__ if kinds.is_stock(each))
    return next(each for each in owners if "__call__" in vars(each)).__call__.__get__(layer)


class _Watcher:
    """Notes the outermost calls of layers that can be looked into, and lets nothing be built."""

    def __init__(self, layer: keras.Layer, held: set[int]) -> None:
        self.layer, self.held, self.depth = layer, held, 0
        self.samples: list[Sample] = []

    def on_layer(self, layer: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        if not layer.built and id(layer) in self.held:
            raise Untraceable(f"it calls `{layer.name}`, which is not built yet", by_nature=False)
        opens = id(layer) in self.held and layer is not self.layer and kinds.can_open(layer)
        if opens and not self.depth:
            given = args, kwargs
            self.samples.append(Sample.of(layer, given, hooks.context(), has_mask(given)))
        self.depth += opens
        try:
            return proceed()
        finally:
            self.depth -= opens

    def on_symbolic_call(self, op: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        return proceed()


def has_mask(structure: Any) -> bool:
    return hooks.has_mask([x for x in tree.flatten(structure) if ops.is_tensor(x)])


def inspect_call(layer: Any, args: Any, kwargs: Any, scope: Any, exact: bool) -> Inspection:
    """Inspects a call on symbols, and leaves the context as the call would.

    Args:
        scope: The `StatelessScope` whose values of variables hold.
        exact: Whether a stock layer too is run on stand-ins, since the user's code will read its
            output's shape. Otherwise the shape that it declares will do.
    """
    given_special = any(x.special for x in symbols_in((args, kwargs)))
    held = [each for each, _ in kinds.nested_layers(layer)]
    is_plain = not any(kinds.runs_user_code(each) or kinds.can_open(each) for each in held)
    snapshot = None if is_plain else Snapshot(layer)
    if snapshot and snapshot.obstacle:
        raise Untraceable(f"it calls `{layer.name}`, and {snapshot.obstacle}", by_nature=False)
    variables = [*layer.variables, *(snapshot.variables if snapshot else ())]
    watcher, masked = _Watcher(layer, snapshot.layers if snapshot else set()), []

    def run(*args: Any, **kwargs: Any) -> Any:
        masked.append(has_mask(outputs := unwrapped_call(layer)(*args, **kwargs)))
        return outputs

    def declared() -> Any:
        specs = tree.map_structure(spec_of, (args, kwargs))
        if "training" in kwargs and (context := hooks.context()) is not None:
            hooks.restore(context | {"training": kwargs["training"]})
        return layer.compute_output_spec(*specs[0], **specs[1])

    def measured() -> Any:
        return abstractly(run, args, kwargs, scope)

    # A layer may run only eagerly, or declare no shape.
    first, second = (declared, measured) if is_plain and not exact else (measured, declared)
    try:
        with hooks.listening(watcher):
            try:
                outputs = first()
            except Exception:
                outputs = second()
    finally:
        if snapshot:
            snapshot.undo()
    makes_mask = any(masked) if masked else any(map(_may_make_mask, held))
    passes_mask = given_special and (layer.supports_masking or not is_plain)
    return Inspection(outputs, makes_mask or passes_mask, variables, watcher.samples)


def _may_make_mask(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False):
        return True
    return kinds.runs_user_code(layer)
