"""The public functions."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from keras_fused import native
from keras_fused.rewrite.calls import installed
from keras_fused.rewrite.group import Conditions, against_onednn
from keras_fused.rewrite.report import FusionReport, report_on
from keras_fused.rewrite.survey import Part, nested_layers, survey


def fuse(model: keras.Model, inside: Iterable[type] | type = ()) -> keras.Model:
    """Makes a model compute with the fused kernels, in place, and returns it.

    Nothing else about it changes: its class, layers, weights, `train_step` and saved files are the
    stock model's, and `export` writes standard ops. Call `fuse` again after loading it.

    Args:
        model: A built model. Every Functional or Sequential model nested in it is fused too.
        inside: The classes of subclassed layers or models to look into. Their `call` must be
            written in layers and `keras.ops`.

    Example:
        >>> model = kf.fuse(keras.applications.MobileNetV2(weights=None))
        >>> model.get_layer("bn_Conv1").trainable
        True
    """
    parts = _survey(model, inside)
    if not report_on(parts, Conditions(training=True, against_xla=False)).fused:
        warnings.warn(
            f"`fuse` found nothing to fuse in `{model.name}`. To see why, print "
            "`keras_fused.fusion_report(model)`.",
            stacklevel=2,
        )
    for part in parts:
        if part.call:
            part.call.install()
        if isinstance(part.layer, keras.Model):
            vars(part.layer).setdefault("export", _StandardExport(part.layer))
            _forget_steps(part.layer)
    return model


def unfuse(model: keras.Model) -> keras.Model:
    """Undoes `fuse`, in place, and returns the model."""
    _check_model(model)
    for layer in nested_layers(model):
        if installed(layer):
            del vars(layer)["call"]
        if isinstance(vars(layer).get("export"), _StandardExport):
            del vars(layer)["export"]
        if isinstance(layer, keras.Model):
            _forget_steps(layer)
    return model


def fusion_report(model: keras.Model, inside: Iterable[type] | type = ()) -> FusionReport:
    """Says what is or would be fused in training, and why the rest is not.

    On a GPU it takes XLA to be on, unless the model was compiled without.

    Args:
        model: A built model, fused or not. It is not changed.
        inside: As in `fuse`.

    Example:
        >>> conv = keras.layers.Conv2D(8, 3, name="conv")
        >>> norm = keras.layers.BatchNormalization(name="norm")
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), conv, norm])
        >>> kf.fusion_report(model).fused
        [Entry(layers=('conv', 'norm'), note='convolution, batch norm')]
    """
    parts = _survey(model, inside)
    xla = not model.compiled or model.jit_compile
    return report_on(
        parts, Conditions(True, xla and native.enabled() and native.has_gpu(), against_onednn())
    )


class _StandardExport:
    """A model's `export`, which traces its stock layers."""

    def __init__(self, model: keras.Model) -> None:
        self.stock = model.export
        functools.update_wrapper(self, self.stock, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with native.kernels("reference"):
            return self.stock(*args, **kwargs)


def _forget_steps(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`model` must be a `keras.Model`. Wrap a lone layer in `keras.Sequential`. "
            f"Received: model={model!r}"
        )


def _survey(model: Any, inside: Any) -> list[Part]:
    _check_model(model)
    if not model.built:
        raise ValueError(
            f"`{model.name}` is not built yet. Call it on a batch first, or start it with "
            "`keras.Input`."
        )
    is_collection = isinstance(inside, Iterable) and not isinstance(inside, str)
    classes = tuple(inside) if is_collection else (inside,)
    if not all(isinstance(each, type) and issubclass(each, keras.Layer) for each in classes):
        raise ValueError(f"`inside` must hold subclasses of `keras.Layer`. Received: {inside!r}")
    return list(survey(model, classes))
