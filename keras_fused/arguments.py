"""Argument checks that the ops and layers share. Each error names the value."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras

from keras_fused import native
from keras_fused.ir.nodes import FLOATS
from keras_fused.ir.settings import Shape
from keras_fused.native import Tensor

Pair = tuple[int, int]

_DATA_FORMATS = ("channels_last", "channels_first", "NHWC", "NCHW")


def refusal(name: str, value: Any, wanted: str) -> ValueError:
    """Returns the error for an argument that is not what is wanted."""
    return ValueError(f"`{name}` must be {wanted}. Received: {name}={value!r}")


def dtype_of(tensor: Tensor) -> str:
    """Returns a tensor's dtype by its Keras name."""
    return keras.backend.standardize_dtype(tensor.dtype)


def wide_dtype(tensor: Tensor) -> str:
    """Returns the dtype that arithmetic on this tensor is done in."""
    return "float64" if dtype_of(tensor) == "float64" else "float32"


def widen(tensor: Tensor) -> Tensor:
    """Casts a tensor to its wide dtype."""
    return keras.ops.cast(tensor, wide_dtype(tensor))


def cast(value: Any, dtype: str | None = None) -> Tensor:
    """Converts numbers, an array or a tensor to a tensor. A variable is read."""
    if isinstance(value, keras.Variable):
        value = value.value
    if native.is_eager_backend() and native.backend().is_converted(value, dtype):
        return value
    tensor = keras.ops.convert_to_tensor(value, None if hasattr(value, "dtype") else dtype)
    if hasattr(tensor, "read_value"):  # `convert_to_tensor` hands back TensorFlow's variable
        tensor = tensor.value()
    return keras.ops.cast(tensor, dtype) if dtype else tensor


def floats(name: str, value: Any) -> Tensor:
    """Converts an argument to a floating tensor."""
    tensor = cast(value)
    if dtype_of(tensor) not in FLOATS:
        raise ValueError(f"`{name}` must have a dtype in {FLOATS}. Received: {dtype_of(tensor)}")
    return tensor


def shaped(name: str, value: Any, shape: Sequence[Any], dtype: str) -> Tensor:
    """Converts an argument to a tensor of this dtype, and checks its shape.

    A size may be `None` for any, or a scalar tensor, which is then compared at run time.
    """
    static = tuple(size if isinstance(size, int) else None for size in shape)
    if value is None:
        raise ValueError(f"`{name}` must be a tensor of shape {static}. Received: None")
    tensor = cast(value, dtype)
    merged_shape(name, tensor.shape, static)
    pairs = zip(shape, static, tensor.shape, strict=True)
    if any(wanted is not None and None in known for wanted, *known in pairs):
        return native.backend().with_shape(name, tensor, shape)
    return tensor


def like(name: str, value: Any, other: Tensor) -> Tensor:
    """Converts an argument to a tensor with the dtype and shape of another."""
    return shaped(name, value, keras.ops.shape(other), dtype_of(other))


def per_channel(name: str, value: Any, x: Tensor) -> Tensor:
    """Converts an argument to one wide number for each channel of a channels-last tensor."""
    return shaped(name, value, (x.shape[-1],), wide_dtype(x))


def merged_shape(name: str, found: Sequence[int | None], wanted: Sequence[int | None]) -> Shape:
    """Checks that two shapes agree, and returns all that they know."""
    pairs = list(zip(found, wanted, strict=False))
    if len(found) != len(wanted) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(f"`{name}` must have shape {tuple(wanted)}. Received: {tuple(found)}")
    return tuple(b if a is None else a for a, b in pairs)


def check_broadcast(name: str, found: Shape, whole: Shape) -> None:
    """Checks that a shape can broadcast to another."""
    pairs = zip(found[::-1], whole[::-1], strict=False)
    if len(found) > len(whole) or not all(b is None or a in (None, 1, b) for a, b in pairs):
        raise ValueError(f"`{name}` must broadcast to shape {whole}. Received: {found}")


