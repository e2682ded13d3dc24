"""Finds the shapes that a call gives, without computing it or leaving a mark."""

from collections.abc import Callable
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_fused.frontend.state import Unchanging
from keras_fused.frontend.symbols import spec_of


def abstractly(function: Callable[..., Any], args: Any, kwargs: Any, scope: Any = None) -> Any:
    """Calls a function on the backend's stand-ins for tensors, and returns its outputs' specs.

    Args:
        scope: The `StatelessScope` whose values of variables hold.
    """
    structure = tree.map_structure(spec_of, (args, kwargs))
    leaves = tree.flatten(structure)
    outputs = []

    def run(*tensors: Any) -> None:
        given = iter(tensors)
        flat = [next(given) if isinstance(x, KerasTensor) else x for x in leaves]
        args, kwargs = tree.pack_sequence_as(structure, flat)
        with Unchanging(source=scope):
            outputs.append(tree.map_structure(_spec_of_output, function(*args, **kwargs)))

    op = keras.Operation(name="abstract")
    op.call = run
    op.compute_output_spec(*(x for x in leaves if isinstance(x, KerasTensor)))
    return outputs[0]


def _spec_of_output(x: Any) -> Any:
    spec = spec_of(x.value if isinstance(x, keras.Variable) else x)
    if isinstance(spec, KerasTensor) and not is_dense(x):
        return KerasTensor(spec.shape, spec.dtype, sparse=True, name="x")
    return spec


def is_dense(tensor: Any) -> bool:
    return type(tensor).__name__ not in ("SparseTensor", "RaggedTensor", "IndexedSlices", "BCOO")
