"""The FusedConvBNReLUBlock layer."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.arguments import Shape, move_size
from keras_fused.frontend import stock
from keras_fused.ir.nodes import Add, Value
from keras_fused.ir.settings import Padding
from keras_fused.layers.base import ActivationSetting
from keras_fused.layers.chain_settings import ChainSettings, column
from keras_fused.layers.convolution_settings import ConvolutionSettings
from keras_fused.layers.norm_layer import ConvLayer
from keras_fused.native import Tensor
from keras_fused.runtime import Computation, compute


@keras.saving.register_keras_serializable("keras_fused")
class FusedConvBNReLUBlock(ConvLayer):
    """`Conv2D(use_bias=False)`, `BatchNormalization` and `ReLU`, or a chain of those.

    It has the stock layers' outputs, gradients, moving statistics and order of weights. The longer
    the chain, the more is fused: make a whole ResNet stage one block. An input of rank 3 or 5 gets
    `Conv1D` or `Conv3D`, and a tuple for one convolution has an entry for each spatial axis.

    Args:
        filters: An int, or a list that chains one convolution for each entry. Then a list given for
            any argument from `kernel_size` to `activation` has one entry for each convolution, and
            a tuple goes inside it. One value serves them all, except that one `strides` value
            serves only the first.
        kernel_size: As in `Conv2D`, as are `strides`, `dilation_rate`, `groups` and `use_bias`.
        padding: `"same"`, `"valid"`, in 1D `"causal"`, or zeros as `ZeroPadding2D` takes them: an
            int, or for each axis an int or a (before, after) pair.
        data_format: As in `ShuffleChannel`. Channels first costs a transpose each way.
        depthwise: Makes the convolution a `DepthwiseConv2D` with `filters` output channels. There
            is none in 3D.
        activation: `"relu"`, `"relu6"`, `"leaky_relu"`, `"silu"`, `"hard_silu"`, `None` and
            `LeakyReLU` or `ReLU` layers run in the kernels. So do `"gelu"`, `"elu"`, `"selu"`,
            `"mish"`, `"tanh"` and `"hard_sigmoid"`, unless after a shortcut. Others run unfused.
        shortcut: Adds the input before the last activation. Where the shape changes, the input goes
            through a 1x1 convolution and batch norm, whose weights follow the chain's.
        repeats: Stacks the block, with strides and projection in the first only.
        max_pool: `(size, stride)` ends with `MaxPooling2D(size, stride, "same")`. A third entry
            gives another padding.
        momentum: As in `BatchNormalization`, as are `epsilon`, `center` and `scale`.
        synchronized: Takes the statistics over all replicas of a `tf.distribute` strategy.
        exhaustive_search: Times every candidate kernel for each shape, and remembers the best.
        **kwargs: The initializers, regularizers and constraints of `Conv2D` and
            `BatchNormalization`, and the base layer's arguments.

    Attributes:
        convs: Once built, the stock convolution layers in order. Each can be frozen on its own.
        norms: The batch-norm layer after each.
        projection_conv: The shortcut's convolution, or `None`. `projection_norm` follows it.

    Example:
        >>> stage = kf.FusedConvBNReLUBlock([64, 64, 256], [1, 3, 1], shortcut=True, repeats=3)
        >>> stage(keras.Input((56, 56, 64))).shape
        (None, 56, 56, 256)
    """

    saved = (*ConvLayer.saved, "shortcut", "repeats")

    def __init__(
        self,
        filters: Any,
        kernel_size: Any = 3,
        strides: Any = 1,
        padding: Any = "same",
        data_format: str | None = None,
        dilation_rate: Any = 1,
        groups: Any = 1,
        depthwise: Any = False,
        use_bias: Any = False,
        activation: Any = "relu",
        shortcut: bool = False,
        repeats: int = 1,
        max_pool: Any = None,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        synchronized: bool = False,
        exhaustive_search: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = (kernel_size, strides, padding, dilation_rate, groups, depthwise, use_bias)
        chain = ChainSettings.checked(filters, *settings, max_pool=max_pool)
        norm = (momentum, epsilon, center, scale, synchronized)
        super().__init__(chain, data_format, exhaustive_search, *norm, **kwargs)
        given = [activation]
        if isinstance(filters, list | tuple):
            given = column("activation", activation, len(filters))
        self._templates = tuple(map(ActivationSetting, given))
        self.shortcut = arguments.flag("shortcut", shortcut)
        self.repeats = arguments.integer("repeats", repeats, 1)

    def build(self, input_shape: Shape) -> None:
        # A weights file names each layer by the attribute that holds it.
        self.convs: list[Any] = []
        self.norms: list[Any] = []
        self.activations: list[Any] = []
        self.projection_conv = self.projection_norm = None
        shape = first = self._accept(input_shape)
        projection, templates = self._chain.projection(), self._templates
        projects = self.shortcut and (max(projection.strides), projection.filters) != (1, shape[-1])
        convolutions = (each for r in range(self.repeats) for each in self._chain.block(r))
        for index, settings in enumerate(convolutions):
            self.convs.append(self._build_conv(settings, shape, f"conv_{index}"))
            shape = settings.output_shape(shape)
            self.norms.append(self._build_norm(shape, f"norm_{index}"))
            if projects and index == len(templates) - 1:
                self.projection_conv = self._build_conv(projection, first, "projection_conv")
                self.projection_norm = self._build_norm(shape, "projection_norm")
            template, own = templates[index % len(templates)], move_size(shape, -1, self._axis)
            self.activations.append(self._build_activation(template.value, own))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        c, chain = Computation(), self._chain.convolutions

        def branch(conv: Any, norm: Any, x: Value, padding: Padding) -> Value:
            y = self._convolve(c, conv, x, padding)
            return self._normalize(c, norm, y, self._axis, training)

        x = entering = c.tensor(keras.ops.cast(inputs, self.compute_dtype))
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = branch(conv, norm, x, chain[index % len(chain)].padding)
            ends_block = (index + 1) % len(chain) == 0
            if self.shortcut and ends_block:
                if self.projection_conv is not None and index < len(chain):
                    entering = branch(self.projection_conv, self.projection_norm, entering, "same")
                x = c.pointwise(Add, x, entering)
            x = stock.apply(c, self.activations[index], x)
            entering = x if ends_block else entering
        if pool := self._chain.pool_window():
            x = c.pool(x, self._axis % len(x.shape), pool)
        return compute(c, x, search=self.exhaustive_search, training=bool(training))[0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        chain, shape = self._chain.for_input(input_shape), move_size(input_shape, self._axis, -1)
        for repeat in range(self.repeats):
            entering = shape
            for settings in chain.block(repeat):
                shape = settings.output_shape(shape)
            added = entering if repeat else chain.projection().output_shape(entering)
            if self.shortcut and added != shape:
                raise ValueError(
                    f"The shortcut has shape {added} and the chain {shape}. Use a `padding` that "
                    f"keeps the size. Received: padding={[c.padding for c in chain.convolutions]}"
                )
        if pool := chain.pool_window():
            shape = pool.output_shape(shape, shape[-1])
        return move_size(shape, -1, self._axis)

    def get_config(self) -> dict[str, Any]:
        chain = self._saved_chain()
        columns = map(list, zip(*chain.convolutions, strict=True))
        pool = chain.pool_window()
        return {
            **super().get_config(),
            **dict(zip(ConvolutionSettings._fields, columns, strict=True)),
            "activation": [each.config() for each in self._templates],
            "max_pool": pool and pool[:3],
        }
