"""Plans for the call that is being made, or for the step that a report describes."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from keras import ops

from keras_fused import planner, runtime
from keras_fused.frontend import hooks
from keras_fused.frontend.options import Options
from keras_fused.ir.graph import Graph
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
        remarks: What holds for the model as a whole, and no plan shows.
    """

    target: planner.Target
    is_eager: bool
    paths: dict[int, str]
    plans: list[Plan] = dataclasses.field(default_factory=list)
    called: set[int] = dataclasses.field(default_factory=set)
    left: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    heads: dict[str, str | None] = dataclasses.field(default_factory=dict)
    remarks: set[str] = dataclasses.field(default_factory=set)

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


def _training(kwargs: dict[str, Any]) -> bool | None:
    training = kwargs.get("training", (hooks.context() or {}).get("training"))
    return None if training is None else bool(ops.is_tensor(training) or training)


def target_for(kwargs: dict[str, Any], inputs: Sequence[Tensor]) -> planner.Target:
    """Returns the target of a call with these keywords, in Keras's context as it is now."""
    training = bool(_training(kwargs))
    if run := dry_run.get():
        return dataclasses.replace(run.target, training=training)
    return runtime.current_target(training, inputs)


def may_recompute(kwargs: dict[str, Any], target: planner.Target) -> bool:
    """A loop of the user's may leave `training` out, but `predict` and `evaluate` set it."""
    return _training(kwargs) is not False and not target.lean


def plan(
    c: runtime.Computation, graph: Graph, target: planner.Target, options: Options | None
) -> Plan:
    """Plans a graph, and recomputes as any options ask."""
    budget = options and c.budget(graph, options.share)
    found = (planner.plan if dry_run.get() else runtime.plan_cache.plan)(graph, target, budget)
    is_number = options and not isinstance(options.recompute, bool)
    if options and is_number and found.share > options.share and options.reached is not None:
        options.reached.append(found.share)
        if len(options.reached) == 1:
            warnings.warn(
                f"recompute={options.recompute:g} cannot be reached. The least that this model "
                f"can keep for the backward pass is {found.share:.2f} of what it otherwise would.",
                stacklevel=2,
            )
    return found
