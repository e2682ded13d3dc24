"""Arguments that have one entry for each spatial axis, or one int for all of them."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fused import arguments

RANKS = (1, 2, 3)


def sizes(name: str, value: Any) -> Any:
    """Checks a window's size, strides or dilation."""
    entries = value if isinstance(value, list | tuple) else [value]
    if len(entries) not in RANKS or not all(arguments.is_integer(n) and n > 0 for n in entries):
        raise arguments.refusal(name, value, "a positive integer, or one for each spatial axis")
    return tuple(map(int, value)) if entries is value else int(value)


def padding(name: str, value: Any, words: Sequence[str] = ("same", "valid")) -> Any:
    """Checks one of some words, or the zeros on both sides or on each side of the axes."""
    if isinstance(value, str) and value.lower() in words:
        return value.lower()
    if isinstance(value, list | tuple) and len(value) in RANKS:
        return tuple(arguments.pair(name, entry, 0) for entry in value)
    if not arguments.is_integer(value) or value < 0:
        raise arguments.refusal(name, value, f"one of {words}, or numbers of zeros")
    return int(value)


def rank_of(value: Any) -> int | None:
    """Returns the number of axes that a checked argument is for, unless it suits any."""
    return len(value) if isinstance(value, tuple) else 1 if value == "causal" else None


def spelled_out(name: str, value: Any, rank: int) -> Any:
    """Returns a checked argument as a word, or with an entry for each of so many axes."""
    if rank_of(value) not in (None, rank):
        raise ValueError(
            f"`{name}` is for a {rank_of(value)}D input, but the input or another argument is "
            f"{rank}D. Received: {name}={value!r}"
        )
    if isinstance(value, int):
        return ((value, value) if name.endswith("padding") else value,) * rank
    return value


def for_any_rank(value: Any) -> Any:
    """Returns an int in the place of a tuple whose numbers are all the same."""
    numbers = set(keras.tree.flatten(value))
    return numbers.pop() if len(numbers) == 1 else value
