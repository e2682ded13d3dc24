"""Checks that a Keras newer than the tested ones still behaves as `fuse` expects."""

import functools
import re
import warnings
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_fused import native, planner
from keras_fused.frontend import hooks
from keras_fused.frontend.options import Options
from keras_fused.frontend.recorder import Recorder
from keras_fused.frontend.symbols import Untraceable

NEWEST_TESTED = (3, 16)


@functools.cache
def is_as_expected() -> bool:
    """Warns once if it is not."""
    release = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    if release <= NEWEST_TESTED or not native.enabled():
        return True
    try:
        for training in (True, False):
            _compare(training)
    except (Exception, Untraceable) as error:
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

    def unit(x: Any, **kwargs: Any) -> Any:
        start = keras.initializers.RandomNormal(stddev=1, seed=1)
        conv = named(layers.Conv2D, 2, 3, 1, "same", "channels_last", kernel_initializer=start)
        return named(layers.BatchNormalization, momentum=0.5)(conv(x), **kwargs)

    numbers = iter(range(100))
    x, inner = (keras.Input((4, 4, 2), dtype="float32", name=name) for name in ("x", "inner"))
    y = keras.Model(inner, ops.relu(unit(inner) + inner), name="inner")(unit(x))
    y = unit(unit(named(layers.Dropout, 0.5, seed=1)(y)), training=False)
    masked = named(layers.BatchNormalization)(named(layers.Masking)(ops.relu(y)))
    return keras.Model(x, masked + y, name="check")


def _compare(training: bool) -> None:
    stock, ours = _model(), _model()
    x = ops.convert_to_tensor(np.sin(np.arange(96, dtype="float32")).reshape(3, 4, 4, 2))
    expected = stock(x, training=training)
    with hooks.within({}):
        recording = Recorder(Options()).record_call(ours, (x,), {"training": training})
        plan = planner.plan(recording.graph(), planner.Target())
        found = recording.run(plan, [x])
    if not plan.regions:
        raise RuntimeError("it finds nothing to fuse")
    for a, b in zip([found, *ours.variables], [expected, *stock.variables], strict=True):
        if not np.allclose(ops.convert_to_numpy(a), ops.convert_to_numpy(b), 1e-2, 1e-2):
            raise RuntimeError(f"a small model differs with training={training}")
