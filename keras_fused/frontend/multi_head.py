"""Defers the middle of a `MultiHeadAttention` with dropout as one call, in an eager step.

Keras writes that out in some thirty ops, and following those costs the host more than all the rest
of a transformer's block. With a mask, they are followed all the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers

from keras_fused import arguments, native
from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.converters import refuse
from keras_fused.frontend.converters.table import rounded
from keras_fused.frontend.layer_call import DeferredCall
from keras_fused.frontend.options import Options
from keras_fused.ir.nodes import FLOATS, Value
from keras_fused.ir.settings import Scoring
from keras_fused.native import Tensor
from keras_fused.runtime import Computation
from keras_fused.runtime.draws import Drawn


class MultiHeadCall(DeferredCall):
    """A call of `_compute_attention`, with the arguments that the layer's `call` gives it."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, options: Options
    ) -> None:
        if len(args) != 7 or kwargs.keys() - {"use_causal_mask"} or not kinds.is_own(function):
            refuse()
        layer, query, key, value, mask, training, gives_scores = args
        is_plain = mask is None and training is True and not gives_scores
        if not (is_plain and type(layer) is layers.MultiHeadAttention) or kinds.foreign_code(layer):
            refuse()
        self.dropout, softmax, scale = hooks.parts_of_attention(layer)
        given = [Value(tuple(x.shape), arguments.dtype_of(x)) for x in (query, key, value)]
        if not (_drops_each_weight(self.dropout) and _are_heads(given, softmax)):
            refuse()
        for part in (self.dropout, softmax):
            is_watched = native.backend().is_hooked(part) or part.activity_regularizer
            is_changed = kinds.foreign_code(part) or part.compute_dtype != given[0].dtype
            if is_watched or is_changed or options.skips(part):
                refuse()
        self._function, self._layer, self._kwargs = function, layer, kwargs
        scale, is_causal = rounded(scale, given[0]), bool(kwargs.get("use_causal_mask"))
        self.scoring = Scoring(scale, right=int(is_causal), rate=self.dropout.rate)
        y = given[0].like((*given[0].shape[:3], given[2].width))
        super().__init__([query, key, value], [y], key=self.scoring)

    def draw(self) -> None:
        generator = self.dropout.seed_generator
        has_seed = generator._initial_seed is not None
        self.seed = Drawn(generator.next() if has_seed else native.backend().fresh_seed())

    def convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        assert self.seed
        seed = c.seed(self.seed, inputs[0])
        return [c.attention(inputs, scoring=self.scoring, hides=(), seed=seed)]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        dropout = hooks.copy_of(self.dropout, seed_generator=self.seed)
        layer = hooks.copy_of(self._layer, _dropout_layer=dropout)
        with hooks.listening(None), hooks.within({}):
            return [self._function(layer, *tensors, None, True, False, **self._kwargs)[0]]


def _drops_each_weight(dropout: Any) -> bool:
    if type(dropout) is not layers.Dropout or dropout.noise_shape is not None:
        return False
    has_generator = type(getattr(dropout, "seed_generator", None)) is keras.random.SeedGenerator
    return has_generator and isinstance(dropout.rate, float) and 0 < dropout.rate < 1


def _are_heads(operands: Sequence[Value], softmax: Any) -> bool:
    """Returns whether each has a batch, a length, heads and a depth, and none is broadcast."""
    query, key, value = shapes = [x.shape for x in operands]
    if {len(shape) for shape in shapes} != {4} or type(softmax) is not layers.Softmax:
        return False
    fits = key[:3] == value[:3] and (query[0], *query[2:]) == (key[0], *key[2:])
    dtypes = {x.dtype for x in operands}
    return fits and softmax.axis in ((3,), [3]) and len(dtypes) == 1 and dtypes <= set(FLOATS)
