"""Records a model as a training step would, on stand-ins for tensors, and changes nothing."""

import collections
import inspect
from typing import Any, NamedTuple

import keras
from keras import KerasTensor, tree

from keras_fused.frontend import hooks, kinds
from keras_fused.frontend.fused_call import installed, is_training
from keras_fused.frontend.opaque import Sample, inspect_call
from keras_fused.frontend.options import Options
from keras_fused.frontend.recorder import MASKED, Recorder, stock_call
from keras_fused.frontend.recording import Recording
from keras_fused.frontend.shapes import abstractly
from keras_fused.frontend.symbols import Untraceable
from keras_fused.ir.printing import NOMINAL_BATCH

UNSEEN = Untraceable("its arguments are known only once it is called", by_nature=False)


class Part(NamedTuple):
    """A layer whose `call` gets a graph of its own, or else the refusal that it meets."""

    layer: keras.Layer
    path: str
    recording: Recording | None
    refusal: Untraceable | None = None
    training: bool = True


def survey(
    model: keras.Model, options: Options, training: bool = True, vets: bool = True
) -> list[Part]:
    """Returns the parts of a model, outermost first."""
    held = kinds.nested_layers(model)
    paths = {id(layer): path for layer, path in held}
    parts: list[Part] = []
    seen: set[int] = set()

    def visit(start: keras.Layer) -> None:
        pending = collections.deque([(start, sample_of(start, training))])
        while pending:
            layer, sample = pending.popleft()
            if id(layer) in seen or options.skips(layer):
                continue
            part, samples = _part(layer, paths.get(id(layer), layer.name), sample, options, vets)
            parts.append(part)
            pending += [(inner.layer, inner) for inner in samples]
            opened = set(map(id, part.recording.opened if part.recording else ()))
            seen.update({id(layer)} | opened - {id(inner.layer) for inner in samples})

    with hooks.unmarked(layer for layer, _ in held):
        for layer, _ in held:
            is_new = id(layer) not in seen and kinds.can_open(layer)
            if is_new and (layer is model or _holds_any_start(layer)):
                visit(layer)
    return parts


def _holds_any_start(layer: keras.Layer) -> bool:
    """Returns whether a layer that no graph calls is worth a look of its own."""
    held = (each for each, _ in kinds.nested_layers(layer) if each.built)
    return any(kinds.is_notable(each) or isinstance(each, keras.layers.Dense) for each in held)


def sample_of(layer: keras.Layer, training: bool) -> Sample | None:
    """Returns a call of a layer, from its first one, its inputs or the shapes it was built for."""
    call, config = installed(layer), layer.get_build_config() or {}
    given: tuple[Any, Any]
    if call and call.sample:
        given = call.sample.args, call.sample.kwargs
    elif isinstance(layer, keras.Function):
        given = (layer.input,), {}
    elif isinstance(layer, keras.Sequential) and hasattr(layer, "outputs"):
        given = (layer.inputs[0],), {}
    elif shapes := config.get("shapes_dict") or config.get("input_shape"):
        dtype = layer.input_dtype
        specs = tree.map_shape_structure(lambda shape: KerasTensor(shape, dtype, name="x"), shapes)
        given = (specs,), {}
        if "shapes_dict" in config:
            given = (), {name.removesuffix("_shape"): x for name, x in specs.items()}
    else:
        return None
    try:
        inspect.signature(stock_call(layer)).bind(*given[0], **given[1])
    except TypeError:
        return None
    kwargs = {name: value for name, value in given[1].items() if name != "training"}
    return Sample(layer, given[0], kwargs, {"training": training}) if layer.built else None


def _part(
    layer: keras.Layer, path: str, sample: Sample | None, options: Options, vets: bool
) -> tuple[Part, list[Sample]]:
    """Returns a part, and the calls within it that are parts of their own."""
    if sample is None:
        return Part(layer, path, None, UNSEEN), []
    recordings: list[Recording] = []
    args, kwargs = tree.map_structure(_as_traced, (sample.args, sample.kwargs))

    def record(*args: Any, **kwargs: Any) -> None:
        recorder = Recorder(options, vets)
        recorder.prefix = f"{path}/" if path else ""
        recordings.append(recorder.record_call(layer, args, kwargs))

    before = hooks.context()
    try:
        if sample.masked:
            raise Untraceable(MASKED, by_nature=False)
        with hooks.within(sample.context):
            abstractly(record, args, kwargs)
    except Untraceable as refusal:
        return Part(layer, path, None, refusal), _calls_within(sample, args, kwargs)
    except Exception as error:
        reason = f"its inputs cannot be traced ({type(error).__name__})"
        return Part(layer, path, None, Untraceable(reason, by_nature=False)), []
    finally:
        hooks.restore(before)
    (recording,) = recordings
    return Part(layer, path, recording, None, is_training(sample.context, kwargs)), recording.closed


def _calls_within(sample: Sample, args: Any, kwargs: Any) -> list[Sample]:
    try:
        with hooks.within(sample.context):
            return inspect_call(sample.layer, args, kwargs, None, True).samples
    except (Exception, Untraceable):
        return []  # each is then surveyed by the shapes that it was built for


def _as_traced(x: Any) -> Any:
    """TensorFlow traces a training step with an unknown batch, and JAX with a known one."""
    is_unknown = isinstance(x, KerasTensor) and x.shape[:1] == (None,)
    if is_unknown and keras.backend.backend() != "tensorflow":
        return KerasTensor((NOMINAL_BATCH, *x.shape[1:]), x.dtype, name="x")
    return x
