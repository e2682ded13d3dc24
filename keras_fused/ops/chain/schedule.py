"""The order in which the kernels compute a chain, forward and backward."""

import collections
import functools
from collections.abc import Callable, Sequence

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.chain import direct, folded
from keras_fused.ops.chain.convolutions import (
    Convolver,
    DepthwiseConvolver,
    FrameworkConvolver,
    MatrixConvolver,
    Pending,
    choose_convolver,
)
from keras_fused.ops.chain.direct import DirectRecord, Record, Unwound, Writer
from keras_fused.ops.chain.gradient import Backflow, Gradient
from keras_fused.ops.chain.units import LINEAR, Branch, Moments, Unit, Weights


def run(
    units: Sequence[Unit],
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
    trimmed: bool = False,
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]], list[Moments | None]]:
    """Returns the output, the backward pass, and each branch's moments.

    The backward pass returns the gradients of the inputs, then those of the weights that exist.
    `trimmed` says that the caller goes on to slice the output.
    """
    values, remaining = list(inputs), iter(weights)
    records: list[Record] = []
    moments: list[Moments | None] = []
    shortcut_sources = {unit.source for unit in units if unit.shortcut}
    for index, unit in enumerate(units):
        xs = [values[-1], values[unit.source]][: len(unit.branches)]
        own = [next(remaining) for _ in xs]
        convolutions = [branch.convolution for branch in unit.branches]
        convolvers = list(map(choose_convolver, convolutions, [w.kernel for w in own], xs))
        if index == len(units) - 1:
            writer = _last_writer(unit, trimmed)
        else:
            reader = (units[index + 1].main, weights[len(moments) + len(own)])
            loaded = len(values) not in shortcut_sources and _is_loaded(
                unit, convolvers[0], xs[0], *reader
            )
            writer = Writer.READER if loaded else Writer.KERNEL
        written = unit._replace(activation=LINEAR) if writer is Writer.READER else unit
        folds = folded.serves(written, convolvers, xs, own)
        previous = records[-1] if records and len(values) - 1 not in shortcut_sources else None
        if isinstance(previous, DirectRecord) and not folds:
            dense = len(records) == 1 and not units[0].main.convolution and not shortcut_sources
            # Before the framework's convolution, rebuilding an output costs one store. Before a
            # product it costs a pass more, which pays only for the wide inputs of a DenseNet.
            if dense or isinstance(convolvers[0], FrameworkConvolver):
                previous.drop_output()
        if folds:
            output, taken, record = folded.forward(written, convolvers, xs, own)
            output = Pending(output, None, unit.activation) if writer is Writer.READER else output
        else:
            output, taken, record = direct.forward(unit, convolvers, xs, own, writer)
        values.append(output)
        records.append(record)
        moments += taken
    return values[-1], functools.partial(_backward, units, inputs, weights, records), moments


def _is_loaded(
    unit: Unit, convolver: Convolver, x: Tensor, reader: Branch, weights: Weights
) -> bool:
    """Returns whether the next branch applies this unit's batch norm and activation as it loads."""
    if unit.shortcut or unit.raw or reader.convolution is None:
        return False
    if DepthwiseConvolver.serves(reader.convolution, weights.kernel.shape):
        return True
    projected = isinstance(convolver, DepthwiseConvolver) and unit.activation.is_rectifier
    return projected and MatrixConvolver.takes_pending(reader.convolution, weights, x)


def _last_writer(unit: Unit, trimmed: bool) -> Writer:
    """XLA merges it into a slice, or into the squeeze-and-excite after a smooth activation."""
    merges = trimmed or not unit.activation.is_rectifier
    return Writer.XLA if merges and native.against_xla() else Writer.KERNEL


def dconv_drelu_dbn(backflows: Sequence[Backflow], record: Record) -> tuple[list[Tensor], Unwound]:
    """Goes back through whatever reads a unit's output, then its activation and batch norms.

    This is `fused_dconv_drelu_dbn`, and the step of every chain's backward pass.

    Returns:
        The kernel gradient of each reader, and what is left to do in the unit.
    """
    with native.backend().name_scope("fused_dconv_drelu_dbn"):
        unwound = record.unwind(_total(backflows, record.like))
        return [backflow.to_kernel(unwound.output) for backflow in backflows], unwound


def _total(backflows: Sequence[Backflow], like: Tensor) -> Gradient:
    first, *others = (backflow.to_input(like) for backflow in backflows)
    return functools.reduce(lambda a, b: a.plus(b, like), others, first).whole(like)


def _backward(
    units: Sequence[Unit],
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
    records: Sequence[Record],
    upstream: Tensor,
) -> list[Tensor]:
    # For each value, the backflows of the branches that read it, by branch number. A main branch
    # comes first, as the one whose product is worth fusing.
    readers: dict[int, dict[int, Backflow]] = collections.defaultdict(dict)
    readers[len(inputs) + len(units) - 1][-1] = Backflow.through(upstream)
    kernel_grads: dict[int, Tensor] = {}
    norm_grads: list[Weights] = []
    for index, unit in reversed(list(enumerate(units))):
        value = len(inputs) + index
        numbers, backflows = zip(*sorted(readers.pop(value).items()), strict=True)
        found, unwound = dconv_drelu_dbn(backflows, records[index])
        kernel_grads.update(zip(numbers, found, strict=True))
        norm_grads[:0] = unwound.gradients
        first = len(weights) - len(norm_grads)
        for offset, backflow in enumerate(unwound.backflows):
            readers[unit.source if offset else value - 1][first + offset] = backflow

    grads = []
    for value, x in enumerate(inputs):
        pending = dict(sorted(readers[value].items()))
        kernel_grads.update({number: each.to_kernel(x) for number, each in pending.items()})
        grads.append(_total(list(pending.values()), x).gated() if pending else ops.zeros_like(x))
    for number, (own, found_norm) in enumerate(zip(weights, norm_grads, strict=True)):
        complete = found_norm._replace(kernel=kernel_grads[number])
        grads += [grad for w, grad in zip(own, complete, strict=True) if w is not None]
    return grads
