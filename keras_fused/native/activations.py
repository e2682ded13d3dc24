"""Reads the kernels' table of activations, and gives an activation as their attributes."""

import functools
import re

from keras_fused.ir.settings import BASIC_KINDS, LINEAR, Function
from keras_fused.native import builds


@functools.cache
def kinds() -> tuple[str, ...]:
    """Returns the key of every activation, in the order in which the kernels number them."""
    table = builds.source_folder() / "cc/kernels/memory_bound/activations.inc"
    return *BASIC_KINDS, *re.findall(r'KF_ACTIVATION\(\w+, "(\w+)"', table.read_text()), "prelu"


def attributes(function: Function, prefix: str = "") -> dict[str, float]:
    """A kernel that applies two activations has a prefix before the attributes of one."""
    if function.kind == "rrelu":
        return attributes(LINEAR) | {"lower": function.slope, "upper": function.ceiling}
    values = function._asdict() | {"activation": kinds().index(function.kind)}
    return {prefix + name: value for name, value in values.items() if name != "kind"}
