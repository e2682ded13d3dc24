"""Attention that never writes its scores."""

import math
from typing import Any

import keras
from keras import ops

from keras_fused import arguments
from keras_fused.ir.settings import EmptyRow, Scoring
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime import Computation, compute
from keras_fused.runtime.draws import Drawn


@symbolic
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    bias: Tensor = None,
    mask: Tensor = None,
    scale: float | None = None,
    is_causal: bool = False,
    window: int | tuple[int, int] | None = None,
    soft_cap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
) -> Tensor:
    """Computes `softmax(scale * query @ key.T + bias) @ value` for each head.

    It equals `keras.ops.dot_product_attention` where their arguments overlap, so a query that sees
    no key gets the mean of all values.

    Args:
        query: A tensor of shape (batch, queries, heads, depth).
        key: Of shape (batch, keys, key heads, depth). The key heads must divide the heads.
        value: As `key`, but of any depth.
        bias: Is added to the scores, and broadcasts to (batch, heads, queries, keys).
        mask: Booleans that broadcast in the same way, and are true where a key is seen.
        scale: The default is one over the square root of the depth.
        is_causal: Whether query `i` sees only the keys up to `i`.
        window: How many keys a query sees up to its own place, itself included. Or a pair: how
            many it sees before and after that place.
        soft_cap: Replaces the scaled products `s` by `soft_cap * tanh(s / soft_cap)`.
        dropout: The share of the weights that is dropped. Pass 0 outside training.
        seed: `None`, an integer or a `keras.random.SeedGenerator`.

    Returns:
        A tensor of shape (batch, queries, heads, the depth of `value`).

    Example:
        >>> zeros, value = np.zeros((1, 3, 1, 8)), np.arange(3.0).reshape(1, 3, 1, 1)
        >>> kf.ops.attention(zeros, zeros, value, is_causal=True).numpy().ravel()
        array([0. , 0.5, 1. ])
    """
    named = {"query": query, "key": key, "value": value} | ({} if bias is None else {"bias": bias})
    given = {name: arguments.floats(name, x) for name, x in named.items()}
    dtype = keras.backend.result_type(*(given[name].dtype for name in ("query", "key", "value")))
    given |= {name: ops.cast(given[name], dtype) for name in ("query", "key", "value")}
    given |= {} if mask is None else {"mask": arguments.cast(mask, "bool")}
    arguments.attention_shapes(**{name: tuple(x.shape) for name, x in given.items()})
    left, right = _band(window, arguments.flag("is_causal", is_causal))
    scale = given["query"].shape[3] ** -0.5 if scale is None else scale
    scoring = Scoring(
        arguments.finite("scale", scale),
        arguments.soft_cap(soft_cap),
        left,
        right,
        EmptyRow.MEAN if mask is not None or left else EmptyRow.NAN,
        _rate(dropout),
    )
    if not (arguments.is_integer(seed) or isinstance(seed, keras.random.SeedGenerator | None)):
        raise arguments.refusal("seed", seed, "None, an int or a SeedGenerator")
    c = Computation()
    inputs = [c.with_rank(c.tensor(x), 4) for x in given.values()]
    drawn = c.seed(_generator(seed), inputs[0]) if scoring.rate else None
    return compute(
        c, c.attention(inputs, scoring=scoring, hides=(False,) * (mask is not None), seed=drawn)
    )[0]


def _band(window: Any, is_causal: bool) -> tuple[int, int]:
    if window is None:
        return 0, int(is_causal)
    if not isinstance(window, list | tuple):
        return min(arguments.integer("window", window, 1), 2**31 - 1), 1
    before, after = (min(each, 2**31 - 2) for each in arguments.pair("window", window, 0))
    return before + 1, 1 if is_causal else after + 1


def _rate(dropout: Any) -> float:
    if not 0 <= arguments.number("dropout", dropout, -math.inf) < 1:
        raise arguments.refusal("dropout", dropout, "a number in [0, 1)")
    return float(dropout)


def _generator(seed: Any) -> keras.random.SeedGenerator:
    if seed is None:  # Keras offers its global generator only through a draw
        return Drawn(keras.random.randint((2,), 0, 2**31 - 1))
    if isinstance(seed, keras.random.SeedGenerator):
        return seed
    return Drawn(ops.convert_to_tensor(divmod(int(seed) % 2**62, 2**31)[::-1], "int32"))
