"""How the benchmark runs a step on PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from keras_fused.bench import measure
from keras_fused.native import Tensor


def compiled(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """Returns a compiled function, or without `jit` the function as it is."""
    return torch.compile(function) if jit else function


def variables_in(objects: list[Any]) -> list[Any]:
    """Returns none, since Keras wraps the parameters of a module in variables of its own."""
    return []


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Makes PyTorch's global generators repeat their draws, and then puts them back."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        torch.manual_seed(0)
        yield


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
    tensors = [x for x in map(keras.ops.convert_to_tensor, held) if x.is_cuda]
    if not tensors:
        return None
    measure.seconds(step)
    torch.cuda.reset_peak_memory_stats()
    measure.seconds(step)
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    added = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return int(added + sum(x.nbytes for x in tensors))
