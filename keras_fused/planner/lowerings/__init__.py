"""Each module lowers one family of patterns to ops, and gives the gradients of those ops."""

from keras_fused.planner.lowerings import (
    attention,
    blocks,
    convolution,
    layout,
    memory_bound,
    mlp,
    sample_norms,
    shuffles,
)
from keras_fused.planner.lowerings.tables import GRADIENTS, lower
