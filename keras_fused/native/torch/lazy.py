"""An output that outlives its recorder, and is computed only if something reads its elements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_fused.native.adapter import Tensor
from keras_fused.native.recording import Step, Var
from keras_fused.native.torch import kinds
from keras_fused.native.torch.forms import mapped
from keras_fused.native.torch.placeholders import Form, Placeholder


class Lazy(Placeholder):
    """Its `_fused_var` is the function that computes it."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in kinds.METADATA and function not in kinds.LIKE:
                return function(*args, **kwargs)
            is_cast = function in kinds.CASTS and type(args[0]) is cls
            if is_cast and (dtype := kinds.dtype_of_cast(function, args, kwargs)):
                return args[0].cast(dtype)
            mapped(_force, (args, kwargs))
        return function(*args, **kwargs)

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        is_varied = self.requires_grad and dtype.is_floating_point and torch.is_grad_enabled()
        convert = torch.set_grad_enabled(is_varied)(lambda: _force(self).to(dtype))
        return Lazy.of(convert, Form(self.shape, None, dtype, is_varied), self.device)


def _force(x: Any) -> Any:
    if type(x) is Lazy:
        x.become(x._fused_var())
    return x


def replay(steps: Sequence[Step], start: Var) -> Callable[[Tensor], Tensor]:
    """Returns some steps as a function of one var, with the weights that they have now."""

    def steady(x: Tensor) -> Tensor:
        return x.clone() if torch.is_grad_enabled() else x  # since an optimizer is about to run

    given = {x: steady(x.tensor) for step in steps for x in step.inputs if not x.is_tracked}
    weights = [list(map(steady, step.weights)) for step in steps]
    return functools.partial(_run, list(zip(steps, weights, strict=True)), given, start)


def _run(steps: Any, given: dict[Var, Tensor], start: Var, x: Tensor) -> Tensor:
    made = given | {start: x}
    for step, weights in steps:
        found = step.repeat([*map(made.get, step.inputs), *weights])
        made.update(zip(step.outputs, found, strict=True))
    return found[0]
