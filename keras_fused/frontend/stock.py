"""Turns stock layers into nodes, from their weights and settings."""

import math
from typing import Any

import keras
from keras import layers

from keras_fused import native
from keras_fused.ir.nodes import Activation, Bias, Lora, Value
from keras_fused.ir.settings import LINEAR, RELU, Function, Window
from keras_fused.native import activations
from keras_fused.runtime import Computation

# JAX spells a leaky ReLU with `>=`, a SELU with `>`, and a clip with a minimum that splits a tie.
_IS_JAX = keras.backend.backend() == "jax"
_SELU = Function("selu", float(keras.backend.backend() == "tensorflow"))


def leaky(slope: Any) -> Function | None:
    """Returns what the kernels call the backend's leaky ReLU, or `None` if they lack it."""
    if keras.ops.is_tensor(slope):
        return None
    if _IS_JAX and slope == 0:
        return Function("mean_rrelu")  # whose output does not tell its slope, as a rectifier's does
    return Function(slope=float(slope), passes_zero=_IS_JAX and slope != 1)


def rectifier(slope: Any, ceiling: Any, threshold: Any) -> Function | None:
    """Returns the same for a `ReLU` with these settings."""
    if keras.ops.is_tensor(slope) or keras.ops.is_tensor(ceiling) or threshold != 0:
        return None
    if ceiling is None:
        return leaky(slope) if slope else RELU
    if slope != 0 or not ceiling > 0:
        return None
    if ceiling in (6, math.inf):
        return Function(ceiling=float(ceiling))
    return Function("clipped_relu", 0.5 if _IS_JAX else 1.0, float(ceiling))


# Those of `keras.activations` that the kernels know, by their names.
FUNCTIONS = {
    kind: Function(kind) for kind in activations.kinds() if hasattr(keras.activations, kind)
}
FUNCTIONS |= {
    "relu": RELU,
    "relu6": Function(ceiling=6.0),
    "elu": Function("elu", 1.0),
    "selu": _SELU,
}
_KNOWN_FUNCTIONS = {
    None: LINEAR,
    keras.activations.linear: LINEAR,
    keras.activations.leaky_relu: leaky(0.2),
    **{getattr(keras.activations, name): function for name, function in FUNCTIONS.items()},
}


def known_activation(activation: Any) -> Function | None:
    """Returns what the kernels call an activation function or layer, or `None` if they lack it."""
    if type(activation) is layers.Activation:
        return known_activation(activation.activation)
    if type(activation) is layers.LeakyReLU:
        return leaky(activation.negative_slope)
    if type(activation) is layers.ReLU:
        return rectifier(activation.negative_slope, activation.max_value, activation.threshold)
    return next((known for f, known in _KNOWN_FUNCTIONS.items() if f is activation), None)


def activate(c: Computation, function: Function, x: Value) -> Value:
    return x if function == LINEAR else c.pointwise(Activation, x, function=function)


def apply(c: Computation, activation: Any, x: Value) -> Value:
    """Adds any activation function or layer."""
    known = known_activation(activation)
    return activate(c, known, x) if known else c.apply(activation, x)


def convolve(c: Computation, layer: Any, x: Value, axis: int) -> Value:
    """Adds a convolution or a `Dense` layer of any kind and rank, but not its activation."""

    def add(name: str, x: Value, window: Window, depthwise: bool = False) -> Value:
        kernel = c.weight(name, getattr(layer, name), x)
        return c.conv(x, axis, kernel, window, depthwise, frozen=not layer.trainable)

    if isinstance(layer, layers.Dense):
        y = _adapted(c, layer, x, axis) if layer.lora_enabled else add("kernel", x, Window())
        has_bias = layer.bias is not None
    else:
        is_separable, has_bias = hasattr(layer, "pointwise_kernel"), layer.use_bias
        first = "depthwise_kernel" if is_separable else "kernel"
        size = tuple(getattr(layer, first).shape[:-2])
        window = Window.of(size, layer.strides, layer.padding, layer.dilation_rate)
        if layer.padding == "causal":
            window = window._replace(padding=((window.spans[0] - 1, 0),))
        window = window._replace(transposed=hasattr(layer, "output_padding"))
        y = add(first, x, window, hasattr(layer, "depth_multiplier"))
        if is_separable:
            y = add("pointwise_kernel", y, Window.of([1] * len(size), 1, "valid"))
    return c.pointwise(Bias, y, axis=axis, bias=c.weight("bias", layer.bias, y)) if has_bias else y


def _adapted(c: Computation, layer: Any, x: Value, axis: int) -> Value:
    """With LoRA, `layer.kernel` is a sum and not the variable."""
    kernel = c.weight("kernel", next(w for w in layer.weights if w.name == "kernel"), x)
    a, b = (c.weight(name, getattr(layer, name), x) for name in ("lora_kernel_a", "lora_kernel_b"))
    lora = Lora(a, b, float(layer.lora_alpha / layer.lora_rank))
    return c.conv(x, axis, kernel, Window(), lora=lora)


def normalize(c: Computation, layer: Any, x: Value, axis: int, training: Any) -> Value:
    """Adds a `BatchNormalization` layer."""
    settings: dict[str, Any] = {"epsilon": float(layer.epsilon)}
    settings |= scale_and_offset(c, layer, x, layer.moving_mean.shape[0])
    if not (training and layer.trainable):
        names = ("moving_mean", "moving_variance")
        statistics = tuple(c.weight(name, getattr(layer, name), x) for name in names)
        return c.norm(x, axis, "frozen", **settings, statistics=statistics).output
    synchronized = layer.synchronized and native.replica() is not None
    norm = c.norm(x, axis, "batch", **settings, synchronized=synchronized)
    c.moving[norm] = layer
    return norm.output


def scale_and_offset(c: Computation, layer: Any, x: Value, width: int | None) -> dict[str, Value]:
    """Returns a norm layer's gamma and beta, which are ones and zeros where it has none."""
    return {
        "gamma": c.weight("gamma", layer.gamma if layer.scale else 1.0, x, [width]),
        "beta": c.weight("beta", layer.beta if layer.center else 0.0, x, [width]),
    }
