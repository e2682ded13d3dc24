"""What the package needs of a Keras backend, and the way to the adapter that gives it."""

import functools
import importlib
import struct
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import keras

from keras_fused.ir.settings import Window

Tensor = Any
F = TypeVar("F", bound=Callable[..., Any])

# A rule takes the call's inputs and attributes, its outputs' gradients, and the names of the inputs
# whose gradient is wanted. It returns gradients by input name.
GradientRule = Callable[[SimpleNamespace, SimpleNamespace, set[str]], dict[str, Tensor]]
GRADIENT_RULES: dict[str, GradientRule] = {}

# Added to a seed once for each replica. No two seeds that a user picks lie this far apart.
REPLICA_STRIDE = 0x4F1BBCDCBFA53E0B


class Backward(NamedTuple):
    """A backward pass, and all the tensors of the forward pass that it reads.

    Attributes:
        function: Takes those, the outputs' gradients, and whether each input's is wanted. It
            returns `None` for a gradient that is not wanted, or is zero, and may empty the list.
    """

    function: Callable[[list[Tensor], Sequence[Tensor], Sequence[bool]], list[Tensor | None]]
    kept: Sequence[Tensor]

    def gradients(self, grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns a tensor for each input."""
        found = zip(self.function([*self.kept], grads, [True] * len(inputs)), inputs, strict=True)
        return [keras.ops.zeros_like(x) if grad is None else grad for grad, x in found]


# Takes the inputs. Returns the output, the backward pass, and side results without a gradient.
Forward = Callable[..., tuple[list[Tensor], Backward, Any]]
Reference = Callable[..., Any]  # the same in `keras.ops`, without the backward pass
Strides = tuple[int, ...]
# For one function, the order in memory of each result's axes, by that of its inputs' axes.
Orders = dict[Any, list[tuple[int, ...]]]
ListFunction = Callable[[list[Tensor]], list[Tensor]]  # which may empty the list that it is given

BACKENDS = ("tensorflow", "jax", "torch")


class KernelsUnavailableError(RuntimeError):
    """The compiled kernels cannot run in this process. The message gives the cause and the cure."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause, cure)
        self.cause, self.cure = cause, cure

    def __str__(self) -> str:
        return f"keras-fused cannot use its compiled kernels: {self.cause}. To fix it, {self.cure}."


class Adapter(Protocol):
    """The functions of the modules `native.tensorflow`, `native.jax` and `native.torch`."""

    Recorder: Any  # a `recording.Recorder`

    def abi(self) -> str | None:
        """Names the op library that this backend needs, if it needs one."""

    def gpus(self) -> dict[int, int]:
        """Returns the compute capability of each GPU in use, such as 75, by its CUDA index."""

    def register(self, module: Any, op_library: Path | None) -> None:
        """Hands the kernels to the backend, or raises `KernelsUnavailableError`."""

    def call(self, name: str, arguments: dict[str, Any], donated: Collection[str] = ()) -> Any:
        """Runs a kernel, which may overwrite the inputs whose names are `donated`."""

    def tracing(self) -> bool:
        """Returns whether a function is being traced, and not run eagerly."""

    def running_batch(self) -> int | None:
        """Returns the size of an unknown batch, if Keras knows it. JAX has no unknown ones."""

    def differentiating(self) -> bool:
        """Returns whether a gradient of what is being called now is likely to be taken."""

    def compiling(self) -> bool:
        """Returns whether XLA will compile what is being traced."""

    def as_called(self, function: Callable[..., Any], caller: str) -> Callable[..., Any]:
        """Returns a function as code in the module `caller` would run it: AutoGraph converts it."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function of tensors that XLA compiles."""

    def replayed(self, function: ListFunction) -> ListFunction:
        """Returns a pure function as it is cheapest for the host to run at every step."""

    def exporting(self) -> bool:
        """Returns whether what is being traced is for a file that must hold standard ops."""

    def deterministic(self) -> bool:
        """Returns whether the user asked for results that repeat bit for bit."""

    def checks_numerics(self) -> bool:
        """Returns whether a debugger looks for NaN in the result of each op."""

    def allows_tf32(self) -> bool:
        """Returns whether a float32 product may round its operands."""

    def has_float64(self) -> bool:
        """Returns whether tensors can have 64 bits."""

    def out_of_memory(self, error: Exception) -> bool:
        """Returns whether an error says that the device's memory ran out."""

    def vjp(self, function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> Any:
        """Returns the gradients of `function(*inputs)`, given those of its outputs."""

    def with_gradient_of(
        self, reference: Reference, inputs: Sequence[Tensor], compute: Any
    ) -> list[Tensor]:
        """Returns `compute(*inputs)`, which equals and is differentiated as the reference."""

    def custom_gradient(
        self,
        forward: Forward,
        reference: Reference,
        inputs: Sequence[Tensor],
        hands_on: bool = False,
    ) -> Any:
        """Returns a pass's outputs and side results. Higher derivatives are the reference's.

        `hands_on` is as in `Region`.
        """

    def checkpoint(self, function: Reference, inputs: Sequence[Tensor]) -> Any:
        """Returns a function's outputs and side results. The backward pass calls it again."""

    def scan(self, step: Callable[[Any, Any], Any], state: Any, chunks: Any) -> Any:
        """As `jax.lax.scan`, over dictionaries of tensors with at least one chunk."""

    def wide_matmul(self, x: Tensor, y: Tensor) -> Tensor:
        """Multiplies two matrices, and gives the result in their wide dtype."""

    def counted_labels(self, labels: Tensor, classes: int) -> Tensor:
        """Returns which labels the backend's cross-entropy counts, or fails where that does."""

    def primals(self, x: Tensor) -> list[Tensor]:
        """Returns a tensor, and then what it is outside each gradient that is being traced."""

    def replica(self) -> Tensor:
        """As `native.replica`."""

    def shards(self, rows: Sequence[Tensor], whole: Sequence[Tensor]) -> int:
        """Returns how many ways devices split the batch of `rows`, if that is still whole here.

        It is zero if they may split those in another way, or any of the tensors in `whole`.
        """

    def per_shard(self, function: Callable[[Any, Any], Any], rows: Any, whole: Any) -> Any:
        """Runs `function(rows, whole)` on each shard of the rows. It returns such a pair too."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums a tensor over the replicas or shards."""

    def seed_operand(self, words: Any) -> Tensor:
        """Returns two seed words, ints or a tensor, as the kernels take them on this replica."""

    def shard_seed(self, seed: Tensor) -> Tensor:
        """Makes such a seed differ between shards. Only a backend that has those needs it."""

    def fresh_seed(self) -> Tensor:
        """Returns two words that differ at each run, and that need no variable."""

    def uniform(self, shape: Any, seed: Tensor, low: float, high: float, dtype: str) -> Tensor:
        """Draws from a seed operand. Only a backend that has replicas needs it."""

    def padded_conv(
        self, x: Tensor, kernel: Tensor, strides: Sequence[int], pads: Sequence[int]
    ) -> Tensor:
        """Convolves with zeros on both sides of the height and the width, and no padded copy."""

    def conv_grad(
        self, grad: Tensor, x: Tensor, kernel: Tensor, window: Window, depthwise: bool, of_x: bool
    ) -> Tensor:
        """Returns a convolution's gradient. Only a backend that prunes no ops needs it."""

    def strides_of(
        self, function: ListFunction, inputs: Sequence[Tensor], shapes: Sequence[Any], known: Orders
    ) -> list[Strides]:
        """Returns those of a function's first results, of these shapes. Only PyTorch has any."""

    def with_strides(self, x: Tensor, strides: Strides | None) -> Tensor:
        """Returns a tensor, or a copy with these strides if they put its axes in another order."""

    def is_hooked(self, layer: keras.Layer) -> bool:
        """Returns whether any hook watches a layer's calls. Only PyTorch has those."""

    def is_converted(self, x: Any, dtype: str | None) -> bool:
        """Returns whether Keras would hand this back as it is. An eager step asks, to save time."""

    def move_in_place(self, moves: Sequence[tuple[keras.Variable, Tensor, float, int]]) -> bool:
        """Moves averages toward tensors by their momenta, if an eager step can do all at once."""

    def never_empty(self, function: Callable[..., Any], x: Tensor, shape: Sequence[Any]) -> Tensor:
        """Returns `function(x)`, of this shape, where `x` may turn out to be empty at run time."""

    def with_shape(self, name: str, x: Tensor, shape: Sequence[Any]) -> Tensor:
        """Returns an argument, which fails at run time unless it has these sizes."""

    def scratch(self, shape: Sequence[int], dtype: str) -> Any:
        """Returns a DLPack capsule of random numbers on the first GPU, also while tracing."""

    def name_scope(self, name: str) -> AbstractContextManager[Any]:
        """Names the ops within it for a profiler."""


@functools.cache
def backend() -> Adapter:
    """Returns the adapter for the Keras backend in use."""
    if (name := keras.backend.backend()) not in BACKENDS:
        raise NotImplementedError(f"This needs a backend with gradients. Received: {name}")
    return cast(Adapter, importlib.import_module(f"keras_fused.native.{name}"))


def call(kernel: str, **arguments: Any) -> Any:
    """Runs a kernel on its inputs and attributes, and returns its outputs as a named tuple.

    An input that is left out or `None` is absent, and an attribute that is left out is zero.
    """
    return backend().call(kernel, arguments)


def replica() -> Tensor:
    """Returns the number of the replica or the process that is running, or `None` if alone."""
    has_replicas = keras.backend.backend() in ("tensorflow", "torch")
    return backend().replica() if has_replicas else None


def is_eager_backend() -> bool:
    """Returns whether steps run op by op, so that no compiler prunes them or frees their memory."""
    return bool(keras.backend.backend() == "torch")


def gradient_of(kernel: str) -> Callable[[GradientRule], GradientRule]:
    """Registers the decorated function as a kernel's gradient."""
    return lambda rule: GRADIENT_RULES.setdefault(kernel, rule)


def without_autograph(function: F) -> F:
    """Keeps TensorFlow's AutoGraph from converting a function, and all that it calls."""
    vars(function)["autograph_info__"] = None
    return function


def real(value: float) -> int:
    """Encodes a real attribute, which travels as the bits of its float64."""
    return int(struct.unpack("q", struct.pack("d", value))[0])
