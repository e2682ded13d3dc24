"""Sees the calls that hand tensors to C++ without an op, of which no function mode hears."""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo import eval_frame
from torch._functorch import eager_transforms, vmap
from torch.autograd.function import FunctionMeta
from torch.utils import checkpoint

from keras_fused.native.patches import Patches

_ENTRIES = [
    (FunctionMeta, "__getattribute__"),  # `apply` looks into its class before it takes its inputs
    (checkpoint._CheckpointFrame, "__init__"),
    (eval_frame, "_callback_from_stance"),  # which is given `None` where compiling is turned off
    (vmap, "vmap_increment_nesting"),
    (eager_transforms, "grad_increment_nesting"),
    (eager_transforms, "jvp_increment_nesting"),
]


def around(flush: Callable[[], None]) -> Patches:
    """Has `flush` called before a custom function, a checkpoint, compiled code or a transform."""

    def guarded(stock: Callable[..., Any], owner: Any) -> Callable[..., Any]:
        @functools.wraps(stock)
        def entry(*args: Any, **kwargs: Any) -> Any:
            if not args or args[0] is not None:
                flush()
            return stock(*args, **kwargs)

        return entry

    return Patches(_ENTRIES, guarded)
