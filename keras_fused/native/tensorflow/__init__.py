"""The `Adapter` for TensorFlow: custom ops, and their gradients."""

import ctypes
import functools
import operator
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers
from tensorflow.python.eager import context
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.framework.config import is_op_determinism_enabled

from keras_fused.native.adapter import (
    GRADIENT_RULES,
    REPLICA_STRIDE,
    KernelsUnavailableError,
    ListFunction,
    Tensor,
)
from keras_fused.native.exporting import ADVICE, called_by_exporter
from keras_fused.native.tensorflow.autodiff import (
    checkpoint,
    custom_gradient,
    vjp,
    with_gradient_of,
)
from keras_fused.native.tensorflow.batches import running_batch
from keras_fused.native.tensorflow.recorder import Recorder
from keras_fused.native.tensorflow_abi import abi_of

deterministic = is_op_determinism_enabled
differentiating = could_possibly_record
compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
allows_tf32 = tf.config.experimental.tensor_float_32_execution_enabled
uniform = tf.random.stateless_uniform
name_scope = tf.name_scope

_ops: dict[str, tuple[Any, Callable[..., Any]]] = {}


@functools.cache
def abi() -> str:
    return abi_of(Path(tf.__file__).parent)


def tracing() -> bool:
    return not tf.executing_eagerly()


def exporting() -> bool:
    return tracing() and called_by_exporter()


def compiling() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def checks_numerics() -> bool:
    modules = (getattr(each, "__module__", "") for each in context.context().op_callbacks)
    return not all(each.startswith("keras_fused.") for each in modules)


def as_called(function: Callable[..., Any], caller: str) -> Callable[..., Any]:
    if not caller.startswith("tensorflow.python.autograph."):
        return function
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


def replayed(function: ListFunction) -> ListFunction:
    return function


def has_float64() -> bool:
    return True


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, tf.errors.ResourceExhaustedError)


def seed_operand(words: Any) -> Tensor:
    words = tf.constant(words, "int64") if isinstance(words, list) else tf.cast(words, "int64")
    if (number := replica()) is None:
        return words
    return words + tf.cast(number, "int64") * tf.constant([REPLICA_STRIDE, 0], "int64")


def fresh_seed() -> Tensor:
    """Keras's global generator is a variable, which a replica's trace may not create."""
    return tf.random.uniform((2,), 0, 2**31 - 1, "int64")


def shards(rows: Sequence[Tensor], whole: Sequence[Tensor]) -> int:
    """Returns 1, since a strategy has split the batch already."""
    return 1


per_shard = operator.call


def replica() -> Tensor:
    own = tf.distribute.get_replica_context()
    is_one_of_many = own and own.num_replicas_in_sync > 1
    return own.replica_id_in_sync_group if is_one_of_many else None


def all_reduce(x: Tensor) -> Tensor:
    total = tf.distribute.get_replica_context().all_reduce("SUM", x)
    return tf.ensure_shape(total, x.shape)


def gpus() -> dict[int, int]:
    tf.config.list_logical_devices()  # TensorFlow must be the first to set up each GPU
    found = {}
    for gpu in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        if not all(isinstance(n, int) for n in details.get("compute_capability") or [None]):
            cause = f"TensorFlow runs on a {details.get('device_name', 'GPU')} without CUDA"
            raise KernelsUnavailableError(cause, "use a CPU or an NVIDIA GPU")
        major, minor = details["compute_capability"]
        found[int(gpu.name.rpartition(":")[2])] = 10 * major + minor
    return found


def register(module: Any, op_library: Path) -> None:
    """Loads the op library, and registers a gradient for each op."""
    try:
        library = tf.load_op_library(str(op_library))
    except tf.errors.NotFoundError as error:
        raise ImportError(error.message) from None
    refusal = ctypes.CDLL(str(op_library)).keras_fused_refusal
    refusal.restype = ctypes.c_char_p
    if reason := refusal():
        raise ImportError(f"XLA refused a handler: {reason.decode()}")
    wrappers = {name.replace("_", "").lower(): name for name in dir(library) if name.islower()}
    for name, kernel in module.kernels().items():
        _ops[name] = kernel, getattr(library, wrappers[f"kerasfused{name.lower()}"])
        if name in GRADIENT_RULES:
            tf.RegisterGradient(f"KerasFused>{name}")(functools.partial(_gradient, name))
        else:
            # A step of a region, which `custom_gradient` differentiates as a whole.
            tf.no_gradient(f"KerasFused>{name}")


def _refuse_export(graph: Any) -> None:
    """Makes the export of a function that is being traced, or of one around it, say what to do."""
    if not graph.building_function or ADVICE in graph.saving_errors:
        return
    graph.mark_as_unsaveable(ADVICE)
    as_graph_def = graph.as_graph_def

    # The converter for LiteRT overlooks that mark, but cannot do without this method.
    def checked(*args: Any, **kwargs: Any) -> Any:
        if called_by_exporter("tensorflow.lite."):
            raise ValueError(ADVICE)
        return as_graph_def(*args, **kwargs)

    graph.as_graph_def = checked
    _refuse_export(graph.outer_graph)


def call(name: str, arguments: dict[str, Any], donated: Collection[str] = ()) -> Any:
    kernel, op = _ops[name]
    _refuse_export(tf.compat.v1.get_default_graph())
    optional = {o.name: arguments.get(o.name) for o in kernel.inputs if o.optional}
    lists = {name: [] if tensor is None else [tensor] for name, tensor in optional.items()}
    return op(**arguments | lists | {a: int(arguments.get(a, 0)) for a in kernel.attributes})


