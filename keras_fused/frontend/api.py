"""The public functions."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import keras

from keras_fused import native, planner, runtime
from keras_fused.frontend import behaviour, kinds
from keras_fused.frontend.fused_call import FusedCall, complaint, installed
from keras_fused.frontend.options import Options
from keras_fused.frontend.report import FusionReport, report_on
from keras_fused.frontend.survey import UNSEEN, survey

Skip: TypeAlias = Iterable[keras.Layer | type | str] | keras.Layer | type | str
_NO_KERNELS = (
    "The kernels are off or missing, so stock layers run. See `python -m keras_fused info`."
)
_SPLIT_MODEL = "Under `ModelParallel` stock layers run, since a kernel would gather its operands."
_NEW_KERAS = "This release of Keras does not behave as `fuse` expects, so the model stays stock."


def fuse(model: keras.Model, inside: Iterable[type] | type = (), skip: Skip = ()) -> keras.Model:
    """Makes a model compute with the fused kernels, in place, and returns it.

    It looks into every nested model and subclassed layer that can be traced safely. Nothing else
    about the model changes: its class, layers, weights, `train_step` and saved files are the stock
    model's, and `export` writes standard ops. Call `fuse` again after loading it.

    Args:
        model: A built model, or one that holds built models and has no `call`.
        inside: Classes of layers or models that must be traced. It is an error if one cannot be.
        skip: Layers, their classes or their names. They stay stock, with all that they hold.

    Example:
        >>> model = kf.fuse(keras.applications.MobileNetV2(weights=None))
        >>> model.get_layer("bn_Conv1").trainable
        True
    """
    options = checked(model, inside, skip)
    if not behaviour.is_as_expected():
        return model
    _check_inside(model, options)
    parts = survey(model, options)
    plans = (planner.plan(p.recording.graph(), planner.Target()) for p in parts if p.recording)
    if not any(plan.regions for plan in plans) and not any(p.refusal is UNSEEN for p in parts):
        warnings.warn(
            f"`fuse` found nothing to fuse in `{model.name}`. To see why, print "
            "`keras_fused.fusion_report(model)`.",
            stacklevel=2,
        )
    install(model, options)
    return model


def unfuse(model: keras.Model) -> keras.Model:
    """Undoes `fuse`, in place, and returns the model."""
    _check_model(model)
    install(model, None)
    return model


def fusion_report(
    model: keras.Model, inside: Iterable[type] | type = (), skip: Skip = ()
) -> FusionReport:
    """Says what is or would be fused in training, and why the rest is not.

    On a GPU it takes XLA to be on, unless the model was compiled without.

    Args:
        model: A built model, fused or not. It is not changed.
        inside: As in `fuse`, as is `skip`. What the model was fused with is skipped too.

    Example:
        >>> conv = keras.layers.Conv2D(8, 3, name="conv")
        >>> norm = keras.layers.BatchNormalization(name="norm")
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), conv, norm])
        >>> kf.fusion_report(model).fused
        [Entry(layers=('conv', 'norm'), note='convolution, batch norm')]
    """
    options = checked(model, inside, skip)
    if not behaviour.is_as_expected():
        return FusionReport([], [], [_NEW_KERAS])
    if fused_with := options_of(model):
        options = options.joined(fused_with)
    _check_inside(model, options)
    target, has_kernels = planner.Target(), native.enabled()
    if has_kernels:
        compiling = not model.compiled or bool(model.jit_compile and not model.run_eagerly)
        target = runtime.current_target(True, (), compiling)
    report = report_on(model, survey(model, options), options, target)
    if not has_kernels:
        is_split = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        report.remarks.append(_SPLIT_MODEL if is_split else _NO_KERNELS)
    return dataclasses.replace(report, active=fused_with is not None)


def install(model: keras.Model, options: Options | None) -> None:
    """Fuses a model with these options, or with `None` makes it stock."""
    for layer, _ in kinds.nested_layers(model):
        call = installed(layer)
        if options is None or options.skips(layer) or not kinds.can_open(layer):
            if call:
                del vars(layer)["call"]
        elif call:
            call.configure(options)
        else:
            vars(layer)["call"] = FusedCall(layer, options)
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def options_of(model: keras.Model) -> Options | None:
    """Returns what a model is fused with, or `None` if it is not."""
    holders = [model] if kinds.can_open(model) else kinds.sublayers(model)
    return next((call.options for call in map(installed, holders) if call), None)


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`model` must be a `keras.Model`. Wrap a lone layer in `keras.Sequential`. "
            f"Received: model={model!r}"
        )


def checked(model: Any, inside: Any, skip: Any) -> Options:
    """Checks the arguments of `fuse`."""
    _check_model(model)
    has_call = type(model).call is not keras.Model.call
    if not model.built and (has_call or not any(each.built for each in model.layers)):
        advice = "Call it on a batch first, or start it with `keras.Input`."
        raise ValueError(
            f"`{model.name}` is not built yet. {advice if has_call else 'Build the models in it.'}"
        )
    return Options.checked(model, inside, skip)


def _check_inside(model: keras.Model, options: Options) -> None:
    for training in (False, True) if options.inside else ():
        for layer, _, _, refusal, _ in survey(model, options, training, vets=False):
            if refusal and refusal.by_nature and isinstance(layer, options.inside):
                raise ValueError(complaint(layer, refusal.reason)) from refusal.__cause__
