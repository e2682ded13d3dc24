"""Describes this process to the planner."""

import keras

from keras_fused import native
from keras_fused.native import matrix
from keras_fused.planner import Target


def current_target(training: bool, compiling: bool | None = None, insist: bool = False) -> Target:
    """Returns the target of what is being called now, or of a call that XLA is `compiling`."""
    backend, gpu = native.backend(), bool(native.load().gpus)
    return Target(
        gpu=gpu,
        generations=matrix.generations(),
        xla=gpu and bool(backend.compiling() if compiling is None else compiling),
        onednn=not gpu and keras.backend.backend() == "tensorflow",
        tf32=backend.allows_tf32(),
        training=training,
        shards=backend.shards(),
        insist=insist,
    )
