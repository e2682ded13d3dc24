"""Finds the batch that is about to run, which a traced step's shapes leave unknown."""

import sys
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.data.experimental.ops.distribute import compute_batch_size

_LOOPS = "keras.src.backend.tensorflow.trainer"
_CALLS = "tensorflow.python.eager.polymorphic_function.polymorphic_function"


def running_batch() -> int | None:
    """Returns one replica's rows, from Keras's loop, or else from the call that is being traced."""
    for variables in _callers(_LOOPS):
        if (iterator := variables.get("epoch_iterator")) and (
            n := _batch_of(iterator.data_adapter)
        ):
            return max(n // tf.distribute.get_strategy().num_replicas_in_sync, 1)
    given = tf.nest.flatten([variables.get("args") for variables in _callers(_CALLS)])
    arrays = (x for x in given if isinstance(x, tf.__internal__.EagerTensor | np.ndarray))
    return next((len(x) for x in arrays if x.ndim > 1), None)


def _callers(module: str) -> Iterator[dict[str, Any]]:
    """Yields the variables of a module's running functions. A strategy traces in other threads."""
    for frame in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        while frame:
            if frame.f_globals.get("__name__") == module:
                yield frame.f_locals
            frame = frame.f_back


def _batch_of(adapter: Any) -> int | None:
    """Takes no element from the data. Keras has kept a generator's first ones."""
    if adapter.batch_size:
        return int(adapter.batch_size)
    if first := getattr(adapter, "_first_batches", None):
        return int(keras.tree.flatten(first)[0].shape[0])
    if isinstance(dataset := getattr(adapter, "_dataset", None), tf.data.Dataset):
        with tf.init_scope():
            return max(int(compute_batch_size(dataset)), 0) or None
    size = getattr(getattr(adapter, "py_dataset", None), "batch_size", None)
    return size if isinstance(size, int) else None
