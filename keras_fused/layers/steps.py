"""Runs stock convolution and batch-norm layers as one chain, from their weights and settings."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers, ops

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


def known_activation(activation: Any) -> Activation | None:
    """Returns what the kernels call an activation function or layer, or `None` if they lack it."""
    if type(activation) is layers.Activation:
        return known_activation(activation.activation)
    if type(activation) is layers.LeakyReLU:
        return Activation(slope=float(activation.negative_slope))
    if type(activation) is layers.ReLU and activation.threshold == 0:
        if activation.max_value is None:
            return Activation(slope=float(activation.negative_slope))
        if activation.max_value > 0 and activation.negative_slope == 0:
            return Activation(ceiling=float(activation.max_value))
    return next((known for f, known in _KNOWN_FUNCTIONS.items() if f is activation), None)


class Path(NamedTuple):
    """A convolution layer and the batch-norm layer after it. Either may be missing.

    `padding` stands for a `ZeroPadding2D` before a `"valid"` convolution.
    """

    conv: Any = None
    norm: Any = None
    padding: Padding = NO_PADDING

    def convolution(self, exhaustive_search: bool = False) -> Convolution | None:
        if self.conv is None:
            return None
        return Convolution(
            tuple(self.conv.strides),
            "same" if self.conv.padding == "same" else self.padding,
            tuple(self.conv.dilation_rate),
            isinstance(self.conv, layers.DepthwiseConv2D),
            exhaustive_search,
        )

    def weights(self, dtype: str, training: bool) -> Weights:
        conv, norm = self.conv, self.norm
        found = {} if conv is None else {"kernel": conv.kernel, "bias": conv.bias}
        if norm is not None:
            shape = norm.moving_mean.shape
            found["gamma"] = norm.gamma if norm.scale else ops.ones(shape, dtype)
            found["beta"] = norm.beta if norm.center else ops.zeros(shape, dtype)
            if not (training and norm.trainable):
                found |= {"mean": norm.moving_mean, "variance": norm.moving_variance}
        elif conv is not None and conv.use_bias:
            zeros, ones = ops.zeros(conv.bias.shape, dtype), ops.ones(conv.bias.shape, dtype)
            found |= {
                "bias": None,
                "gamma": ones,
                "beta": conv.bias,
                "mean": zeros,
                "variance": ones,
            }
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
    def fused_activation(self) -> Activation | None:
        if isinstance(self.activation, Activation):
            return self.activation
        return known_activation(self.activation)


def run_steps(
    steps: Sequence[Step],
    inputs: Sequence[Tensor],
    axis: int,
    training: bool,
    exhaustive_search: bool = False,
) -> Tensor:
    """Computes the steps on inputs with channels along `axis`, and updates moving statistics."""
    values = [arguments.move_axis(x, axis, -1) for x in inputs]
    if all(step.fused_activation for step in steps):
        return arguments.move_axis(_run(steps, values, training, exhaustive_search), -1, axis)
    for step in steps:
        activation = step.fused_activation
        alone = step._replace(activation=activation or LINEAR, source=0, pool=None)
        operands = [values[step.source], values[-1]] if step.shortcut else [values[-1]]
        out = _run([alone], operands, training, exhaustive_search)
        if callable(step.activation) and not activation:
            out = arguments.move_axis(step.activation(arguments.move_axis(out, -1, axis)), axis, -1)
        values.append(pool_apart(out, step.pool) if step.pool else out)
    return arguments.move_axis(values[-1], -1, axis)


def _run(
    steps: Sequence[Step], inputs: Sequence[Tensor], training: bool, exhaustive_search: bool
) -> Tensor:
    def branch(path: Path) -> Branch:
        return Branch(path.convolution(exhaustive_search), path.norm.epsilon if path.norm else 0.0)

    paths = [path for step in steps for path in step.paths]
    weights = [path.weights(arguments.wide_dtype(inputs[0]), training) for path in paths]
    units = [
        Unit(
            branch(step.main),
            step.fused_activation or LINEAR,
            step.shortcut and branch(step.shortcut),
            step.source,
            step.pool,
            raw=step.main.norm is None and not step.main.conv.use_bias,
        )
        for step in steps
    ]
    output, found = run_chain(units, inputs, weights)
    for path, moments in zip(paths, found, strict=True):
        if moments:
            variables = (path.norm.moving_mean, path.norm.moving_variance)
            for variable, value in zip(variables, moments, strict=True):
                variable.assign(moving_average(variable, value, path.norm.momentum, output))
    return output
