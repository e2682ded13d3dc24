"""Deferred calls of two functions of Keras: `dot_product_attention` and `random.dropout`."""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers

from keras_fused import arguments
from keras_fused.frontend import hooks
from keras_fused.frontend.converters import refuse
from keras_fused.frontend.layer_call import DeferredCall, LayerCall
from keras_fused.frontend.shapes import is_dense
from keras_fused.ir.nodes import FLOATS, Value
from keras_fused.ir.settings import EmptyRow, Scoring
from keras_fused.native import Tensor
from keras_fused.runtime import Computation


def deferred_call(
    function: Callable[..., Any], args: Any, kwargs: Any, trials: Any
) -> DeferredCall:
    """Raises `NotUnderstood` unless the call can be deferred."""
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:
        refuse()
    if function.__name__ == "dropout":
        return _dropout(trials, **given)
    return (
        AttentionCall(function, given) if function.__name__ == "dot_product_attention" else refuse()
    )


@functools.cache
def _dropout_layer(dtype: str) -> keras.Layer:
    """Without a rate it has no variable, and so can be made within a trace."""
    layer = layers.Dropout(0.0, name="dropout", dtype=dtype)
    layer.built, layer._remat_mode = True, None
    return layer


def _dropout(
    trials: Any, inputs: Tensor, rate: Any, noise_shape: Any = None, seed: Any = None
) -> LayerCall:
    """With a generator, it is what a `Dropout` layer does."""
    if not is_dense(inputs) or noise_shape is not None or arguments.dtype_of(inputs) not in FLOATS:
        refuse()
    layer = hooks.copy_of(
        _dropout_layer(arguments.dtype_of(inputs)), rate=rate, seed_generator=seed
    )
    return LayerCall(layer, (inputs,), {"training": True}, trials)


class AttentionCall(DeferredCall):
    """A call of `dot_product_attention`. Its inputs are the tensors among the arguments."""

    def __init__(self, function: Callable[..., Any], given: dict[str, Any]) -> None:
        self.function, self.settings = function, {k: x for k, x in given.items() if x is not None}
        self.names = [x for x in ("query", "key", "value", "bias", "mask") if x in self.settings]
        tensors = [self.settings.pop(name) for name in self.names]
        tensors = [arguments.cast(x) if isinstance(x, keras.Variable) else x for x in tensors]
        scale, is_causal = self.settings.get("scale", 1), self.settings.get("is_causal", False)
        others = self.settings.keys() - {"scale", "is_causal"}
        if any(self.settings[name] is not False for name in others) or not all(
            map(is_dense, tensors)
        ):
            refuse()
        if not (isinstance(scale, numbers.Real) and isinstance(is_causal, bool)):
            refuse()
        values = [Value(tuple(x.shape), arguments.dtype_of(x)) for x in tensors]
        self._check(dict(zip(self.names, values, strict=True)))
        key = *self.names, *self.settings.items()
        super().__init__(tensors, self.convert(Computation(), values), key)

    @staticmethod
    def _check(given: dict[str, Value]) -> None:
        """What it refuses, Keras either takes in its own way or raises its own error for."""
        operands = [given.get(name) or refuse() for name in ("query", "key", "value")]
        try:
            arguments.attention_shapes(**{name: x.shape for name, x in given.items()})
        except ValueError:
            refuse()
        is_alike = (
            len({(x.dtype, x.shape[3]) for x in operands}) == 1 and operands[0].dtype in FLOATS
        )
        if not is_alike or any(
            (x.dtype == "bool") != (name == "mask") for name, x in given.items()
        ):
            refuse()

    def convert(self, c: Computation, inputs: list[Value]) -> list[Value]:
        (query, *_), given = inputs, dict(zip(self.names, inputs, strict=True))
        given |= {"bias": c.cast(given["bias"], query.dtype)} if "bias" in given else {}
        scale = float(self.settings.get("scale", (query.shape[3] or 1) ** -0.5))
        empty_row = EmptyRow.MEAN if "mask" in given else EmptyRow.NAN
        scoring = Scoring(scale, right=int(self.settings.get("is_causal", 0)), empty_row=empty_row)
        operands = [c.with_rank(x, 4) for x in given.values()]
        is_plain = len(given) == 3 and "flash_attention" not in self.settings
        by_cudnn = is_plain and keras.backend.backend() == "jax"
        return [
            c.attention(
                operands, scoring=scoring, hides=(False,) * ("mask" in given), by_cudnn=by_cudnn
            )
        ]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.function(**dict(zip(self.names, tensors, strict=True)), **self.settings)]
