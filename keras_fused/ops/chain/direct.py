"""The direct route: each convolution's output is written, measured, and then normalised."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops.arguments import widen
from keras_fused.ops.chain import reference
from keras_fused.ops.chain.convolutions import Convolver, DepthwiseConvolver, Pending
from keras_fused.ops.chain.gradient import Backflow, Gradient
from keras_fused.ops.chain.norm import NormRows, frozen_table, moments_in, norm_gradients
from keras_fused.ops.chain.replicas import Share, synchronize
from keras_fused.ops.chain.units import (
    LINEAR,
    NO_PADDING,
    Activation,
    Moments,
    Pool,
    Unit,
    Weights,
    window_attributes,
)


class Writer(enum.Enum):
    """Who applies a unit's batch norm and activation."""

    KERNEL = enum.auto()
    READER = enum.auto()  # the convolution after it
    XLA = enum.auto()  # which merges it into whatever follows the chain


class Unwound(NamedTuple):
    """A unit's backward pass down to its convolutions, with one entry for each branch."""

    backflows: list[Backflow]
    gradients: list[Weights]
    output: Tensor  # the unit's forward output, kept or rebuilt


class Record(Protocol):
    """What a unit's forward pass leaves for its backward pass."""

    @property
    def like(self) -> Tensor:
        """A kept tensor with the shape of the unit's output."""

    def unwind(self, gradient: Gradient) -> Unwound:
        """Takes the output's gradient back through the pool, the activation and the batch norms."""


class Term(NamedTuple):
    """A branch after its convolution."""

    convolver: Convolver
    weights: Weights
    y: Tensor
    table: Tensor
    share: Share | None = None


def _floor(pool: Pool, y: Tensor, pooled: Tensor) -> Tensor:
    """Returns 0 for each window that holds padding, which the kernel skips, and otherwise -inf."""
    assert not isinstance(pool.padding, str)
    padded = []
    for i in (0, 1):
        starts = ops.arange(ops.shape(pooled)[1 + i]) * pool.strides[i] - pool.padding[i][0]
        padded.append((starts < 0) | (starts + pool.size[i] > ops.shape(y)[1 + i]))
    floor = ops.where(padded[0][:, None, None] | padded[1][:, None], 0.0, -math.inf)
    return ops.cast(floor, y.dtype)


def _operands(terms: Sequence[Term]) -> dict[str, Tensor]:
    shortcut = {"x2": terms[1].y, "norm2": terms[1].table} if len(terms) > 1 else {}
    return {"x": terms[0].y, "norm": terms[0].table, **shortcut}


