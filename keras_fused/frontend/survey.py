"""Plans a model as a training step would run it, without running a kernel."""

import functools
import inspect
import itertools
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_fused import native, planner
from keras_fused.frontend import hooks, kinds, planning
from keras_fused.frontend.fused_call import install, installed
from keras_fused.frontend.options import SKIPPED, Options
from keras_fused.frontend.planning import DryRun
from keras_fused.frontend.preserving import preserved
from keras_fused.frontend.shapes import abstractly
from keras_fused.ir.nodes import Value
from keras_fused.ir.sizes import NOMINAL_BATCH, NOMINAL_SIDE, nominal_shape

_SIDES = (NOMINAL_SIDE, 4)  # for unknown sizes, of which a model may take only short ones
_UNSEEN = "its arguments are known only once it is called"
_EAGER = (
    "a subclass calls it, and the step is eager. Compile with `jit_compile=True` and without "
    "`run_eagerly`, or move it into a Functional or Sequential model"
)
_COMPILED = "Dynamo traces the code that calls it. Compile without `jit_compile` to fuse it"


def survey(
    model: keras.Model, options: Options, target: planner.Target, is_eager: bool = False
) -> DryRun:
    """Traces the model once. A step of its own, as in a GAN, is taken to call all its parts."""
    held = kinds.nested_layers(model)
    dry = DryRun(target, is_eager, {id(layer): path for layer, path in held})
    with preserved(model), planning.dry(dry):
        samples = {id(layer): sample_of(layer) for layer, _ in held if kinds.can_open(layer)}
        install(model, None)  # so that the model's own `FusedCall`s keep their options
        install(model, options)
        for layer, path in held:
            is_new = id(layer) in samples and id(layer) not in dry.called
            if not is_new or options.skips(layer) or not (layer is model or holds_work(layer)):
                continue
            if reason := _trace(layer, samples[id(layer)], dry, options):
                dry.left.append((path or layer.name, reason))
            elif layer is model and type(model).train_step is keras.Model.train_step:
                break
    return dry


def _trace(layer: keras.Layer, sample: Any, dry: DryRun, options: Options) -> str | None:
    """Returns why it cannot be traced, if so."""

    def note(op: Any, args: Any, kwargs: Any, proceed: Any) -> Any:
        """Sees the calls that are in no trace."""
        is_new = id(op) not in dry.called
        dry.called.add(id(op))
        if not kinds.is_notable(op):
            return proceed()
        if is_new:
            reason = _COMPILED if native.is_eager_backend() else _EAGER
            dry.left.append((dry.path_of(op), SKIPPED if options.skips(op) else reason))
        with hooks.listening(None):
            return proceed()

    def call(*args: Any, **kwargs: Any) -> None:
        with hooks.listening(note), hooks.within({"training": dry.target.training}):
            layer(*args, **kwargs)

    if sample is None:
        return _UNSEEN
    plans, left, called = list(dry.plans), list(dry.left), set(dry.called)
    runs = (abstractly, _on_ones) if dry.is_eager or native.is_eager_backend() else (abstractly,)
    for run, side in itertools.product(runs, _SIDES):
        try:
            run(call, *tree.map_structure(functools.partial(_as_traced, side=side), sample))
            return None
        except Exception as error:
            dry.plans[:], dry.left[:], dry.called = plans, left, set(called)
            cause = type(error).__name__
    return f"it cannot be traced on the shapes that it knows ({cause}). Call it on a batch first"


def _on_ones(function: Any, args: Any, kwargs: Any) -> None:
    """Serves an eager step whose code branches on a tensor's value."""

    def ones(x: Any) -> Any:
        if not isinstance(x, KerasTensor):
            return x
        return keras.ops.ones((2, *nominal_shape(Value(x.shape, x.dtype))[1:])[: x.ndim], x.dtype)

    args, kwargs = tree.map_structure(ones, (args, kwargs))
    with keras.StatelessScope():
        function(*args, **kwargs)


def holds_work(layer: keras.Layer) -> bool:
    return any(each.built and kinds.is_notable(each) for each, _ in kinds.nested_layers(layer))


def sample_of(layer: keras.Layer, remembered: bool = True) -> tuple[Any, Any] | None:
    """Returns a call's arguments, from an earlier one, the inputs or the build's shapes."""
    call, config = installed(layer), layer.get_build_config() or {}
    given: tuple[Any, Any]
    if remembered and call and call.sample:
        given = call.sample
    elif isinstance(layer, keras.Function):
        given = (layer.input,), {}
    elif isinstance(layer, keras.Sequential) and hasattr(layer, "outputs"):
        given = (layer.inputs[0],), {}
    elif shapes := config.get("shapes_dict") or config.get("input_shape"):
        dtype = layer.input_dtype
        specs = tree.map_shape_structure(lambda s: KerasTensor(tuple(s), dtype, name="x"), shapes)
        given = (specs,), {}
        if "shapes_dict" in config:
            given = (), {name.removesuffix("_shape"): x for name, x in specs.items()}
    else:
        return None
    try:
        inspect.signature(layer.call).bind(*given[0], **given[1])
    except TypeError:
        return None
    kwargs = {name: value for name, value in given[1].items() if name != "training"}
    return (given[0], kwargs) if layer.built else None


def _as_traced(x: Any, side: int) -> Any:
    """TensorFlow traces a training step with unknown sizes, and JAX with known ones."""
    if not isinstance(x, KerasTensor) or keras.backend.backend() == "tensorflow":
        return x
    guesses = (NOMINAL_BATCH, *[side] * x.ndim)
    return KerasTensor(tuple(n or guesses[i] for i, n in enumerate(x.shape)), x.dtype, name="x")
