"""Plans for the call that is being made, or for the step that a report describes."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from keras import ops

from keras_fused import planner, runtime
from keras_fused.frontend import hooks
from keras_fused.ir.plan import Plan
from keras_fused.native import Tensor


@dataclasses.dataclass
class DryRun:
    """While there is one, calls are planned for its target, and stock layers run.

    Attributes:
        is_eager: Whether the step that it stands for has no trace.
        paths: The path of each layer of the model, by its id.
        called: The ids of the layers that were called.
        left: Each layer that is in no graph, and why.
        heads: Each large head, and why its loss is not fused with it, if so.
    """

    target: planner.Target
    is_eager: bool
    paths: dict[int, str]
    plans: list[Plan] = dataclasses.field(default_factory=list)
    called: set[int] = dataclasses.field(default_factory=set)
    left: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    heads: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def path_of(self, layer: Any) -> str:
        return self.paths.get(id(layer), layer.name)


dry_run = contextvars.ContextVar[DryRun | None]("dry_run", default=None)


@contextlib.contextmanager
def dry(run: DryRun) -> Iterator[None]:
    token = dry_run.set(run)
    try:
        yield
    finally:
        dry_run.reset(token)


def target_for(kwargs: dict[str, Any], inputs: Sequence[Tensor]) -> planner.Target:
    """Returns the target of a call with these keywords, in Keras's context as it is now."""
    training = kwargs.get("training", (hooks.context() or {}).get("training"))
    training = bool(ops.is_tensor(training) or training)
    if run := dry_run.get():
        return dataclasses.replace(run.target, training=training)
    return runtime.current_target(training, inputs)
