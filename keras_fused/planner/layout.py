"""Puts a chain's tensors in the form that the kernels take: channels last, and widths rounded up.

The matrix kernels need widths that are a multiple of 8, so ShuffleNetV2's 58 channels become 64.
A zero channel has zero weights, so it stays zero.
"""

from collections.abc import Sequence

from keras_fused.ir.graph import inputs_of
from keras_fused.ir.nodes import Value
from keras_fused.planner import windowed
from keras_fused.planner.links import Step
from keras_fused.planner.program import Passes, Program
from keras_fused.planner.schedule import Schedule
from keras_fused.planner.target import MULTIPLE, Target
from keras_fused.planner.units import Branch, Unit

_SMALLEST_EPSILON = 1e-12  # a zero channel's variance is zero


def lower(steps: Sequence[Step], program: Program) -> Passes:
    """Adds a chain's forward pass, between the changes of form that it needs."""
    (output,), units = steps[-1].outputs, [step for step in steps if isinstance(step, Unit)]
    # A global pool's output may have fewer axes.
    axis = -1 if steps[0].axis == len(steps[0].inputs[0].shape) - 1 else steps[0].axis
    inputs = inputs_of([node for step in steps for node in step.nodes])
    weights = [weight for unit in units for node in unit.nodes for weight in node.weights]
    widens = _widening_pays(units, program.target)
    norms = (branch.norm for unit in units for branch in unit.branches)
    variances = {norm.statistics[1] for norm in norms if norm and norm.statistics}

    def widened(x: Value, axes: int = 1) -> Value:
        shape = (*x.shape[:-axes], *map(_rounded, x.shape[-axes:])) if widens else x.shape
        return program.resized(x, shape, fill=int(x in variances))

    def inward(x: Value) -> Value:
        return widened(moved(program, x, axis, -1))

    def outward(x: Value, like: Value) -> Value:
        return moved(program, program.resized(x, (*x.shape[:-1], like.shape[axis])), -1, axis)

    values = {x: inward(x) for x in inputs} | {w: widened(w, min(len(w.shape), 2)) for w in weights}
    schedule = Schedule(program, steps, values, trimmed=widens)
    results = {x: program.resized(y, x.shape) for x, y in schedule.moments.items()}

    def backward(upstream: Value) -> dict[Value, Value]:
        found = schedule.backward({output: inward(upstream)})
        grads = {x: outward(found[x], x) for x in inputs}
        return grads | {w: program.resized(g, w.shape) for w, g in found.items() if w not in grads}

    return Passes(results | {output: outward(schedule.output, output)}, backward)


def moved(program: Program, x: Value, source: int, destination: int) -> Value:
    """Moves an axis, unless it is in its place."""
    order = list(range(len(x.shape)))
    order.insert(destination % len(x.shape), order.pop(source))
    if order == sorted(order):
        return x
    return program.call("transpose", x.like(tuple(x.shape[i] for i in order)), x=x, axes=order)


def _rounded(width: int | None) -> int | None:
    """Returns a width with its zero channels. The few channels of an image get none."""
    return width if not width or width < 2 * MULTIPLE else -(-width // MULTIPLE) * MULTIPLE


def _widening_pays(units: Sequence[Unit], target: Target) -> bool:
    """Returns whether widening is right, and gives our kernels a convolution more."""
    if any(unit.seed for unit in units):
        return False  # its slopes follow from each element's index
    gains = False
    for branch in (branch for unit in units for branch in unit.branches):
        if branch.norm and branch.measures and branch.norm.epsilon < _SMALLEST_EPSILON:
            return False
        if branch.conv:
            widths = branch.widths
            if branch.groups > 1 or (branch.conv.depthwise and widths[1] != 1):
                return False  # zero channels would move those of some group
            rounded = branch.conv.kernel.like((*branch.window.size, *map(_rounded, widths)))
            gains |= _is_ours(target, branch, rounded) and not _is_ours(
                target, branch, branch.conv.kernel
            )
    return gains


def _is_ours(target: Target, branch: Branch, kernel: Value) -> bool:
    if branch.is_pointwise:
        return target.multiplies(branch.source.dtype, *kernel.shape[-2:])
    return windowed.gains(target, branch, kernel.shape[-2] or 0, kernel, pending=False)
