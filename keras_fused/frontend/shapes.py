"""The forms of tensors, and calls that give those without computing anything."""

from collections.abc import Callable
from typing import Any

import keras
from keras import KerasTensor, ops, tree

from keras_fused.native import Tensor


def is_dense(x: Any) -> bool:
    """Returns whether this is a tensor of the backend, neither sparse nor of unknown rank."""
    if isinstance(x, keras.Variable) or not ops.is_tensor(x):
        return False
    is_special = type(x).__name__ in ("SparseTensor", "RaggedTensor", "IndexedSlices", "BCOO")
    return not (is_special or hasattr(x, "assign")) and getattr(x.shape, "rank", 0) is not None


def tensors_in(structure: Any) -> list[Tensor]:
    return list(filter(is_dense, tree.flatten(structure)))


def is_symbolic(args: Any, kwargs: Any) -> bool:
    """Returns whether a call has any `KerasTensor`. Flattening is slow, and seldom needed."""
    given = [*args, *kwargs.values()]
    nested = [x for x in given if not (isinstance(x, bool | None) or ops.is_tensor(x))]
    return any(isinstance(x, KerasTensor) for x in (tree.flatten(nested) if nested else ()))


def spec_of(x: Any) -> Any:
    """Returns a `KerasTensor` for a tensor, and anything else as it is."""
    if isinstance(x, keras.Variable) or not ops.is_tensor(x):
        return x
    sizes = x.shape if getattr(x.shape, "rank", 0) is not None else ()
    shape = tuple(size if isinstance(size, int) else None for size in sizes)
    return KerasTensor(shape, keras.backend.standardize_dtype(x.dtype), name="x")


def abstractly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Traces a function by itself, with no change to any variable. Returns its outputs' specs."""
    structure = tree.map_structure(spec_of, (args, kwargs))
    leaves, outputs, errors = tree.flatten(structure), [], []

    def run(*tensors: Any) -> Any:
        given = iter(tensors)
        flat = [next(given) if isinstance(x, KerasTensor) else x for x in leaves]
        args, kwargs = tree.pack_sequence_as(structure, flat)
        try:
            outputs.append(tree.map_structure(spec_of, function(*args, **kwargs)))
        except Exception as error:
            errors.append(error)  # which Keras would blame on the operation
        return ()

    op = keras.Operation(name="abstract")
    op.call = run
    op.compute_output_spec(*(x for x in leaves if isinstance(x, KerasTensor)))
    if errors:
        raise errors[0]
    return outputs[0]
