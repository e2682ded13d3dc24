"""One batch for a user's model: from their data, or drawn at random."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_fused.frontend.shapes import abstractly
from keras_fused.frontend.survey import sample_of

DEFAULT_BATCH = 32


def batch_of(model: keras.Model, x: Any, y: Any, batch_size: int | None) -> tuple[Any, Any, Any]:
    """Returns the inputs, the targets and the sample weights, on the device."""
    weights = None
    if x is None:
        x = random_inputs(model, batch_size)
    elif not all(hasattr(each, "shape") for each in tree.flatten(x) if each is not None):
        if y is not None:
            raise ValueError("A dataset gives its own targets, so `y` must be None. Received one.")
        x, y, weights = keras.utils.unpack_x_y_sample_weight(_first_batch(x))

    def on_device(array: Any) -> Any:
        if array is None:
            return None
        array = np.asarray(array[:batch_size])
        return ops.convert_to_tensor(array, keras.config.floatx() if array.dtype == float else None)

    batch = tree.map_structure(on_device, (x, y, weights))
    rows = {len(each) for each in tree.flatten(batch) if each is not None}
    if len(rows) != 1 or 0 in rows:
        raise ValueError(
            f"All the data must have the same rows, and some. Received: {sorted(rows)}"
        )
    return batch[0], batch[1], batch[2]


def _first_batch(dataset: Any) -> Any:
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset[0]
    is_dataset = hasattr(dataset, "__iter__") and not isinstance(dataset, str | list | tuple | dict)
    if not is_dataset or (batch := next(iter(dataset), None)) is None:
        raise ValueError(f"`x` must be arrays, or a dataset with a batch. Received: x={dataset!r}")
    return tuple(batch) if isinstance(batch, list) else batch


def random_inputs(model: keras.Model, batch_size: int | None, side: int | None = None) -> Any:
    """Draws inputs of the model's shapes. `side` stands for any unknown size but the batch."""
    sample, rng = sample_of(model, training=True), np.random.default_rng(0)
    if sample is None:
        raise ValueError(f"`{model.name}` does not know its input shapes. Pass a batch as `x`.")

    def draw(spec: Any) -> np.ndarray:
        fixed = spec.shape[0] if hasattr(model, "outputs") else None
        shape: Any = (batch_size or fixed or DEFAULT_BATCH, *(n or side for n in spec.shape[1:]))
        if None in shape or spec.dtype == "string":
            raise ValueError(
                f"`{model.name}` has an input of shape {spec.shape} and dtype {spec.dtype}, which "
                "cannot be drawn. Pass a batch as `x`."
            )
        if "float" in spec.dtype:
            return rng.normal(size=shape).astype(spec.dtype)
        return np.ones(shape, spec.dtype)  # a valid token, which masks nothing

    return tree.map_structure(draw, [*sample.args, *sample.kwargs.values()][0])


def random_targets(model: keras.Model, x: Any) -> Any:
    """Draws a target for each output, in the form that its loss takes."""
    outputs, rng = abstractly(model, (x,), {}), np.random.default_rng(1)
    specs, losses = tree.flatten(outputs), tree.flatten(model.loss)

    def draw(spec: Any, loss: Any) -> Any:
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        if "sparse" in name.lower():
            return rng.integers(spec.shape[-1], size=spec.shape[:-1], dtype="int32")
        return rng.uniform(size=spec.shape).astype(keras.config.floatx())

    drawn = map(draw, specs, losses if len(losses) == len(specs) else losses[:1] * len(specs))
    return tree.pack_sequence_as(outputs, [ops.convert_to_tensor(each) for each in drawn])
