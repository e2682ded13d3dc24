"""The converters of batch, group, layer and RMS norm."""

import numbers
from typing import Any

import keras

from keras_fused.frontend import stock
from keras_fused.frontend.converters.table import Use, converter, is_plain_tensor, refuse
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.runtime import Computation


@converter("BatchNormalization", "axis momentum epsilon center scale synchronized renorm_momentum")
def _batch_norm(c: Computation, use: Use) -> Value:
    axis = use.op.axis % len(use.x.shape)
    if not all(isinstance(x, numbers.Real) for x in (use.op.momentum, use.op.epsilon)):
        refuse("its momentum or epsilon is not a number")
    if use.x.shape[axis] is None:
        refuse("its number of channels is unknown")
    return stock.normalize(c, use.op, use.x, axis, use.training)


@converter("GroupNormalization", "groups axis epsilon center scale")
def _group_norm(c: Computation, use: Use) -> Value:
    rank = len(use.x.shape)
    if use.op.axis not in (-1, 1, rank - 1) or rank < 2:
        refuse("its channels are neither first nor last")
    axis = use.op.axis % rank
    weights = stock.scale_and_offset(c, use.op, use.x, _width(use, axis))
    settings = {"axis": axis, "groups": use.op.groups, "epsilon": _epsilon(use)}
    return _narrowed(c, use, c.pointwise(nodes.GroupNorm, use.x, **weights, **settings))


@converter("LayerNormalization", "axis epsilon center scale")
def _layer_norm(c: Computation, use: Use) -> Value:
    if use.op.rms_scaling:
        refuse("it uses rms_scaling")
    return _narrowed(c, use, _over_rows(c, use, True, use.op.gamma, use.op.beta))


@converter("RMSNormalization", "axis epsilon")
def _rms_norm(c: Computation, use: Use) -> Value:
    return _over_rows(c, use, False, use.op.scale)


@converter("ops.LayerNorm ops.RMSNorm", "axis epsilon")
def _norm_op(c: Computation, use: Use) -> Value:
    if not all(each is None or is_plain_tensor(each) for each in use.constants):
        refuse("its weights are not tensors")
    return _over_rows(c, use, use.name == "ops.LayerNorm", *use.constants)


def _over_rows(c: Computation, use: Use, centers: bool, gamma: Any, beta: Any = None) -> Value:
    if keras.tree.flatten(use.op.axis) not in ([-1], [len(use.x.shape) - 1]) or not use.x.shape:
        refuse("it is over another axis than the last")
    shape = (_width(use, -1),)
    rows = [(*[1] * ones, *shape) for ones in range(len(use.x.shape))]
    if any(w is not None and tuple(w.shape) not in rows for w in (gamma, beta)):
        refuse("it may broadcast a weight")
    weights = {"gamma": c.weight("gamma", 1.0 if gamma is None else gamma, use.x, shape)}
    weights |= {} if beta is None else {"beta": c.weight("beta", beta, use.x, shape)}
    return c.pointwise(nodes.LayerNorm, use.x, epsilon=_epsilon(use), centers=centers, **weights)


def _width(use: Use, axis: int) -> int:
    return use.x.shape[axis] or refuse("its number of channels is unknown")


def _epsilon(use: Use) -> float:
    epsilon = keras.config.epsilon() if use.op.epsilon is None else use.op.epsilon
    return (
        float(epsilon) if isinstance(epsilon, numbers.Real) else refuse("its epsilon is no number")
    )


def _narrowed(c: Computation, use: Use, y: Value) -> Value:
    """These layers normalise their input as it is, and cast only the result."""
    dtype = use.op.compute_dtype
    if y.dtype != dtype and (y.dtype != "float32" or dtype == "float64"):
        refuse("its operands differ in dtype")
    return c.cast(y, dtype)
