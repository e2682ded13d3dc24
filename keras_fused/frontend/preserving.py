"""Lets a report or a benchmark run a model, and leaves its attributes as they were."""

import contextlib
import operator
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_fused.frontend import kinds, references

_KERAS_STATE = ("keras.src.utils.tracking", "keras.src.optimizers.", "keras.src.trainers.")


def _is_state(x: Any) -> bool:
    is_keras = isinstance(
        x, keras.Layer | keras.Metric | keras.Optimizer | keras.random.SeedGenerator
    )
    return is_keras or type(x).__module__.startswith(_KERAS_STATE) or references.is_users(x)


def state_of(model: keras.Model) -> list[Any]:
    """Returns the containers of a model: those of its layers, optimizer and metrics."""
    return references.containers([each for each, _ in kinds.nested_layers(model)], _is_state)


@contextlib.contextmanager
def preserved(model: keras.Model) -> Iterator[None]:
    """Afterwards puts back the model's containers, and the random generators in them."""
    holders = state_of(model)
    copies = [dict(x) if isinstance(x, dict) else list(x) for x in holders]
    held = list(references.contents(holders))
    bits = [x.bit_generator for x in held if isinstance(x, np.random.Generator)]
    with contextlib.ExitStack() as stack:
        for each in bits:
            stack.callback(setattr, each, "state", each.state)
        for each in held:
            if isinstance(each, np.random.RandomState):
                stack.callback(each.set_state, each.get_state())
            elif type(each) is random.Random:
                stack.callback(each.setstate, each.getstate())
        for holder, before in zip(holders, copies, strict=True):
            stack.callback(_refill, holder, before)
        yield


def _refill(holder: Any, before: Any) -> None:
    """Goes around Keras's tracking containers, which refuse some changes once a layer is built."""
    now, old = (list(x.values() if isinstance(x, dict) else x) for x in (holder, before))
    if len(now) != len(old) or not all(map(operator.is_, now, old)):
        is_tracked = type(holder).__module__.startswith("keras.")
        owner: Any = super(type(holder), holder) if is_tracked else holder
        owner.clear()
        owner.update(before) if isinstance(holder, dict | set) else owner.extend(before)
