"""Runs stock convolution and batch-norm layers as one chain, from their weights and settings."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops import arguments
from keras_fused.ops.chain import pool_apart, run_chain
from keras_fused.ops.chain.units import (
    LINEAR,
    NO_PADDING,
    RELU,
    Activation,
    Branch,
    Convolution,
    Padding,
    Pool,
    Unit,
    Weights,
)
from keras_fused.ops.moving_average import moving_average

_KNOWN_FUNCTIONS = {
    keras.activations.linear: LINEAR,
    keras.activations.relu: RELU,
    keras.activations.relu6: Activation(ceiling=6.0),
    keras.activations.leaky_relu: Activation(slope=0.2),
    keras.activations.silu: Activation("silu"),
    keras.activations.hard_silu: Activation("hard_silu"),
}


def rectifier(
    slope: float, ceiling: float | None = None, threshold: float = 0
) -> Activation | None:
    """Returns what the kernels call a ReLU with these settings, or `None` if they lack it."""
    if threshold == 0 and ceiling is None:
        return Activation(slope=float(slope))
    if threshold == 0 and slope == 0 and ceiling and ceiling > 0:
        return Activation(ceiling=float(ceiling))
    return None


def known_activation(activation: Any) -> Activation | None:
    """Returns what the kernels call an activation function or layer, or `None` if they lack it."""
    if type(activation) is layers.Activation:
        return known_activation(activation.activation)
    if type(activation) is layers.LeakyReLU:
        return rectifier(activation.negative_slope)
    if type(activation) is layers.ReLU:
        return rectifier(activation.negative_slope, activation.max_value, activation.threshold)
    return next((known for f, known in _KNOWN_FUNCTIONS.items() if f is activation), None)


class Path(NamedTuple):
    """A convolution layer and the batch-norm layer after it. Either may be missing.

    `padding` stands for a `ZeroPadding2D` before a `"valid"` convolution. `training` is what the
    batch norm would be called with.
    """

    conv: Any = None
    norm: Any = None
    padding: Padding = NO_PADDING
    training: bool = False

    def convolution(self, exhaustive_search: bool = False) -> Convolution | None:
        if self.conv is None:
            return None
        return Convolution(
            tuple(self.conv.strides),
            "same" if self.conv.padding == "same" else self.padding,
            tuple(self.conv.dilation_rate),
            hasattr(self.conv, "depth_multiplier"),
            exhaustive_search,
        )

    def weights(self, dtype: str, raw: bool) -> Weights:
        """Unless it is `raw`, a convolution alone gets a frozen batch norm that adds its bias."""
        conv, norm = self.conv, self.norm
        found = {} if conv is None else {"kernel": conv.kernel, "bias": conv.bias}
        if norm is not None:
            shape = norm.moving_mean.shape
            found["gamma"] = norm.gamma if norm.scale else ops.ones(shape, dtype)
            found["beta"] = norm.beta if norm.center else ops.zeros(shape, dtype)
            if not (self.training and norm.trainable):
                found |= {"mean": norm.moving_mean, "variance": norm.moving_variance}
        elif conv is not None and not raw:
            zeros, ones = (fill(conv.kernel.shape[-1:], dtype) for fill in (ops.zeros, ops.ones))
            beta = zeros if conv.bias is None else conv.bias
            found |= {"bias": None, "gamma": ones, "beta": beta, "mean": zeros, "variance": ones}
        return Weights(**{k: arguments.cast(w, dtype) for k, w in found.items() if w is not None})


class Step(NamedTuple):
    """A `Unit` that is made of layers. Its activation is any function or layer."""

    main: Path
    activation: Callable[..., Tensor] | Activation = LINEAR
    shortcut: Path | None = None
    source: int = 0
    pool: Pool | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.main] if self.shortcut is None else [self.main, self.shortcut]

    @property
    def raw(self) -> bool:
        """Whether it is a convolution and nothing else."""
        plain = self.activation is LINEAR and not self.shortcut and not self.pool
        return plain and self.main.norm is None and self.main.conv.bias is None

    @property
    def fused_activation(self) -> Activation | None:
        if isinstance(self.activation, Activation):
            return self.activation
        return known_activation(self.activation)


def run_steps(
    steps: Sequence[Step],
    inputs: Sequence[Tensor],
    axis: int,
    exhaustive_search: bool = False,
) -> Tensor:
    """Computes the steps on inputs with channels along `axis`, and updates moving statistics."""
    values = [arguments.move_axis(x, axis, -1) for x in inputs]
    if all(step.fused_activation for step in steps):
        return arguments.move_axis(_run(steps, values, exhaustive_search), -1, axis)
    for step in steps:
        activation = step.fused_activation
        alone = step._replace(activation=activation or LINEAR, source=0, pool=None)
        operands = [values[step.source], values[-1]] if step.shortcut else [values[-1]]
        out = _run([alone], operands, exhaustive_search)
        if callable(step.activation) and not activation:
            out = arguments.move_axis(step.activation(arguments.move_axis(out, -1, axis)), axis, -1)
        values.append(pool_apart(out, step.pool) if step.pool else out)
    return arguments.move_axis(values[-1], -1, axis)


def _run(steps: Sequence[Step], inputs: Sequence[Tensor], exhaustive_search: bool) -> Tensor:
    def branch(path: Path) -> Branch:
        convolution, norm = path.convolution(exhaustive_search), path.norm
        if norm is None:
            return Branch(convolution)
        return Branch(convolution, norm.epsilon, norm.synchronized and native.replica() is not None)

    paths = [path for step in steps for path in step.paths]
    dtype = arguments.wide_dtype(inputs[0])
    weights = [path.weights(dtype, step.raw) for step in steps for path in step.paths]
    units = [
        Unit(
            branch(step.main),
            step.fused_activation or LINEAR,
            step.shortcut and branch(step.shortcut),
            step.source,
            step.pool,
            step.raw,
        )
        for step in steps
    ]
    output, found = run_chain(units, inputs, weights)
    for path, moments in zip(paths, found, strict=True):
        if moments:
            variables = (path.norm.moving_mean, path.norm.moving_variance)
            sizes = ops.shape(output) if moments.rows is None else [moments.rows]
            for variable, value in zip(variables, moments[:2], strict=True):
                variable.assign(moving_average(variable, value, path.norm.momentum, sizes))
    return output
