"""How the benchmark runs a step on PyTorch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_fused.bench import measure
from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a compiled function, or without `jit` the function as it is."""
    return torch.compile(function) if jit else function


def variables_in(objects: list[Any]) -> list[Any]:
    """Returns the generators and the gradients that a step may change. Keras has all parameters."""
    own = [x for x in objects if isinstance(x, torch.Generator)]
    states = map(_State, [torch.default_generator, *torch.cuda.default_generators, *own])
    return [*states, *(_Gradient(x.value) for x in objects if isinstance(x, keras.Variable))]


@dataclasses.dataclass
class _State:
    """A generator's state, which is read and set as a variable is."""

    generator: torch.Generator

    def numpy(self) -> Any:
        return self.generator.get_state().numpy()

    def assign(self, state: Any) -> None:
        self.generator.set_state(torch.from_numpy(state))


@dataclasses.dataclass
class _Gradient:
    """The same for a parameter's gradient, which a step replaces and does not change."""

    parameter: Tensor

    def numpy(self) -> list[Tensor]:
        return [self.parameter.grad]

    def assign(self, held: list[Tensor]) -> None:
        self.parameter.grad = held[0]


def seeded() -> contextlib.AbstractContextManager[Any]:
    """Does nothing, since the global generators are among `variables_in`."""
    return contextlib.nullcontext()


class Stepper:
    """Runs the step of `fit` on `(x, y, sample_weight)`, or that of `predict` on `(x,)`."""

    def __init__(self, model: keras.Model, batch: tuple[Any, ...]) -> None:
        self.model, self.batch = model, batch

    def start(self) -> Callable[[], Any]:
        """Makes the step for the model as it is now, runs it once, and returns it."""
        model = self.model
        model.train_function = model.predict_function = None
        if len(self.batch) == 1:
            model.make_predict_function()
            step = functools.partial(model.predict_function, [self.batch])
        else:
            batch = keras.utils.pack_x_y_sample_weight(*self.batch)
            model._symbolic_build(data_batch=batch)
            model.make_train_function()
            step = functools.partial(model.train_function, [batch])
        step()
        return step


def peak_bytes(step: Callable[[], Any], held: list[Tensor]) -> int | None:
    """Returns the most GPU memory that a step adds, plus that of the tensors which it holds."""
    values = (x.value if isinstance(x, keras.Variable) else x for x in held)
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.is_cuda]
    if not tensors:
        return None
    measure.seconds(step)
    torch.cuda.reset_peak_memory_stats()
    measure.seconds(step)
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    added = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return int(added + sum(x.nbytes for x in tensors))
