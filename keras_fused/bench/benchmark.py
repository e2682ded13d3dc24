"""`benchmark`: a user's own model, stock and fused in turns."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_fused import arguments, native
from keras_fused.bench import batches, measure
from keras_fused.frontend import api, hooks, kinds, preserving, references


@dataclasses.dataclass(frozen=True, repr=False)
class BenchmarkResult:
    """The result of `benchmark`. It prints as a table.

    Attributes:
        stock_ms: The median time of a step, as is `fused_ms`. It is `None` if memory ran out.
        stock_bytes: The most GPU memory in use during a step, as is `fused_bytes`. Both are `None`
            where the backend cannot tell.
        difference: The distance between the two sides' outputs, as a share of stock's 2-norm.
        setting: What was timed.
    """

    stock_ms: float | None
    fused_ms: float
    stock_bytes: int | None
    fused_bytes: int | None
    difference: float | None
    setting: str

    @property
    def speedup(self) -> float | None:
        """How many times as fast the fused step is."""
        return self.stock_ms and self.stock_ms / self.fused_ms

    def __repr__(self) -> str:
        def row(side: str, ms: float | None, count: int | None) -> str:
            memory = "unknown" if count is None else f"{count / 2**30:.2f} GiB"
            return f"{side:8}{ms:10.2f} ms{memory:>13}" if ms else f"{side:8}ran out of memory"

        lines = [self.setting, f"{'Step':>21}{'Memory':>13}"]
        lines += [row("stock", self.stock_ms, self.stock_bytes)]
        lines += [row("fused", self.fused_ms, self.fused_bytes)]
        if self.speedup and self.difference is not None:
            lines.append(
                f"{self.speedup:.2f}x the speed. The outputs differ by {self.difference:.1e}."
            )
        return "\n".join(lines)


def benchmark(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    batch_size: int | None = None,
    training: bool = True,
    recompute: bool | float = False,
    verbose: int | str = "auto",
) -> BenchmarkResult:
    """Times a model's own step, stock and fused in turns, compiled as it is.

    Afterwards its weights, optimizer, metrics, seeds and fused state are as they were, also after
    an interrupt. A model that is not compiled gets a stand-in loss and SGD.

    Args:
        model: A model, fused or not. One that is not built needs `x`.
        x: One batch as `fit` takes it, or a dataset, of which the first batch is used. Without it,
            random inputs of the model's shapes are drawn.
        y: The targets. Without them, random ones are drawn if the step needs any.
        batch_size: The most rows to take. Drawn inputs have 32 by default.
        training: Whether to time the step of `fit`, or that of `predict`.
        recompute: As in `fuse`. `False` stands for what the model was fused with.
        verbose: 0 hides the progress bar.

    Raises:
        KernelsUnavailableError: If the kernels cannot run here.

    Example:
        >>> layers = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization()]
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
        >>> kf.benchmark(model, verbose=0).difference < 1e-2
        True
    """
    options = api.checked(model, (), (), recompute)
    training = arguments.flag("training", training)
    batch_size = None if batch_size is None else arguments.integer("batch_size", batch_size, 1)
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2. Received: verbose={verbose!r}')
    native.load()
    x, y, weights = batches.batch_of(model, x, y, batch_size)
    progress = keras.utils.Progbar(3 + measure.ROUNDS, verbose=1 if verbose == "auto" else verbose)

    def attempt(sides: tuple[str, ...]) -> BenchmarkResult:
        with native.kernels("native"), _restored(model):
            if training and not model.compiled:
                compile_stand_in(model)
            model.steps_per_execution = 1
            batch = batches.checked(model, x, y, weights, training)
            fused_with = api.options_of(model)
            api.switch(model, options.joined(fused_with) if fused_with else options)
            return _compare(model, batch, sides, progress)

    progress.update(0)
    try:
        return attempt(("stock", "fused"))
    except Exception as error:
        if not native.backend().out_of_memory(error):
            raise
    return attempt(("fused",))


def compile_stand_in(model: keras.Model) -> None:
    """Gives a model a loss that any output has, and steps too small to overflow it."""
    model.compile(keras.optimizers.SGD(1e-6), lambda _, output: ops.mean(ops.square(output)))


def _variables(model: keras.Model) -> list[Any]:
    """Returns all that a step may change: Keras's, and the backend's own that the model holds."""
    held = list(references.contents(preserving.state_of(model)))
    found = [x for x in held if isinstance(x, keras.Variable)] + measure.driver().variables_in(held)
    return list({id(x): x for x in found}.values())


@contextlib.contextmanager
def _restored(model: keras.Model) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for variable in [*_variables(model), *hooks.global_seeds()]:
            stack.callback(variable.assign, variable.numpy().copy())
        stack.enter_context(preserving.preserved(model))
        yield


def _switch(model: keras.Model) -> Callable[[str], None]:
    """Returns what makes a fused model stock or fused again, and keeps its plans."""
    held = (each for each, _ in kinds.nested_layers(model))
    calls = [call for layer in held if (call := api.installed(layer))]

    def switch(side: str) -> None:
        for call in calls:
            call.attach() if side == "fused" else call.remove()

    return switch


def _compare(
    model: keras.Model, batch: tuple[Any, ...], sides: tuple[str, ...], progress: Any
) -> BenchmarkResult:
    driver, switch, training = measure.driver(), _switch(model), len(batch) > 1
    stepper, steps = driver.Stepper(model, batch), {}

    def outputs(side: str, jit: bool) -> tuple[Any, bool]:
        switch(side)
        with _restored(model), driver.seeded() as unseeded:
            model.jit_compile = jit
            return _outputs(model, batch), bool(unseeded)

    found = {side: outputs(side, model.jit_compile) for side in sides}
    if model.jit_compile and any(draws for _, draws in found.values()):
        found = {side: outputs(side, False) for side in sides}  # since XLA ignores those seeds
    progress.update(1)
    for count, side in enumerate(sides, 2):
        switch(side)
        steps[side] = stepper.start()
        progress.update(count)
    held, peaks = [*batch, *_variables(model)], {}
    for side, step in steps.items():
        switch(side)
        peaks[side] = driver.peak_bytes(step, [x for x in tree.flatten(held) if x is not None])
    ms = measure.milliseconds(steps, switch, lambda done: progress.update(3 + done))
    compiler = "torch.compile" if native.is_eager_backend() else "XLA"
    setting = (
        f"{model.name}: {'training' if training else 'inference'} on a batch of "
        f"{len(tree.flatten(batch[0])[0])}, {compiler} {'on' if model.jit_compile else 'off'}"
    )
    difference = _distance(found["fused"][0], found["stock"][0]) if "stock" in sides else None
    return BenchmarkResult(
        ms.get("stock"), ms["fused"], peaks.get("stock"), peaks["fused"], difference, setting
    )


def _outputs(model: keras.Model, batch: tuple[Any, ...]) -> Any:
    """Those of a model with a step of its own are what that step logs or returns."""
    if batches.has_own_step(model, len(batch) > 1):
        step = measure.driver().Stepper(model, batch).start()
        return tree.map_structure(ops.convert_to_numpy, step())
    variables, training = model.variables, len(batch) > 1

    def forward(values: list[Any], x: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return model(x, training=training)

    run = forward if model.run_eagerly else measure.driver().compiled(forward, model.jit_compile)
    return tree.map_structure(ops.convert_to_numpy, run([v.value for v in variables], batch[0]))


def _distance(ours: Any, stock: Any) -> float:
    a, b = ([np.asarray(x, "float64") for x in tree.flatten(each)] for each in (ours, stock))
    error = math.hypot(*(np.linalg.norm(x - y) for x, y in zip(a, b, strict=True)))
    return error / (math.hypot(*map(np.linalg.norm, b)) or 1)
