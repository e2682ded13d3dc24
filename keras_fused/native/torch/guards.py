"""Sees the calls that hand tensors to C++ without an op, of which no function mode hears."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import eval_frame
from torch._functorch import eager_transforms, vmap
from torch.autograd.function import FunctionMeta
from torch.utils import checkpoint

_ENTRIES = [
    (FunctionMeta, "__getattribute__"),  # `apply` looks into its class before it takes its inputs
    (checkpoint._CheckpointFrame, "__init__"),
    (eval_frame, "_callback_from_stance"),  # which is given `None` where compiling is turned off
    (vmap, "vmap_increment_nesting"),
    (eager_transforms, "grad_increment_nesting"),
    (eager_transforms, "jvp_increment_nesting"),
]
_lock = threading.Lock()
_stock_entries: list[Any] = []  # one item for each block that guards, in any thread


@contextlib.contextmanager
def guarding(flush: Callable[[], None]) -> Iterator[None]:
    """Has `flush` called before a custom function, a checkpoint, compiled code or a transform."""

    def guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def entry(*args: Any, **kwargs: Any) -> Any:
            if not args or args[0] is not None:
                flush()
            return stock(*args, **kwargs)

        return entry

    with _lock:
        _stock_entries.append((_stock_entries or [[getattr(*x) for x in _ENTRIES]])[0])
        for (owner, name), stock in zip(_ENTRIES, _stock_entries[0], strict=True):
            setattr(owner, name, guarded(stock))
    try:
        yield
    finally:
        with _lock:
            for (owner, name), stock in zip(_ENTRIES, _stock_entries.pop(), strict=True):
                if not _stock_entries:
                    setattr(owner, name, stock)
