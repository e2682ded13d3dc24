"""PyTorch's thread-local modes, which change what an op does."""

import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import torch
from keras.src.backend.torch import device_scope

PRECISION_SWITCHES = torch.backends.cuda.matmul, torch.backends.cudnn.conv

keras_device = vars(inspect.getmodule(device_scope))["get_device"]

# Whether this is within a call that `torch.compile` takes into its graph.
is_in_graph = contextvars.ContextVar("is_in_graph", default=False)


def needs_standard_ops() -> bool:
    """Returns whether an exporter is tracing, or Dynamo traces the very code that asks."""
    compiler = torch.compiler
    return bool(compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing())


def rewrites_ops(besides_dispatch: bool = False) -> bool:
    """Returns whether autocast, forward mode, `torch.func` or a dispatch mode must see each op."""
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or (torch._C._len_torch_dispatch_stack() and not besides_dispatch)
    )


def is_traced() -> bool:
    """Returns whether a compiler, an exporter or any of those modes follows the ops."""
    return is_in_graph.get() or needs_standard_ops() or rewrites_ops()


def is_stateless() -> bool:
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope is not None


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Has Keras make its tensors on a device. It tests for the plain name of the current one."""
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return keras.device(device.type if is_current else str(device))


@functools.cache
def _stream(number: int, device: int, kind: int) -> torch.cuda.Stream:
    """`torch.cuda.current_stream` makes a new object each time, which is slow to compare too."""
    return torch.cuda.Stream(stream_id=number, device_index=device, device_type=kind)


class Modes(NamedTuple):
    """An op that is deferred must run under the same modes as when it was called.

    Attributes:
        forward_grad: It is off within the `forward` of a `torch.autograd.Function`.
        saving: The hooks on saved tensors, such as those of a checkpoint.
        precisions: Those of each of `PRECISION_SWITCHES`.
    """

    grad: bool
    inference: bool
    forward_grad: bool
    rewrites: bool
    saving: Any
    stream: Any
    precisions: list[str]

    @classmethod
    def current(cls, device: torch.device) -> "Modes":
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch._C._is_fwd_grad_enabled(),
            rewrites_ops(),
            torch._C._autograd._top_saved_tensors_default_hooks(True),
            _stream(*torch._C._cuda_getCurrentStream(device.index))
            if device.type == "cuda"
            else None,
            [each.fp32_precision for each in PRECISION_SWITCHES],
        )

    def run(self, function: Callable[[], Any], device: torch.device) -> Any:
        """Calls a function under these modes. A new thread is outside any that came since."""

        def outside() -> Any:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.inference_mode(self.inference))
                stack.enter_context(torch.set_grad_enabled(self.grad))
                if self.saving:
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.saving))
                if self.stream:
                    stack.enter_context(torch.cuda.stream(self.stream))
                for switch, ours, theirs in zip(PRECISION_SWITCHES, self[-1], now[-1], strict=True):
                    if ours != theirs:
                        stack.callback(setattr, switch, "fp32_precision", theirs)
                        switch.fp32_precision = ours
                return inside()

        def inside() -> Any:
            with on(device):
                return function()

        if self == (now := Modes.current(device)):
            return inside()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            found = thread.submit(contextvars.copy_context().run, outside).result()
        if now.stream != self.stream:
            now.stream.wait_stream(self.stream)
        return found
