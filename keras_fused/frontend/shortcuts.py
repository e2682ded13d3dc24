"""Repeats a stock layer's deferred call without `Layer.__call__`, in an eager step.

Keras checks a call's arguments and resolves its `training`, and a `LayerCall` checks the layer.
That takes the host longer than a GPU takes to run the layer, and comes out alike at each step.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import keras

from keras_fused import native
from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.layer_call import LayerCall
from keras_fused.frontend.snapshot import Snapshot
from keras_fused.native.recording import Recorder


def key_of(layer: keras.Layer, args: Any, kwargs: Any, recorder: Recorder) -> Hashable:
    """Returns all that a call depends on besides the layer's settings, if it is a plain one.

    Such a call takes one tracked tensor, and at most a `training`.
    """
    if len(args) != 1 or kwargs.keys() - {"training"} or not (x := recorder.tracked(args[0])):
        return None
    if (context := hooks.context()) is None or keras.distribution.distribution():
        return None
    if not all(isinstance(flag, bool | None) for flag in (*kwargs.values(), *context.values())):
        return None
    flags = tuple(kwargs.items()), tuple(context.items())
    is_masked = hooks.masks_of(args)[0] is not None
    return id(layer), x.shape, x.dtype, is_masked, flags, native.replica(), keras.config.epsilon()


class Shortcut(NamedTuple):
    """What came of a call. It holds no tensor of that call.

    Attributes:
        context: The one that Keras left behind.
    """

    call: LayerCall
    context: hooks.Context
    snapshot: Snapshot

    @classmethod
    def of(cls, layer: keras.Layer, call: LayerCall, x: Any, y: Any) -> "Shortcut | None":
        """Returns none if Keras did more than to hand on the input and its mask."""
        mask, new_mask = hooks.masks_of([x, y])
        is_watched = native.backend().is_hooked(layer) or layer.activity_regularizer
        does_more = call.activation or call.draws_globally or hooks.is_rematerialized(layer)
        if call.original is not layer or is_watched or does_more or new_mask is not mask:
            return None
        return cls(call.with_inputs([]), hooks.context(), Snapshot([layer]))

    def holds_for(self, layer: keras.Layer) -> bool:
        is_watched = native.backend().is_hooked(layer) or kinds.foreign_method(type(layer))
        return not is_watched and self.snapshot.describes([layer])
