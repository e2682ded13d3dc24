"""The adapter for TensorFlow: custom ops, their gradients, and autodiff."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.framework.config import is_op_determinism_enabled

from keras_fused.native.backend import GRADIENT_RULES, Schedule, Tensor

deterministic = is_op_determinism_enabled
allows_tf32 = tf.config.experimental.tensor_float_32_execution_enabled
uniform = tf.random.stateless_uniform
name_scope = tf.name_scope

# Added to a seed once for each replica. No two seeds that a user picks lie this far apart.
_REPLICA_STRIDE = 0x4F1BBCDCBFA53E0B

_ops: dict[str, tuple[Any, Callable[..., Any]]] = {}


def abi() -> dict[str, Any]:
    """Returns what a build must have been compiled against."""
    return {"tensorflow": tf.__version__, "cxx11_abi": tf.sysconfig.CXX11_ABI_FLAG}


def compiling() -> bool:
    """Returns whether the function that is being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def has_float64() -> bool:
    """Returns whether tensors can have 64 bits."""
    return True


def out_of_memory(error: Exception) -> bool:
    """Returns whether an error says that the device's memory ran out."""
    return isinstance(error, tf.errors.ResourceExhaustedError)


def seed_operand(words: Any) -> Tensor:
    """Returns two seed words, ints or a tensor, as the kernels take them on this replica."""
    words = tf.constant(words, "int64") if isinstance(words, list) else tf.cast(words, "int64")
    if (number := replica()) is None:
        return words
    return words + tf.cast(number, "int64") * tf.constant([_REPLICA_STRIDE, 0], "int64")


def per_shard(function: Callable[[Any, Any, bool], Any], rows: Any, whole: Any) -> Any:
    """Returns `function(rows, whole, split=False)`. A strategy has split the rows already."""
    return function(rows, whole, False)


def replica() -> Tensor:
    """Returns the number of the replica that is running, or `None` unless there are several."""
    context = tf.distribute.get_replica_context()
    return (
        context.replica_id_in_sync_group if context and context.num_replicas_in_sync > 1 else None
    )


def all_reduce(x: Tensor) -> Tensor:
    """Sums a tensor over the replicas, by the strategy's own means."""
    total = tf.distribute.get_replica_context().all_reduce("SUM", x)
    return tf.ensure_shape(total, x.shape)


