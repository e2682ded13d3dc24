"""The public functions."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import keras

from keras_fused import native, planner, runtime
from keras_fused.frontend import behaviour, heads, kinds
from keras_fused.frontend.fused_call import install, installed
from keras_fused.frontend.options import Options
from keras_fused.frontend.report import FusionReport, report_on
from keras_fused.frontend.survey import survey

Skip: TypeAlias = Iterable[keras.Layer | type | str] | keras.Layer | type | str
_NO_KERNELS = (
    "The kernels are off or missing, so stock layers run. See `python -m keras_fused info`."
)
_SPLIT_MODEL = "Under `ModelParallel` stock layers run, since a kernel would gather its operands."
_NEW_KERAS = "This release of Keras does not behave as `fuse` expects, so the model stays stock."


def fuse(
    model: keras.Model,
    inside: Iterable[type] | type = (),
    skip: Skip = (),
    recompute: bool | float = False,
) -> keras.Model:
    """Makes a model compute with the fused kernels, in place, and returns it.

    It fuses the stock layers in every nested model and subclass, whose own code runs as ever.
    Nothing else about the model changes: its class, layers, weights, `train_step` and saved files
    are the stock model's, and `export` writes standard ops. Call `fuse` again after loading it.

    Args:
        model: Any model. One that is not built yet is fused when it is first called.
        inside: Classes of layers or models. It is an error if `fuse` cannot see into one.
        skip: Layers, their classes or their names. They stay stock, with all that they hold.
        recompute: `True` keeps as little for the backward pass as one more forward pass allows. A
            number between 0 and 1 is the share of the fused model's kept bytes to keep, which is
            reached at the least cost in time.

    Example:
        >>> model = kf.fuse(keras.applications.MobileNetV2(weights=None))
        >>> model.get_layer("bn_Conv1").trainable
        True
    """
    options = checked(model, inside, skip, recompute)
    if not behaviour.is_as_expected():
        return model
    if options.share == 1 and _has_nothing_to_fuse(model, options):
        warnings.warn(
            f"`fuse` found nothing to fuse in `{model.name}`. To see why, print "
            "`keras_fused.fusion_report(model)`.",
            stacklevel=2,
        )
    switch(model, options)
    if not model.built and (call := installed(model)):
        call.once_built = lambda: install(
            model, checked(model, options.inside, options.skip, recompute)
        )
    return model


def _has_nothing_to_fuse(model: keras.Model, options: Options) -> bool:
    """Judges only a model of stock layers, since `fuse` must not run the user's code."""
    held = [layer for layer, _ in kinds.nested_layers(model)]
    promising = (*kinds.NORMS, *kinds.ATTENTION)
    if not model.built or any(isinstance(x, promising) or kinds.runs_user_code(x) for x in held):
        return False
    if any(heads.is_large(x.shape) for x in getattr(model, "outputs", None) or ()):
        return False
    dry = survey(model, options, _target_of(model), is_eager=True)
    return not any(plan.regions or plan.segments for plan in dry.plans)


def unfuse(model: keras.Model) -> keras.Model:
    """Undoes `fuse`, in place, and returns the model."""
    _check_model(model)
    switch(model, None)
    return model


def fusion_report(
    model: keras.Model,
    inside: Iterable[type] | type = (),
    skip: Skip = (),
    recompute: bool | float = False,
) -> FusionReport:
    """Says what is or would be fused in training, and why the rest is not.

    It traces the model once, as it is compiled. One that is not compiled is taken to have XLA on,
    but on PyTorch to run eagerly.

    Args:
        model: A model, fused or not. Its weights and attributes are not changed.
        inside: As in `fuse`, as is `skip`. What the model was fused with is skipped too.
        recompute: As in `fuse`. `False` stands for what the model was fused with.

    Example:
        >>> conv = keras.layers.Conv2D(8, 3, name="conv")
        >>> norm = keras.layers.BatchNormalization(name="norm")
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), conv, norm])
        >>> kf.fusion_report(model).fused
        [Entry(layers=('conv', 'norm'), note='convolution, batch norm')]
    """
    options = checked(model, inside, skip, recompute)
    if not behaviour.is_as_expected():
        return FusionReport([], [], [_NEW_KERAS])
    if fused_with := options_of(model):
        options = options.joined(fused_with)
    dry = survey(model, options, _target_of(model), _steps_eagerly(model))
    report = report_on(model, dry, options)
    if not native.enabled():
        is_split = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        report.remarks.append(_SPLIT_MODEL if is_split else _NO_KERNELS)
    return dataclasses.replace(report, active=fused_with is not None)


def _target_of(model: keras.Model) -> planner.Target:
    """Returns that of a training step on this machine, or without kernels on a CPU."""
    if not native.enabled():
        return planner.Target()
    compiling = not _steps_eagerly(model) and bool(not model.compiled or model.jit_compile)
    return runtime.current_target(True, (), compiling)


def _steps_eagerly(model: keras.Model) -> bool:
    """Only TensorFlow traces a step that it does not compile."""
    backend = keras.backend.backend()
    if model.compiled and (model.run_eagerly or backend != "tensorflow"):
        return bool(model.run_eagerly or not model.jit_compile)
    # Keras turns XLA off if any layer asks it to.
    has_xla = all(layer.supports_jit for layer, _ in kinds.nested_layers(model))
    return backend != "tensorflow" and not (backend == "jax" and has_xla)


def switch(model: keras.Model, options: Options | None) -> None:
    """Fuses a model or makes it stock, and has its steps traced again."""
    install(model, options)
    for layer, _ in kinds.nested_layers(model):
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


def checked(model: Any, inside: Any, skip: Any, recompute: Any) -> Options:
    """Checks the arguments of `fuse`."""
    _check_model(model)
    options = Options.checked(model, inside, skip, recompute)
    for layer, _ in kinds.nested_layers(model):
        is_compiled = not inspect.isfunction(inspect.getattr_static(type(layer), "call"))
        if is_compiled and isinstance(layer, options.inside):
            raise ValueError(
                f"`fuse` cannot see into `{type(layer).__name__}`, whose `call` is compiled by "
                "itself. Leave it out of `inside`, or take the decorator off its `call`."
            )
    return options