def arguments_of(name: str, op: Any) -> SimpleNamespace:
    """Returns an op's inputs and attributes by name, with `None` for an absent input."""
    kernel, _ = _ops[name]
    tensors = iter(op.inputs)
    inputs = {
        o.name: next(tensors) if not o.optional or op.get_attr(f"has_{o.name}") else None
        for o in kernel.inputs
    }
    return SimpleNamespace(**inputs, **{each: op.get_attr(each) for each in kernel.attributes})


def _gradient(name: str, op: Any, *grads: Tensor) -> list[Tensor]:
    kernel, _ = _ops[name]
    arguments = arguments_of(name, op)
    given = [o.name for o in kernel.inputs if getattr(arguments, o.name) is not None]
    upstream = SimpleNamespace(**{o.name: g for o, g in zip(kernel.outputs, grads, strict=True)})
    skipped = getattr(op, "skip_input_indices", None) or ()
    wanted = {operand for i, operand in enumerate(given) if i not in skipped}
    found = GRADIENT_RULES[name](arguments, upstream, wanted)
    return [found.get(operand) for operand in given]


def primals(x: Tensor) -> list[Tensor]:
    return [x]


def scan(step: Callable[[Any, Any], Any], state: Any, chunks: Any) -> Any:
    def chunk(index: Any) -> dict[str, Tensor]:
        return {name: x[index] for name, x in chunks.items()}

    def turn(index: Tensor, state: Any, arrays: Any) -> Any:
        state, found = step(state, chunk(index))
        return index + 1, state, {name: arrays[name].write(index, x) for name, x in found.items()}

    # The first step gives the results' types, and lets the compiler drop a state of zeros.
    state, first = step(state, chunk(0))
    count = tf.shape(next(iter(chunks.values())))[0]
    arrays = {name: tf.TensorArray(x.dtype, count).write(0, x) for name, x in first.items()}
    start = tf.constant(1), state, arrays
    _, state, arrays = tf.while_loop(lambda i, *_: i < count, turn, start, parallel_iterations=1)
    return state, {name: array.stack() for name, array in arrays.items()}


def wide_matmul(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.size > 2:
        return tf.matmul(x, y)
    if compiling():
        axes = DotDimensionNumbers(lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[0])
        return xla.dot_general(x, y, axes, preferred_element_type=tf.float32, use_v2=True)
    # Without XLA the result has 16 bits too, in which a sum of thousands of terms must fit.
    return tf.cast(tf.matmul(x / 2048, y), tf.float32) * 2048


def counted_labels(labels: Tensor, classes: int) -> Tensor:
    """One outside the classes gives NaN, but for an error from the CPU's own kernel."""
    if compiling() or exporting() or tf.config.get_visible_devices("GPU"):
        return tf.ones_like(labels, tf.bool)
    outside = tf.boolean_mask(labels, (labels <= -1) | (labels >= classes))
    check = tf.Assert(
        tf.size(outside) == 0, [f"Labels must be in [0, {classes}). Received:", outside]
    )
    with tf.control_dependencies([check]):
        return tf.identity(tf.ones_like(labels, tf.bool))


def padded_conv(x: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int]) -> Tensor:
    padding = [[0, 0], *([pad, pad] for pad in pads), [0, 0]]
    # oneDNN takes no explicit padding, and the kernel that does has a coarser 16-bit gradient.
    if tf.DeviceSpec.from_string(tf.identity(kernel).device).device_type == "CPU":
        return tf.nn.conv2d(tf.pad(x, padding), kernel, list(strides), "VALID")
    return tf.nn.conv2d(x, kernel, list(strides), padding)


def never_empty(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[Any]) -> Tensor:
    # On an empty input, oneDNN's convolution gives the wrong shape and its pool ends the process.
    # So such an input gets a pixel, which is cut off again. On others, nothing is copied.
    if x.shape.is_fully_defined() or tf.config.get_visible_devices("GPU"):
        return function(x)
    empty = tf.cast(tf.shape(x) == 0, "int32")
    padded = tf.pad(x, tf.stack([tf.zeros_like(empty), empty], 1))
    padded.set_shape(x.shape)
    y = function(padded)
    y = tf.slice(y, [0] * len(shape), tf.shape(y) - empty)
    y.set_shape(shape)
    return y


def with_shape(name: str, x: Tensor, shape: Sequence[Any]) -> Tensor:
    if exporting():
        return x
    own = tf.unstack(tf.shape(x))
    wanted = [mine if size is None else size for mine, size in zip(own, shape, strict=True)]
    if compiling():
        # XLA drops assertions. But joining two empty tensors compares their shapes, and names both.
        empty = [tf.zeros([*sizes, 0], x.dtype) for sizes in (wanted, own)]
        check = tf.concat(empty, -1, "shape_of_" + re.sub(r"\W", "", name))
    else:
        a, b = (tf.strings.reduce_join(tf.as_string(s), separator=", ") for s in (wanted, own))
        message = tf.strings.join([f"`{name}` must have shape (", a, "). Received: (", b, ")"])
        check = tf.Assert(tf.reduce_all(tf.equal(own, wanted)), [message])
    with tf.control_dependencies([check]):
        return tf.identity(x)


def scratch(shape: Sequence[int], dtype: str) -> Any:
    with tf.init_scope(), tf.device("GPU:0"):
        if dtype == "uint8":
            return tf.experimental.dlpack.to_dlpack(tf.fill(shape, tf.constant(0x5A, dtype)))
        numbers = tf.random.stateless_normal(shape, (1, 2), dtype=dtype)
        return tf.experimental.dlpack.to_dlpack(numbers)
