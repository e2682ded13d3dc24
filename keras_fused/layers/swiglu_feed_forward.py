"""The gated MLP of a transformer."""

from typing import Any

import keras
from keras import ops

from keras_fused import native
from keras_fused.arguments import Shape, flag, integer
from keras_fused.frontend import stock
from keras_fused.ir.nodes import Multiply
from keras_fused.ir.settings import GATES
from keras_fused.layers.base import KERNEL_OPTIONS, ActivationSetting, FusedLayer
from keras_fused.native import Tensor
from keras_fused.ops.swiglu import gated
from keras_fused.runtime import Computation, compute


@keras.saving.register_keras_serializable("keras_fused")
class SwiGLUFeedForward(FusedLayer):
    """Computes `down(activation(gate(x)) * up(x))`, and keeps no activated tensor for going back.

    `gate`, `up` and `down` are `Dense` layers, in the order that Llama checkpoints store them. They
    may use LoRA. If one is quantized, they run as they are.

    Args:
        hidden_dim: The width of `gate` and of `up`.
        output_dim: The width of `down`. The default is the input's.
        use_bias: Whether all three have a bias.
        activation: `"silu"`, `"gelu"` and `"relu"` are fused. Any other runs as it is.
        **kwargs: Also `Dense`'s initializers, regularizers and constraints of kernel and bias.

    Example:
        >>> layer = kf.SwiGLUFeedForward(96)
        >>> layer(keras.Input((10, 32))).shape, layer.gate.kernel.shape
        ((None, 10, 32), TensorShape([32, 96]))
    """

    saved = ("hidden_dim", "output_dim", "use_bias")
    option_names = KERNEL_OPTIONS

    def __init__(
        self,
        hidden_dim: int,
        output_dim: int | None = None,
        use_bias: bool = False,
        activation: Any = "silu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.hidden_dim = integer("hidden_dim", hidden_dim, 1)
        self.output_dim = output_dim if output_dim is None else integer("output_dim", output_dim, 1)
        self.use_bias = flag("use_bias", use_bias)
        self._activation = ActivationSetting(activation)

    def build(self, input_shape: Shape) -> None:
        def dense(name: str, width: int | None, units: int | None) -> keras.layers.Dense:
            options = self._for_sublayer(name, KERNEL_OPTIONS)
            layer = keras.layers.Dense(units, use_bias=self.use_bias, **options)
            layer.build((*input_shape[:-1], width))
            return layer

        output_dim = self.compute_output_shape(input_shape)[-1]
        self.gate = dense("gate", input_shape[-1], self.hidden_dim)
        self.up = dense("up", input_shape[-1], self.hidden_dim)
        self.down = dense("down", self.hidden_dim, output_dim)
        hidden = (*input_shape[:-1], self.hidden_dim)
        self.activation = self._build_activation(self._activation.value, hidden)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def call(self, inputs: Tensor) -> Tensor:
        parts = (self.gate, self.up, self.down)
        if (function := stock.known_activation(self.activation)) not in GATES:
            return self.down(self.activation(self.gate(inputs)) * self.up(inputs))
        plain = not any(each.quantization_mode for each in parts)
        alike = all(each.compute_dtype == self.compute_dtype for each in parts)
        if not (plain and alike and native.enabled(inputs)):
            return self.down(gated(self.gate(inputs), self.up(inputs), -1, function))
        c, axis = Computation(), len(inputs.shape) - 1
        x = c.tensor(ops.cast(inputs, self.compute_dtype))
        gate, up = (stock.convolve(c, layer, x, axis) for layer in parts[:2])
        product = c.pointwise(Multiply, stock.activate(c, function, gate), up)
        return compute(c, stock.convolve(c, self.down, product, axis))[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 2 or not input_shape[-1]:
            shape = tuple(input_shape)
            raise ValueError(f"The input needs a batch axis and a known width. Received: {shape}")
        return (*input_shape[:-1], self.output_dim or input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"activation": self._activation.config()}
