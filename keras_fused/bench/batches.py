"""One batch for a user's model: from their data, or drawn at random."""

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_fused import native
from keras_fused.bench import measure
from keras_fused.frontend import kinds
from keras_fused.frontend.shapes import abstractly, is_dense, spec_of
from keras_fused.frontend.survey import sample_of

DEFAULT_BATCH = 32


def batch_of(model: keras.Model, x: Any, y: Any, batch_size: int | None) -> tuple[Any, Any, Any]:
    """Returns the inputs, the targets and the sample weights, on the device."""
    weights, x, y = None, _as_array(x), _as_array(y)
    if x is None:
        x = random_inputs(model, batch_size)
    elif not all(hasattr(each, "shape") for each in tree.flatten(x) if each is not None):
        if y is not None:
            raise ValueError("A dataset gives its own targets, so `y` must be None. Received one.")
        x, y, weights = keras.utils.unpack_x_y_sample_weight(_first_batch(x))

    def on_device(array: Any) -> Any:
        if array is None:
            return None
        if ops.is_tensor(array) and not is_dense(array):
            return array if batch_size is None else array[:batch_size]
        array = np.asarray(array[:batch_size])
        return ops.convert_to_tensor(array, keras.config.floatx() if array.dtype == float else None)

    batch = tree.map_structure(on_device, (x, y, weights))
    rows = {each.shape[0] for each in tree.flatten(batch) if each is not None}
    if len(rows) != 1 or 0 in rows:
        raise ValueError(
            f"All the data must have the same rows, and some. Received: {sorted(rows)}"
        )
    return batch[0], batch[1], batch[2]


def _as_array(data: Any) -> Any:
    """A list of numbers, or of such lists, is one array and not a structure of many."""
    if isinstance(data, dict):
        return {name: _as_array(each) for name, each in data.items()}
    is_plain = isinstance(data, list) and data and all(map(np.isscalar, tree.flatten(data)))
    return np.array(data) if is_plain else data


def has_own_step(model: keras.Model, training: bool) -> bool:
    """Returns whether a step may do anything with a batch, and need not call the model on it."""
    name = "train_step" if training else "predict_step"
    return getattr(type(model), name) is not getattr(keras.Model, name)


def checked(model: keras.Model, x: Any, y: Any, weights: Any, training: bool) -> tuple[Any, ...]:
    """Returns a batch that a step takes, with random targets if it needs any and has none.

    It builds whatever such a step would.
    """

    def fails(data: str, error: Exception) -> ValueError:
        given = (x, y)[data == "y"]
        shapes = tree.map_structure(lambda each: tuple(np.shape(each)), given)
        return ValueError(
            f"`{data}` does not fit `{model.name}`. Received: {data} of shape {shapes}"
        )

    if has_own_step(model, training):
        batch = (x, y, weights) if training else (x,)
        try:
            measure.driver().Stepper(model, batch).start()
        except Exception as error:
            if native.backend().out_of_memory(error):
                return batch
            if not training or y is not None or type(model).call is keras.Model.call:
                raise fails("x", error) from error
        else:
            return batch
    try:
        if not all(layer.built for layer, _ in kinds.nested_layers(model)):
            model(tree.map_structure(spec_of, x))
        outputs = abstractly(model, (x,), {})
    except Exception as error:
        raise fails("x", error) from error
    if not training:
        return (x,)
    if y is None:
        return x, None if model.loss is None else random_targets(model, outputs), weights
    try:
        abstractly(lambda x, y, w: model.compute_loss(x, y, model(x), w), (x, y, weights), {})
    except Exception as error:
        if not has_own_step(model, training):
            raise fails("y", error) from error
    return x, y, weights


def _first_batch(dataset: Any) -> Any:
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset[0]
    is_dataset = hasattr(dataset, "__iter__") and not isinstance(dataset, str | list | tuple | dict)
    if not is_dataset or (batch := next(iter(dataset), None)) is None:
        raise ValueError(f"`x` must be arrays, or a dataset with a batch. Received: x={dataset!r}")
    return tuple(batch) if isinstance(batch, list) else batch


def random_inputs(model: keras.Model, batch_size: int | None, side: int | None = None) -> Any:
    """Draws inputs of the model's shapes. `side` stands for any unknown size but the batch."""
    rng, declares = np.random.default_rng(0), isinstance(model, keras.Function | keras.Sequential)
    sample = sample_of(model, remembered=not declares)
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

    return tree.map_structure(draw, [*sample[0], *sample[1].values()][0])


def random_targets(model: keras.Model, outputs: Any) -> Any:
    """Draws a target for each of some symbolic outputs, in the form that its loss takes."""
    specs, losses, rng = tree.flatten(outputs), model.loss, np.random.default_rng(1)
    if isinstance(losses, dict):
        names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", ())
        losses = [losses.get(name) for name in names] if len(names) == len(specs) else losses
    losses = tree.flatten(losses)

    def draw(spec: Any, loss: Any) -> Any:
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        if "sparse" in name.lower():
            return rng.integers(spec.shape[-1], size=spec.shape[:-1], dtype="int32")
        return rng.uniform(size=spec.shape).astype(keras.config.floatx())

    drawn = map(draw, specs, losses if len(losses) == len(specs) else losses[:1] * len(specs))
    return tree.pack_sequence_as(outputs, [ops.convert_to_tensor(each) for each in drawn])