@dataclasses.dataclass
class DirectRecord:
    """The record of a unit on the direct route. Without `output`, the backward pass rebuilds it."""

    terms: list[Term]
    activation: Activation
    output: Tensor = None
    pool: Pool | None = None
    winners: Tensor = None
    taps: Tensor = None
    floor: Tensor = None
    dropped: bool = False
    pending: bool = False  # its reader needs no output

    @property
    def like(self) -> Tensor:
        return self.terms[0].y if self.output is None else self.output

    def drop_output(self) -> None:
        """Leaves it to the pass that takes the sums to write the output again."""
        self.output, self.dropped = None, True

    def normalize(self) -> Tensor:
        """Computes the unit's output, before any pool."""
        return native.call("Normalize", **_operands(self.terms), **self.activation.attributes())

    def unwind(self, gradient: Gradient) -> Unwound:
        if gradient.sums:
            return self._through_norms(gradient.gated(), LINEAR, *gradient.sums)
        if self.floor is not None:
            grad = gradient.gated()
            gradient = Gradient.of(ops.where(self.output <= self.floor, ops.zeros_like(grad), grad))
        needs_own_pass = self.dropped or not self.activation.is_rectifier
        if gradient.halved or (gradient.is_product and needs_own_pass):
            gradient = Gradient.of(gradient.gated())
        # A plain gradient is cheaper to gate again than to write.
        plain = len(self.terms) == 1 and not self.pool and gradient.addend is None
        gates_twice = plain and not gradient.is_product and not self._merges(self.terms[0])
        rebuilds = self.output is None and not gradient.is_product
        sums = gradient.call(
            "NormalizeSums",
            **_operands(self.terms) | ({"x": self.winners} if self.pool else {}),
            **self.activation.attributes(),
            want_gated=not gates_twice,
            want_activated=rebuilds,
        )
        grad = gradient.source["grad"] if gates_twice else sums.gated
        remaining = self.activation if gates_twice else LINEAR
        unwound = self._through_norms(
            grad, remaining, sums.grad_gamma, sums.grad_beta, sums.grad_gamma2
        )
        if self.output is not None or self.pending:
            return unwound._replace(output=self.output)
        return unwound._replace(output=sums.activated if rebuilds else self.normalize())

    def _merges(self, term: Term) -> bool:
        """Whether the convolution's backward kernel also goes through the batch norm."""
        return isinstance(term.convolver, DepthwiseConvolver) and not self.pool

    def _through_norms(
        self,
        grad: Tensor,
        activation: Activation,
        grad_gamma: Tensor,
        grad_beta: Tensor,
        grad_gamma2: Tensor = None,
    ) -> Unwound:
        unwound = Unwound([], [], None)
        for term, gamma in zip(self.terms, (grad_gamma, grad_gamma2), strict=False):
            unwound.backflows.append(self._backflow(term, grad, activation, gamma, grad_beta))
            unwound.gradients.append(norm_gradients(term.table, term.weights, gamma, grad_beta))
        return unwound

    def _backflow(
        self,
        term: Term,
        grad: Tensor,
        activation: Activation,
        grad_gamma: Tensor,
        grad_beta: Tensor,
    ) -> Backflow:
        if term.table is None:
            return term.convolver.backward(grad)
        operands = {"norm": term.table}
        if term.share:
            grad_gamma, grad_beta = term.share.of_totals(grad_gamma, grad_beta)
        if term.weights.takes_moments:
            operands |= {"grad_gamma": grad_gamma, "grad_beta": grad_beta}
        if self._merges(term):
            assert isinstance(term.convolver, DepthwiseConvolver)
            y = term.y if term.weights.takes_moments else None
            return term.convolver.backward(grad, y=y, **operands)
        if self.pool:
            operands |= {"taps": self.taps, **window_attributes(*self.pool)}
            grad = native.call("NormalizePoolGrad", gated=grad, x=term.y, **operands)
        else:
            operands |= activation.attributes()
            grad = native.call("NormalizeGrad", grad=grad, x=term.y, **operands)
        return term.convolver.backward(grad)


class RawRecord(NamedTuple):
    """The record of a convolution alone."""

    convolver: Convolver
    weights: Weights
    like: Tensor

    def unwind(self, gradient: Gradient) -> Unwound:
        zeros = Weights(*(w if w is None else ops.zeros_like(w) for w in self.weights))
        return Unwound([self.convolver.backward(gradient.gated())], [zeros], self.like)


def forward(
    unit: Unit,
    convolvers: Sequence[Convolver],
    inputs: Sequence[Tensor],
    weights: Sequence[Weights],
    writer: Writer,
) -> tuple[Tensor | Pending, list[Moments | None], Record]:
    """Returns a unit's output, each branch's moments, and the record."""
    terms, moments = [], []
    for branch, convolver, x, w in zip(unit.branches, convolvers, inputs, weights, strict=True):
        share = None
        if w.takes_moments:
            y, table = convolver.measure(x, w, branch.epsilon)
            if branch.synchronized:
                table, share = synchronize(table, y, w, branch.epsilon)
        else:
            y, table = convolver.forward(x), frozen_table(w, branch.epsilon)
        terms.append(Term(convolver, w, y, table, share))
        moments.append(moments_in(table, w, share and share.rows))
    if unit.raw:
        return terms[0].y, moments, RawRecord(convolvers[0], weights[0], terms[0].y)
    record = DirectRecord(terms, unit.activation, pool=unit.pool, pending=writer is Writer.READER)
    if writer is Writer.READER:
        return Pending(terms[0].y, terms[0].table, unit.activation), moments, record
    if unit.pool:
        attributes = window_attributes(*unit.pool) | unit.activation.rectifier_attributes()
        pooled = native.call("NormalizePool", **_operands(terms), **attributes)
        record.output, record.winners, record.taps = pooled
        if unit.activation.slope and unit.pool.padding not in ("same", NO_PADDING):
            record.floor = _floor(unit.pool, terms[0].y, pooled.out)
            record.output = ops.where(pooled.out <= record.floor, record.floor, pooled.out)
    elif writer is Writer.XLA and not unit.shortcut:
        rows = NormRows(*ops.unstack(terms[0].table))
        z = (widen(terms[0].y) - rows.center) * rows.scale + rows.offset
        record.output = ops.cast(reference.activate(z, unit.activation), terms[0].y.dtype)
    else:
        record.output = record.normalize()
    return record.output, moments, record
