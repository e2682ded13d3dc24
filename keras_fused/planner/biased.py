"""The biased route: a convolution with a bias and a rectifier, and no batch norm of its own.

Only the output is written and kept. It tells where the rectifier let the gradient pass.
"""

from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import LINEAR, Function
from keras_fused.planner.backflows import AnyGradient, Unwound
from keras_fused.planner.convolvers import Convolver
from keras_fused.planner.gathered import Gathered
from keras_fused.planner.norms import Normalizer
from keras_fused.planner.program import Program
from keras_fused.planner.sources import Source, bias_table, vector_for
from keras_fused.planner.units import Unit
from keras_fused.planner.windowed import WindowConvolver


def serves(unit: Unit) -> bool:
    return not (unit.main.norm or unit.shortcut or unit.pool or unit.is_raw) and unit.function.rises


def through_output(
    gradient: AnyGradient, output: Value, function: Function, totals: bool = False
) -> tuple[Value, Value | None]:
    """Takes a gradient back through the rectifier that gave `output`, and may sum the result."""
    program, total = gradient.program, vector_for(output)
    if isinstance(gradient, Gathered):
        found = gradient.rectified(output, function, totals)
        return found["grad_x"], found.get("grad_bias")
    if function == LINEAR:
        grad = gradient.gated()
        return grad, program.call("total", total, x=grad)
    results = {"gated": output.like(), "grad_beta": total}
    operands = {"x": output, "norm": bias_table(program, output), **function.attributes()}
    gradient = gradient.written() if gradient.halved else gradient
    gradient.call("NormalizeSums", results, **operands, want_gated=True)
    return results["gated"], total


class Biased:
    """The route. With `defers`, its readers can add a bias as they load."""

    def __init__(
        self,
        program: Program,
        function: Function,
        convolver: Convolver,
        normalizer: Normalizer,
        defers: bool,
    ) -> None:
        self.function, self.convolver, self.normalizer = function, convolver, normalizer
        y = convolver.y
        normalizer.prepare(y)
        self.result = Source(y, normalizer.table, function, pending=True)
        if isinstance(convolver, WindowConvolver):
            self.result = Source(
                convolver.normalize(norm=normalizer.table, **function.attributes())
            )
            return
        convolver.forward()
        if defers and function == LINEAR:
            return
        if program.target.xla:
            out = program.call("biased", y.like(), x=y, bias=normalizer.bias, function=function)
            self.result = Source(out)
        else:
            self.result = Source(self.result.written(program))

    @property
    def like(self) -> Value:
        return self.result.x

    def unwind(self, gradient: AnyGradient) -> Unwound:
        bias = self.normalizer.branch.bias
        grad, total = through_output(gradient, self.result.x, self.function, bool(bias))
        return Unwound(
            [self.convolver.backward(grad)], {bias.bias: total} if bias and total else {}
        )