def gpu_indices() -> list[int]:
    """Returns the CUDA indices of the GPUs in use."""
    tf.config.list_logical_devices()  # TensorFlow must be the first to set up each GPU
    return [int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")]


def register(folder: Path, module: Any) -> None:
    """Loads the op library, and registers a gradient for each op."""
    try:
        library = tf.load_op_library(str(folder / "libkeras_fused_tensorflow.so"))
    except tf.errors.NotFoundError as error:
        raise ImportError(error.message) from None
    wrappers = {name.replace("_", "").lower(): name for name in dir(library) if name.islower()}
    for name, kernel in module.kernels().items():
        _ops[name] = kernel, getattr(library, wrappers[f"kerasfused{name.lower()}"])
        if name in GRADIENT_RULES:
            tf.RegisterGradient(f"KerasFused>{name}")(functools.partial(_gradient, name))
        else:
            # A step of a schedule, which `custom_gradient` differentiates as a whole.
            tf.no_gradient(f"KerasFused>{name}")


def call(name: str, arguments: dict[str, Any]) -> Any:
    """Runs a kernel as a TensorFlow op."""
    kernel, op = _ops[name]
    keywords = dict(arguments)
    for operand in kernel.inputs:
        if operand.optional:
            tensor = arguments.get(operand.name)
            keywords[operand.name] = [] if tensor is None else [tensor]
    for attribute in kernel.attributes:
        keywords[attribute] = int(arguments.get(attribute, 0))
    return op(**keywords)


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


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Tensor]:
    """Returns the gradients of `function(*inputs)`, given those of its outputs."""
    # The copies keep apart two inputs that are one tensor, or of which one stems from the other.
    copies = [tf.identity(tensor) for tensor in inputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(copies)
        outputs = function(*copies)
    return tape.gradient(outputs, copies, upstream, unconnected_gradients="zero")


def _in_forward_mode(inputs: Sequence[Tensor]) -> bool:
    """Forward mode gives zeros for a `tf.custom_gradient`, so it gets the reference."""
    return bool(pack_tangents(list(inputs))[1])


def with_gradient_of(
    reference: Callable[..., list[Tensor]], inputs: Sequence[Tensor], compute: Callable[..., Any]
) -> list[Tensor]:
    """Returns `compute(*inputs)`, which equals and is differentiated as `reference(*inputs)`."""
    if _in_forward_mode(inputs):
        return reference(*inputs)

    @tf.custom_gradient
    def run(*tensors: Tensor) -> Any:
        def backward(*upstream: Tensor) -> list[Tensor]:
            pairs = zip(upstream, outputs, strict=True)
            return vjp(reference, tensors, [tf.zeros_like(y) if g is None else g for g, y in pairs])

        outputs = list(compute(*tensors))
        return outputs, backward

    return run(*inputs)


def custom_gradient(
    forward: Schedule,
    reference: Callable[..., tuple[Tensor, Any]],
    inputs: Sequence[Tensor],
) -> tuple[Tensor, Any]:
    """Returns a schedule's output and side results. Higher derivatives are the reference's."""
    if _in_forward_mode(inputs):
        return reference(*inputs)
    side = []

    @tf.custom_gradient
    def run(*tensors: Tensor) -> Any:
        output, backward, extras = forward(*tensors)
        side.append(extras)

        def differentiable_backward(upstream: Tensor) -> list[Tensor]:
            upstream = tf.convert_to_tensor(upstream)
            return with_gradient_of(
                lambda g, *primals: vjp(lambda *x: reference(*x)[0], primals, g),
                [upstream, *tensors],
                lambda g, *_: backward(g),
            )

        return output, differentiable_backward

    return run(*inputs), side[0]


def padded_conv(x: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int]) -> Tensor:
    """Convolves with zeros on both sides of the height and the width, on a GPU without a copy."""
    padding = [[0, 0], *([pad, pad] for pad in pads), [0, 0]]
    # oneDNN takes no explicit padding, and the kernel that does has a coarser 16-bit gradient.
    if tf.DeviceSpec.from_string(tf.identity(kernel).device).device_type == "CPU":
        return tf.nn.conv2d(tf.pad(x, padding), kernel, list(strides), "VALID")
    return tf.nn.conv2d(x, kernel, list(strides), padding)


def never_empty(function: Callable[[Tensor], Tensor], x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Returns `function(x)`, of this shape, where `x` may turn out to be empty at run time.

    On an empty input, oneDNN's convolution gives the wrong shape and its pool ends the process. So
    such an input gets a pixel, which is cut off again. On others, nothing is copied.
    """
    if x.shape.is_fully_defined() or tf.config.get_visible_devices("GPU"):
        return function(x)
    empty = tf.cast(tf.shape(x) == 0, "int32")
    padded = tf.pad(x, tf.stack([tf.zeros_like(empty), empty], 1))
    padded.set_shape(x.shape)
    y = function(padded)
    y = tf.slice(y, [0] * 4, tf.shape(y) - empty)
    y.set_shape(shape)
    return y


def scratch(shape: Sequence[int], dtype: str) -> Any:
    """Returns a DLPack capsule of random numbers on the first GPU, also while tracing."""
    with tf.init_scope(), tf.device("GPU:0"):
        if dtype == "uint8":
            return tf.experimental.dlpack.to_dlpack(tf.fill(shape, tf.constant(0x5A, dtype)))
        return tf.experimental.dlpack.to_dlpack(
            tf.random.stateless_normal(shape, (1, 2), dtype=dtype)
        )
