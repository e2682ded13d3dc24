"""Checks that a Keras newer than the tested ones still behaves as `fuse` expects."""

import functools
import re
import warnings
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_fused import native, planner
from keras_fused.frontend.fused_call import install
from keras_fused.frontend.options import Options
from keras_fused.frontend.survey import survey

NEWEST_TESTED = (3, 16)


@functools.cache
def is_as_expected() -> bool:
    """Warns once if it is not."""
    release = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    if release <= NEWEST_TESTED or not native.enabled():
        return True
    try:
        _compare()
    except Exception as error:
        warnings.warn(
            f"Keras {keras.__version__} does not behave as `fuse` expects ({error}), so models "
            "stay stock. Upgrade keras-fused, or install Keras {}.{}.".format(*NEWEST_TESTED),
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


def _model() -> keras.Model:
    """Has a nested model, a dropout, a mask, and a `training` argument. It draws no global seed."""

    def named(kind: type, *args: Any, **kwargs: Any) -> Any:
        return kind(*args, **kwargs, name=f"check_{next(numbers)}", dtype="float32")

    def conv_norm(x: Any, **kwargs: Any) -> Any:
        start = keras.initializers.RandomNormal(stddev=1, seed=1)
        conv = named(layers.Conv2D, 2, 3, 1, "same", "channels_last", kernel_initializer=start)
        return named(layers.BatchNormalization, momentum=0.5)(conv(x), **kwargs)

    numbers = iter(range(100))
    x, inner = (keras.Input((4, 4, 2), dtype="float32", name=name) for name in ("x", "inner"))
    y = keras.Model(inner, ops.relu(conv_norm(inner) + inner), name="inner")(conv_norm(x))
    y = conv_norm(conv_norm(named(layers.Dropout, 0.5, seed=1)(y)), training=False)
    masked = named(layers.BatchNormalization)(named(layers.Masking)(ops.relu(y)))
    return keras.Model(x, masked + y, name="check")


def _compare() -> None:
    """Calls a fused model and its twin, eagerly and in a traced step."""
    stock, ours = _model(), _model()
    for is_eager in (False, True):
        if not any(
            each.regions for each in survey(ours, Options(), planner.Target(), is_eager).plans
        ):
            raise RuntimeError("it finds nothing to fuse")
    install(ours, Options())
    x = np.sin(np.arange(96, dtype="float32")).reshape(3, 4, 4, 2)

    def results(model: keras.Model) -> list[Any]:
        outputs = [model(x, training=training) for training in (True, False)]
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        return [*outputs, model.train_on_batch(x, x), *model.variables]

    for a, b in zip(results(ours), results(stock), strict=True):
        if not np.allclose(ops.convert_to_numpy(a), ops.convert_to_numpy(b), 1e-2, 1e-2):
            raise RuntimeError("a small model differs from its twin")
