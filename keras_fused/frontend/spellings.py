"""What a call of a layer or an op computes, however it was spelled.

A spelling names every setting that it has accounted for. A call with any other setting, argument or
operand is not understood, and runs as it was written.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
from keras import layers, tree

from keras_fused.frontend import hooks, kinds, stock
from keras_fused.frontend.symbols import Symbol
from keras_fused.ir import nodes
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import Window
from keras_fused.runtime import Computation

_NO_FORM = nodes.Opaque.reason
# The arguments of `__init__` that matter only when weights are made, or outside `call`.
_WEIGHT_OPTIONS = ("_initializer", "_regularizer", "_constraint")
_HARMLESS = (*_WEIGHT_OPTIONS, "self", "kwargs", "name", "dtype", "seed")


class NotUnderstood(Exception):
    """The message says why a call must run as it was written."""


class Use(NamedTuple):
    """One call. `inputs` are as the layer casts them, and `shape()` is that of its output."""

    op: Any
    inputs: list[Value]
    training: bool
    shape: Callable[[], tuple[int | None, ...]]

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def axis(self) -> int:
        """That of the channels."""
        is_first = getattr(self.op, "data_format", None) == "channels_first"
        return 1 if is_first else len(self.x.shape) - 1


Spelling = Callable[[Computation, Use], Any]
_SPELLINGS: dict[str, tuple[Spelling, frozenset[str], int]] = {}


def _spelling(names: str, settings: str = "", operands: int = 1) -> Callable[[Spelling], Spelling]:
    """Registers classes by name, since those behind `keras.ops` are public by that alone."""

    def register(function: Spelling) -> Spelling:
        entry = function, frozenset(settings.split()), operands
        _SPELLINGS.update(dict.fromkeys(names.split(), entry))
        return function

    return register


def _refuse(reason: str = _NO_FORM) -> NoReturn:
    raise NotUnderstood(reason)


def _name_of(op: Any) -> str:
    if isinstance(op, keras.Operation):
        return type(op).__name__ if isinstance(op, keras.Layer) else f"ops.{type(op).__name__}"
    return f"operator.{op.__name__}"


def kind_of(op: Any) -> str:
    """Returns `Opaque.kind` for a call that is not understood."""
    if kinds.is_notable(op):
        return "norm" if isinstance(op, layers.BatchNormalization) else "notable"
    if isinstance(op, layers.Activation | layers.ELU | layers.PReLU | layers.ReLU):
        return "activation"
    return "product" if _name_of(op) in ("Multiply", "ops.Multiply", "operator.mul") else ""


def spell(c: Computation, op: Any, args: Any, kwargs: Any, training: Any, shape: Any) -> Any:
    """Adds the nodes of a call, and returns its value or a list of them.

    Raises:
        NotUnderstood: If there is anything about the call that the nodes would leave out.
    """
    if isinstance(op, keras.Operation) and (kinds.runs_user_code(op) or _is_overridden(op)):
        _refuse("it is not a stock layer")
    if _name_of(op) not in _SPELLINGS:
        _refuse()
    function, settings, count = _SPELLINGS[_name_of(op)]
    if isinstance(op, keras.Operation):
        _check_settings(op, settings)
    inputs = _operands(args, kwargs, count)
    if not isinstance(training, numbers.Integral | None):
        _refuse("its `training` is a tensor")
    if isinstance(op, keras.Layer):
        inputs = [c.cast(x, op.compute_dtype) if op.autocast else x for x in inputs]
    dtype = op.compute_dtype if isinstance(op, keras.Layer) else inputs[0].dtype
    if any(x.dtype != dtype for x in inputs):
        _refuse("its operands differ in dtype")
    return function(c, Use(op, inputs, bool(training), shape))


def _is_overridden(op: Any) -> bool:
    own = vars(op).keys() - hooks.bookkeeping()
    return any(inspect.isfunction(getattr(type(op), name, None)) for name in own)


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if not each.name.endswith(_HARMLESS)}


def _check_settings(op: Any, known: frozenset[str]) -> None:
    if isinstance(op, keras.Layer):
        if op.quantization_mode or getattr(op, "lora_enabled", False):
            _refuse("it is quantized" if op.quantization_mode else "it uses LoRA")
        if op.activity_regularizer is not None:
            _refuse("it has an activity regularizer")
        if hooks.is_rematerialized(op):
            _refuse("it is rematerialized")
        if op.compute_dtype not in nodes.FLOATS:
            _refuse(f"it computes in {op.compute_dtype}")
    for name, default in _defaults(op.__class__).items():
        value = getattr(op, name, default)
        if name not in known and value is not default and (value or None) != (default or None):
            _refuse(f"it uses {name}")


def _operands(args: Any, kwargs: Any, count: int) -> list[Value]:
    rest = {name: value for name, value in kwargs.items() if name != "training"}
    masked = any(each is not None for each in tree.flatten(rest.pop("mask", None)))
    given = [*args, *rest.values()]
    if count == 2 and len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0])
    if len(given) != count or not all(isinstance(x, Symbol) for x in given):
        _refuse("it has an operand more, or a constant one")
    if masked or any(x.special for x in given):
        _refuse("it is called with a mask")
    if not all(x.value.dtype in nodes.FLOATS for x in given):
        _refuse("an operand is not floating")
    return [x.value for x in given]


_WINDOW = "kernel_size strides padding data_format dilation_rate use_bias activation"


@_spelling("Conv1D Conv2D Conv3D", f"{_WINDOW} filters groups")
@_spelling("DepthwiseConv1D DepthwiseConv2D", f"{_WINDOW} depth_multiplier")
@_spelling("SeparableConv1D SeparableConv2D", f"{_WINDOW} filters depth_multiplier")
@_spelling("Dense", "units use_bias activation")
def _convolution(c: Computation, use: Use) -> Value:
    function = stock.known_activation(use.op.activation)
    if function is None or isinstance(use.op.activation, keras.Layer):
        _refuse("it has an activation of its own")
    if getattr(use.op, "padding", "") == "causal" and not isinstance(use.op, layers.Conv1D):
        _refuse("it uses padding")
    if use.x.shape[use.axis] is None:
        _refuse("its number of channels is unknown")
    return stock.activate(c, function, stock.convolve(c, use.op, use.x, use.axis))


@_spelling("Conv1DTranspose Conv2DTranspose Conv3DTranspose", f"{_WINDOW} filters")
def _transposed_convolution(c: Computation, use: Use) -> Value:
    if None in use.x.shape[1:]:
        _refuse("the size of its input is unknown")
    return _convolution(c, use)


@_spelling("BatchNormalization", "axis momentum epsilon center scale synchronized renorm_momentum")
def _batch_norm(c: Computation, use: Use) -> Value:
    axis = use.op.axis % len(use.x.shape)
    if not all(isinstance(x, numbers.Real) for x in (use.op.momentum, use.op.epsilon)):
        _refuse("its momentum or epsilon is not a number")
    if use.x.shape[axis] is None:
        _refuse("its number of channels is unknown")
    return stock.normalize(c, use.op, use.x, axis, use.training)


_ACTIVATION_OPS = {"Relu": "relu", "Relu6": "relu6", "Silu": "silu", "HardSilu": "hard_silu"}


@_spelling("Activation", "activation")
@_spelling("ReLU LeakyReLU ops.ReLU ops.LeakyRelu", "max_value negative_slope threshold")
@_spelling("ops.Relu ops.Relu6 ops.Silu ops.HardSilu")
def _activation(c: Computation, use: Use) -> Value:
    op = use.op
    if isinstance(op, keras.Layer):
        found = None if kinds.sublayers(op) else stock.known_activation(op)
    elif name := _ACTIVATION_OPS.get(type(op).__name__):
        found = stock.known_activation(keras.activations.get(name))
    else:
        ceiling, threshold = getattr(op, "max_value", None), getattr(op, "threshold", 0)
        found = stock.rectifier(op.negative_slope, ceiling, threshold)
    return stock.activate(c, found or _refuse("the kernels lack this activation"), use.x)


@_spelling("Add ops.Add operator.add Multiply ops.Multiply operator.mul", operands=2)
def _pairwise(c: Computation, use: Use) -> Value:
    if not use.x.shape or not c.same_shape(*use.inputs):
        _refuse("it may broadcast one operand")
    return c.pointwise(nodes.Multiply if kind_of(use.op) else nodes.Add, *use.inputs)


@_spelling("ZeroPadding1D ZeroPadding2D ZeroPadding3D", "padding data_format")
def _pad(c: Computation, use: Use) -> Value:
    pairs = [use.op.padding] if len(use.x.shape) == 3 else use.op.padding
    zeros = [(int(before), int(after)) for before, after in pairs]
    return c.pad(use.x, use.axis, zeros)


@_spelling("MaxPooling2D", "pool_size strides padding data_format")
def _pool(c: Computation, use: Use) -> Value:
    return c.pool(use.x, use.axis, Window.of(use.op.pool_size, use.op.strides, use.op.padding))


@_spelling("Identity")
@_spelling("Dropout SpatialDropout1D SpatialDropout2D", "rate noise_shape data_format")
def _idle(c: Computation, use: Use) -> Value:
    rate = getattr(use.op, "rate", 0)
    is_zero = isinstance(rate, numbers.Real) and rate == 0
    return _refuse("it is an active dropout") if use.training and not is_zero else use.x


@_spelling("ops.Cast ops.ConvertToTensor")
def _cast(c: Computation, use: Use) -> Value:
    dtype = keras.backend.standardize_dtype(use.op.dtype or use.x.dtype)
    return c.cast(use.x, dtype) if dtype in nodes.FLOATS else _refuse()


@_spelling("Concatenate ops.Concatenate", "axis", operands=2)
def _concatenate(c: Computation, use: Use) -> Value:
    if not isinstance(use.op.axis, int) or len({len(x.shape) for x in use.inputs}) > 1:
        _refuse()
    axis = use.op.axis % len(use.x.shape)
    widths = [x.shape[axis] or _refuse() for x in use.inputs]
    y = c.resized(use.x, {axis: sum(widths)})
    return c.node(nodes.Concat, use.inputs, [y], axis=axis).output


@_spelling("ops.Split", "indices_or_sections axis")
def _split(c: Computation, use: Use) -> Sequence[Value]:
    count, axis = use.op.indices_or_sections, use.op.axis % len(use.x.shape)
    if not isinstance(count, int) or not (size := use.x.shape[axis]) or size % count:
        _refuse()
    parts = [c.resized(use.x, {axis: size // count}) for _ in range(count)]
    return list(c.node(nodes.Split, [use.x], parts, axis=axis).outputs)


@_spelling("Reshape ops.Reshape", "target_shape newshape")
def _reshape(c: Computation, use: Use) -> Value:
    before, after = use.x.shape, use.shape()
    sizes = [math.prod(size or 0 for size in shape[1:]) for shape in (before, after)]
    if not (before and after and sizes[0]) or sizes[0] != sizes[1]:
        _refuse()
    y = c.shaped([c.sizes(use.x)[0], *after[1:]], use.x.dtype)
    return c.node(nodes.Reshape, [use.x], [y]).output


@_spelling("Permute ops.Transpose ops.Swapaxes", "dims axes axis1 axis2")
def _transpose(c: Computation, use: Use) -> Value:
    op, order = use.op, list(range(len(use.x.shape)))
    if hasattr(op, "axis1"):
        order[op.axis1], order[op.axis2] = order[op.axis2], order[op.axis1]
    else:
        axes = (0, *op.dims) if hasattr(op, "dims") else op.axes or order[::-1]
        order = [order[i] for i in axes]
    y = c.shaped([c.sizes(use.x)[i] for i in order], use.x.dtype)
    return c.node(nodes.Transpose, [use.x], [y], order=tuple(order)).output


@_spelling("ShuffleChannel", "groups data_format")
def _shuffle(c: Computation, use: Use) -> Value:
    return c.pointwise(nodes.Shuffle, use.x, axis=use.axis, groups=use.op.groups)
