"""Lets `torch.compile` take calls of kernels into its graph.

Dynamo cannot follow the planner's Python. So it is given one opaque call, which AOTAutograd then
traces on fake tensors, down to PyTorch's ops and a custom op for each kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves, tree_map

from keras_fused.native.torch import modes

is_dynamo, constant = torch.compiler.is_dynamo_compiling, torch.compiler.assume_constant_result
untraced = torch.compiler.disable

_NONE = "keras_fused.none"  # since an opaque call can neither take nor give `None`


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of tensors and constants, which must have no side effect."""

    @untraced  # for when Dynamo gives up on the code around it
    def run(args: Any) -> Any:
        device = next(x.device for x in tree_leaves(args) if isinstance(x, torch.Tensor))
        token = modes.is_in_graph.set(True)
        try:
            with modes.on(device):
                return _packed(function(*_unpacked(tree_map(_of_plain_sizes, args))))
        finally:
            modes.is_in_graph.reset(token)

    @torch._dynamo.nonstrict_trace
    def in_graph(args: Any) -> Any:
        return run(args)

    return lambda *args: _unpacked(in_graph(_packed(tree_map(_static, args))))


def _static(x: Any) -> Any:
    """Has Dynamo compile again for another number, since a plan is for one."""
    return guard_scalar(x) if isinstance(x, int | float) else x


def _of_plain_sizes(x: Any) -> Any:
    """Does the same for a tensor's sizes."""
    is_dynamic = isinstance(x, torch.Tensor) and any(type(size) is not int for size in x.shape)
    return x.expand([int(size) for size in x.shape]) if is_dynamic else x


def _packed(structure: Any) -> Any:
    return tree_map(lambda x: {_NONE: ()} if x is None else x, structure)


def _unpacked(structure: Any) -> Any:
    def is_none(x: Any) -> bool:
        return isinstance(x, dict) and _NONE in x

    return tree_map(lambda x: None if is_none(x) else x, structure, is_leaf=is_none)