def attention_shapes(query: Shape, key: Shape, value: Shape, **terms: Shape) -> None:
    """Checks the shapes of attention's operands, and those of its bias and mask."""
    for name, shape in {"query": query, "key": key, "value": value}.items():
        if len(shape) != 4 or not all(shape[2:]):
            raise ValueError(
                f"`{name}` must have shape (batch, length, heads, depth), with known heads and "
                f"depth of at least 1. Received: {shape}"
            )
    batch, keys, key_heads, _ = merged_shape("key", key, (query[0], None, None, query[3]))
    merged_shape("value", value, (batch, keys, key_heads, None))
    if (query[2] or 0) % (key_heads or 1):
        raise ValueError(
            f"The heads of `key` must divide those of `query`. Received: {key_heads} and {query[2]}"
        )
    for name, shape in terms.items():
        check_broadcast(name, shape, (batch, query[2], query[1], keys))


def is_integer(value: Any) -> bool:
    """Returns whether a value is an integer of Python or NumPy, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Checks an integer argument."""
    if not is_integer(value) or (minimum is not None and value < minimum):
        raise refusal(name, value, "an integer" + f" of at least {minimum}" * (minimum is not None))
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Checks a real argument, which is never NaN."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise refusal(name, value, f"a number in [{low}, {high}]")
    return float(value)


def finite(name: str, value: Any) -> float:
    """Checks a real argument that may not be infinite."""
    if not math.isfinite(number(name, value)):
        raise refusal(name, value, "a finite number")
    return float(value)


def soft_cap(value: Any) -> float:
    """Checks a soft cap, and returns zero for none."""
    if value is not None and not finite("soft_cap", value) > 0:
        raise refusal("soft_cap", value, "None or a positive number")
    return float(value or 0)


def flag(name: str, value: Any) -> bool:
    """Checks a boolean argument."""
    if isinstance(value, Sequence) or value not in (True, False):
        raise refusal(name, value, "True or False")
    return bool(value)


def pair(name: str, value: Any, minimum: int = 1) -> Pair:
    """Checks an integer or a (height, width) pair, and returns the pair."""
    both = value if isinstance(value, list | tuple) else (value, value)
    if len(both) != 2 or not all(is_integer(each) and each >= minimum for each in both):
        raise refusal(name, value, f"an integer of at least {minimum}, or a pair of them")
    return int(both[0]), int(both[1])


def axis_index(axis: Any, shape: Sequence[int | None]) -> int:
    """Checks an axis, and returns it counted from the front."""
    if not -len(shape) <= integer("axis", axis) < len(shape):
        raise ValueError(f"`axis` is out of range for shape {tuple(shape)}. Received: axis={axis}")
    return int(axis) % len(shape)


def standard_data_format(data_format: str | None) -> str:
    """Returns Keras's spelling of a data format. `None` follows Keras's setting."""
    if data_format is None:
        return keras.config.image_data_format()
    if not isinstance(data_format, str) or data_format not in _DATA_FORMATS:
        raise refusal("data_format", data_format, f"None or one of {_DATA_FORMATS}")
    return "channels_last" if data_format in ("channels_last", "NHWC") else "channels_first"


def channel_axis(data_format: str | None) -> int:
    """Returns the axis that holds the channels."""
    return -1 if standard_data_format(data_format) == "channels_last" else 1


def move_size(shape: Sequence[int | None], source: int, destination: int) -> Shape:
    """Returns the shape that moving an axis gives."""
    sizes = list(shape)
    axis_index(source, shape)
    moved = sizes.pop(source)
    sizes.insert(destination % len(shape), moved)
    return tuple(sizes)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """Moves an axis, or does nothing where it is in place or `x` is `None`."""
    if x is None or (source - destination) % len(x.shape) == 0:
        return x
    return keras.ops.transpose(x, move_size(range(len(x.shape)), source, destination))
