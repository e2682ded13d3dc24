"""Nodes that the kernels compute together, and the conditions that they are chosen for."""

from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import KerasTensor

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.rewrite.graph import Node


class Group(NamedTuple):
    """Nodes of which only `output` is read by any other.

    Attributes:
        anchor: The node at whose turn the group runs.
        compute: Takes the values of `inputs`, and which nodes are training. It returns `None` if
            the nodes must run as they are this time.
    """

    pattern: str
    nodes: list[Node]
    anchor: Node
    inputs: list[KerasTensor]
    output: KerasTensor
    compute: Callable[[list[Tensor], set[Node]], Tensor]


class Conditions(NamedTuple):
    """Some patterns gain nothing `against_xla` on a GPU, or in inference `against_onednn`."""

    training: bool
    against_xla: bool
    against_onednn: bool = False


def against_onednn() -> bool:
    """Returns whether the stock layers would run on TensorFlow's CPU kernels."""
    return keras.backend.backend() == "tensorflow" and native.enabled() and not native.has_gpu()
