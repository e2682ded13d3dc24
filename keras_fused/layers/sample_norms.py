"""The layers for layer, RMS and group norm."""

from typing import Any, ClassVar

import keras

from keras_fused import arguments
from keras_fused.layers.base import KINDS, ActivationSetting, FusedLayer, common_shape, is_pair
from keras_fused.native import Tensor
from keras_fused.ops import sample_norms


class _SampleNorm(FusedLayer):
    """It turns off Keras's casting of variables, because the kernels take float32 weights."""

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.epsilon = arguments.number("epsilon", epsilon, 0)

    def _add_vector(self, name: str, width: int, initializer: str) -> keras.Variable:
        given = {key.removeprefix(f"{name}_"): config for key, config in self._options}
        options = {"initializer": initializer} | {k: given[k] for k in KINDS if k in given}
        return self.add_weight((width,), name=name, autocast=False, **options)

    def _cast(self, x: Tensor) -> Tensor:
        return keras.ops.cast(x, self.compute_dtype)


class _Affine(_SampleNorm):
    """A norm with a gamma and a beta, of which either may be left out."""

    option_names = tuple(f"{weight}_{kind}" for kind in KINDS for weight in ("beta", "gamma"))
    saved: ClassVar[tuple[str, ...]] = ("epsilon", "center", "scale")

    def __init__(self, epsilon: float, center: bool, scale: bool, **kwargs: Any) -> None:
        super().__init__(epsilon, **kwargs)
        self.center, self.scale = arguments.flag("center", center), arguments.flag("scale", scale)

    def _add_weights(self, width: int) -> None:
        self.gamma = self._add_vector("gamma", width, "ones") if self.scale else None
        self.beta = self._add_vector("beta", width, "zeros") if self.center else None


class _OverRows(FusedLayer):
    """A norm over the last axis, which gives a pair for a pair."""

    takes_pair = True

    def compute_output_shape(self, input_shape: Any) -> Any:
        sample_norms.width_of(shape := common_shape(input_shape))
        return [shape, shape] if is_pair(input_shape) else shape

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = super().compute_mask(inputs, previous_mask)
        return [mask, mask] if isinstance(inputs, list | tuple) else mask


@keras.saving.register_keras_serializable("keras_fused")
class FusedLayerNorm(_OverRows, _Affine):
    """`LayerNormalization` on the last axis, in one pass each way.

    Called on `[x, residual]`, it returns `[norm(x + residual), x + residual]`.

    Args:
        epsilon: As in `LayerNormalization`, as are `center` and `scale`.
        **kwargs: Also its initializers, regularizers and constraints.

    Example:
        >>> x = keras.Input((10, 32))
        >>> y, total = kf.FusedLayerNorm()([keras.layers.Dense(32)(x), x])
    """

    def __init__(
        self, epsilon: float = 1e-3, center: bool = True, scale: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(epsilon, center, scale, **kwargs)

    def build(self, input_shape: Any) -> None:
        self._add_weights(sample_norms.width_of(common_shape(input_shape)))

    def call(self, inputs: Any) -> Any:
        weights = self.gamma, self.beta, self.epsilon
        if isinstance(inputs, list | tuple):
            return sample_norms.layer_norm(self._cast(inputs[0]), *weights, inputs[1])
        return self._cast(sample_norms.layer_norm(inputs, *weights))


@keras.saving.register_keras_serializable("keras_fused")
class FusedRMSNorm(_OverRows, _SampleNorm):
    """`RMSNormalization` on the last axis, in one pass each way.

    Called on `[x, residual]`, it returns `[norm(x + residual), x + residual]`.

    Args:
        epsilon: Is added to the mean square.
        **kwargs: Also `scale_initializer`, `scale_regularizer` and `scale_constraint`.

    Example:
        >>> kf.FusedRMSNorm()(keras.Input((10, 32))).shape
        (None, 10, 32)
    """

    option_names, saved = tuple(f"scale_{kind}" for kind in KINDS), ("epsilon",)

    def __init__(self, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(epsilon, **kwargs)

    def build(self, input_shape: Any) -> None:
        width = sample_norms.width_of(common_shape(input_shape))
        self.scale = self._add_vector("scale", width, "ones")

    def call(self, inputs: Any) -> Any:
        x, residual = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        return sample_norms.rms_norm(self._cast(x), self.scale, self.epsilon, residual)


@keras.saving.register_keras_serializable("keras_fused")
class FusedGroupNorm(_Affine):
    """`GroupNormalization` and then an activation, which costs no pass of its own.

    Args:
        groups: How many groups the channels make. -1 is instance norm, with one for each.
        axis: The channel axis. Any but the last costs a transpose each way.
        epsilon: As in `GroupNormalization`, as are `center` and `scale`.
        activation: As in `FusedConvBNReLUBlock`.
        **kwargs: Also `GroupNormalization`'s initializers, regularizers and constraints.

    Example:
        >>> kf.FusedGroupNorm(8, activation="silu")(keras.Input((16, 16, 64))).shape
        (None, 16, 16, 64)
    """

    saved = (*_Affine.saved, "groups", "axis")

    def __init__(
        self,
        groups: int = 32,
        axis: int = -1,
        epsilon: float = 1e-3,
        activation: Any = None,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, center, scale, **kwargs)
        self.groups, self.axis = sample_norms.group_count(groups), arguments.integer("axis", axis)
        self._activation = ActivationSetting(activation)

    def build(self, input_shape: arguments.Shape) -> None:
        shape = self.compute_output_shape(input_shape)
        self._add_weights(sample_norms.width_of(shape, self.axis))
        self.activation = self._build_activation(self._activation.value, shape)
        self.input_spec = keras.InputSpec(ndim=len(shape), axes={self.axis: shape[self.axis]})

    def call(self, inputs: Tensor) -> Tensor:
        settings = self.groups, self.axis, self.epsilon, self.activation
        return self._cast(sample_norms.group_norm(inputs, self.gamma, self.beta, *settings))

    def compute_output_shape(self, input_shape: arguments.Shape) -> arguments.Shape:
        sample_norms.groups_and_axis(shape := tuple(input_shape), self.groups, self.axis)
        return shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"activation": self._activation.config()}
