"""What all layers share: the inputs that they take, and what they hand to their sublayers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from keras_fused.arguments import merged_shape
from keras_fused.frontend import dynamo, stock
from keras_fused.ir.settings import Shape
from keras_fused.native import Tensor

KINDS = ("initializer", "regularizer", "constraint")
KERNEL_OPTIONS = tuple(f"{weight}_{kind}" for kind in KINDS for weight in ("kernel", "bias"))
NORM_OPTIONS = tuple(f"{weight}_{kind}" for kind in KINDS for weight in ("beta", "gamma"))
NORM_OPTIONS += ("moving_mean_initializer", "moving_variance_initializer")


class FusedLayer(keras.layers.Layer):
    """The base of every layer here. It keeps shapes and masks unless a subclass says otherwise.

    Attributes:
        takes_pair: Whether it may be called on a list of two tensors.
        saved: The attributes that are in its config.
        option_names: The initializers, regularizers and constraints that it takes. They are kept
            as configs, since an initializer object would give every sublayer the same values.
    """

    takes_pair: ClassVar[bool] = False
    saved: ClassVar[tuple[str, ...]] = ()
    option_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **kwargs: Any) -> None:
        given = [(name, kwargs.pop(name, None)) for name in self.option_names]
        super().__init__(**kwargs)
        self._options = tuple((name, _config_of(name, v)) for name, v in given if v is not None)
        dynamo.register(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch calls this in the place of `call`."""
        if dynamo.is_dynamo() and dynamo.can_call(self):
            return dynamo.call_layer(self, args, kwargs)
        return super().forward(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs: Any = args[0] if args else kwargs.get("inputs")
        entries = inputs if isinstance(inputs, list | tuple) else ()
        is_list = any(x is None or hasattr(x, "shape") for x in entries)
        is_fine = not is_list or (self.takes_pair and len(entries) == 2)
        if not is_fine or any(x is None or isinstance(x, dict) for x in [inputs, *entries]):
            shapes = keras.tree.map_structure(lambda x: getattr(x, "shape", x), inputs)
            raise ValueError(
                f"`{self.name}`, a `{type(self).__name__}`, takes one tensor"
                f"{' or a list of two' * self.takes_pair}. Received: inputs={shapes}"
            )
        return super().__call__(*args, **kwargs)

    def _for_sublayer(self, name: str, options: Sequence[str] = ()) -> dict[str, Any]:
        """Returns some options, and the arguments that Keras does not hand down by itself."""
        own = {key: config for key, config in self._options if key in options}
        return own | {"name": name, "dtype": self.dtype_policy, "trainable": self.trainable}

    def _build_activation(self, activation: Any, shape: Shape) -> Any:
        """Returns a copy of any but a basic activation layer, so that each use has its own weights.

        Saved files have a place for each copy.
        """
        known = stock.known_activation(activation)
        if not isinstance(activation, keras.layers.Layer) or (known and known.is_basic):
            return activation
        name = f"{activation.name}_{len(self.weights)}"
        copy = type(activation).from_config(activation.get_config() | self._for_sublayer(name))
        copy(keras.KerasTensor(shape, self.compute_dtype))
        return copy

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return input_shape

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor:
        """That of a pair is the one that `keras.layers.Add` gives."""
        if not isinstance(previous_mask, list | tuple):
            return previous_mask
        return None if any(m is None for m in previous_mask) else ops.logical_or(*previous_mask)

    def get_config(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in self.saved}
        return super().get_config() | saved | dict(self._options)


class ActivationSetting:
    """An activation argument, out of Keras's sight: a layer given as one is only a template."""

    def __init__(self, activation: Any) -> None:
        try:
            self.value = keras.activations.get(activation)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Unknown activation. Received: activation={activation!r}") from error

    def config(self) -> Any:
        return keras.activations.serialize(self.value)


def is_pair(input_shape: Any) -> bool:
    """Returns whether this is a list of shapes."""
    return bool(input_shape) and isinstance(input_shape[0], list | tuple)


def common_shape(input_shape: Any) -> Shape:
    """Returns the shape of one input, or of two that must be equal."""
    if not is_pair(input_shape):
        return tuple(input_shape)
    if len(input_shape) != 2:
        raise ValueError(f"Expected one input or a list of two. Received: shapes {input_shape}")
    return merged_shape("inputs[1]", input_shape[1], input_shape[0])


def _config_of(name: str, value: Any) -> Any:
    module = getattr(keras, f"{name.rpartition('_')[2]}s")
    return module.serialize(module.get(value))
