"""The FusedBatchNormReLU layer."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.frontend import stock
from keras_fused.ir.nodes import Add
from keras_fused.layers.base import ActivationSetting, common_shape
from keras_fused.layers.norm_layer import NormLayer
from keras_fused.native import Tensor
from keras_fused.runtime import Computation, compute


@keras.saving.register_keras_serializable("keras_fused")
class FusedBatchNormReLU(NormLayer):
    """`BatchNormalization`, then `Add` when called on `[x, residual]`, then the activation.

    Args:
        axis: The channel axis. Any but the last costs a transpose each way.
        activation: As in `FusedConvBNReLUBlock`.
        momentum: As in `BatchNormalization`, as are `epsilon`, `center` and `scale`.
        synchronized: Takes the statistics over all replicas of a `tf.distribute` strategy.
        **kwargs: `BatchNormalization`'s initializers, regularizers and constraints, and the base
            layer's arguments.

    Attributes:
        norm: Once built, the stock layer that holds the weights.

    Example:
        >>> x = keras.Input((8, 8, 16))
        >>> kf.FusedBatchNormReLU()([keras.layers.Conv2D(16, 1)(x), x]).shape
        (None, 8, 8, 16)
    """

    takes_pair = True

    def __init__(
        self,
        axis: int = -1,
        activation: Any = "relu",
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        synchronized: bool = False,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(momentum, epsilon, center, scale, synchronized, **kwargs)
        self.axis = arguments.integer("axis", axis)
        self._activation = ActivationSetting(activation)

    def build(self, input_shape: Any) -> None:
        shape = self.compute_output_shape(input_shape)
        self.norm = self._build_norm(shape, "norm", self.axis)
        self.activation = self._build_activation(self._activation.value, shape)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Tensor:
        x, *residual = (keras.ops.cast(x, self.compute_dtype) for x in keras.tree.flatten(inputs))
        arguments.merged_shape("inputs", x.shape, self.norm.get_build_config()["input_shape"])
        if (mask := keras.tree.flatten(mask)[0]) is not None:
            # The kernels' statistics take every row.
            return self.activation(sum(residual, self.norm(x, training=training, mask=mask)))
        c = Computation()
        y = self._normalize(c, self.norm, c.tensor(x), self.axis, training)
        if residual:
            y = c.pointwise(Add, y, c.tensor(arguments.like("inputs[1]", residual[0], x)))
        return compute(c, stock.apply(c, self.activation, y))[0]

    def compute_output_shape(self, input_shape: Any) -> arguments.Shape:
        shape = common_shape(input_shape)
        arguments.axis_index(self.axis, shape)
        return shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis, "activation": self._activation.config()}
