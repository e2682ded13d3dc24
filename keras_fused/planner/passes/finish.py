"""Gives each call of a fused graph what its kernel needs besides the ops that it computes."""

import dataclasses
from collections.abc import Container, Sequence

from keras_fused.ir.nodes import Value
from keras_fused.ir.ops import JointGraph, Op
from keras_fused.planner.emitter import Emitter
from keras_fused.planner.kernels import GEMMS, IMPLICIT_GEMMS
from keras_fused.planner.lowerings.batch_norm import identity
from keras_fused.planner.target import Target

# These read `x` through coefficients, also where no op asks for any.
_READ_A_VIEW = (
    "Activate",
    "Pool",
    "NormalizePool",
    "Squeeze",
    "ExciteSums",
    "Gather",
    "NormalizeSums",
    "ConvDgradSums",
)
_MATRIX_OPS = GEMMS - {"matmul"} | IMPLICIT_GEMMS | {"FoldStatistics", "Gemm"}


def finish(graph: JointGraph, target: Target) -> JointGraph:
    """Returns the calls as they are to run."""
    ops = [*graph.forward, *graph.backward]
    needed = {*graph.results.values(), *graph.gradients.values()}
    finisher = _Finisher(target, needed.union(*(op.operands.values() for op in ops)))
    return graph.replace(forward=finisher.run(graph.forward), backward=finisher.run(graph.backward))


class _Finisher(Emitter):
    def __init__(self, target: Target, needed: Container[Value]) -> None:
        super().__init__(target)
        self.needed = needed
        self.newer: dict[Value, Value] = {}

    def run(self, ops: Sequence[Op]) -> list[Op]:
        self.ops = []
        for op in ops:
            self.node = op.node
            op = op.reading({x: self._newest(x) for x in op.operands.values() if x in self.newer})
            self._call(op) if op.is_kernel else self.append(op)
        return self.ops

    def _newest(self, x: Value) -> Value:
        """A concatenation's tensor is read as it is by now, so that no earlier state is kept."""
        while x in self.newer:
            x = self.newer[x]
        return x

    def _call(self, op: Op) -> None:
        operands, settings = dict(op.operands), dict(op.settings)
        results = {name: x for name, x in op.results.items() if x in self.needed} or op.results
        is_matrix = any(each.name in _MATRIX_OPS for each in op.parts)
        if is_matrix:  # each GPU uses the best main loop that it has of these
            settings |= {"hopper": 90 in self.target.generations, "search": self.target.search}
            settings["turing"] = self.target.generations == {75}
        if op.name == "Gather" and "x" not in operands:
            operands.setdefault("like", operands.get("grad") or op.input)
        norm = (
            "norm" if op.name in _READ_A_VIEW else "x_norm" * (is_matrix and "factor" in operands)
        )
        if norm and norm not in operands:
            x = operands.get("x", op.output)
            operands[norm] = identity(self, len(settings.get("x_channels", ())) or x.width, x)
        if "into" in operands and "out" in op.results:
            self.newer[operands["into"]] = op.results["out"]
        self.append(dataclasses.replace(op, operands=operands, settings=settings, results=results))
