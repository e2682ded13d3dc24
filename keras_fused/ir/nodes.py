"""The nodes of a graph. Each holds its settings, and refers to its operands and weights."""

import dataclasses
from typing import Literal, NamedTuple, dataclass_transform

from keras_fused.ir.settings import Function, Layout, Scoring, Shape, Window

FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor. Only weights and the inputs of a graph have names."""

    shape: Shape
    dtype: str
    name: str = ""

    @property
    def wide(self) -> str:
        """The dtype that arithmetic on it is done in."""
        return "float64" if self.dtype == "float64" else "float32"

    def spatial_axes(self, channels: int) -> list[int]:
        """Returns all axes but the batch's and that of the channels."""
        return [axis for axis in range(1, len(self.shape)) if axis != channels]

    def like(self, shape: Shape | None = None, dtype: str | None = None) -> "Value":
        """Returns a new value, which differs from this one in what is given."""
        return Value(self.shape if shape is None else tuple(shape), dtype or self.dtype)

    @property
    def width(self) -> int:
        """The size of its last axis, or zero if that is unknown."""
        return self.shape[-1] or 0

    def with_width(self, width: int | None) -> "Value":
        return self.like((*self.shape[:-1], width))

    def per_channel(self, *rows: int | None) -> "Value":
        """Returns a new wide value, with a number for each channel of its last axis in each row."""
        return Value((*rows, self.shape[-1]), self.wide)


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One step of a computation. `name` is that of the layer, which may have several nodes."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

    @property
    def input(self) -> Value:
        return self.inputs[0]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def weights(self) -> list[Value]:
        return []


class Lora(NamedTuple):
    """Adds `scale * a @ b` to a kernel."""

    a: Value
    b: Value
    scale: float


class Conv(Node):
    """A convolution of any rank, with the channels along `axis`. Of rank zero, it is a `Dense`.

    Only a `Dense` has `lora`. A `frozen` kernel's gradient is unlikely to be asked for, but may be.
    """

    axis: int
    kernel: Value
    window: Window
    depthwise: bool = False
    frozen: bool = False
    lora: Lora | None = None

    @property
    def weights(self) -> list[Value]:
        return [self.kernel, self.lora.a, self.lora.b] if self.lora else [self.kernel]


class Bias(Node):
    """Adds a number to each channel."""

    axis: int
    bias: Value

    @property
    def weights(self) -> list[Value]:
        return [self.bias]


class Moments(NamedTuple):
    """Each channel's mean and biased variance. `rows` is zero if the batch was empty."""

    mean: Value
    variance: Value
    rows: Value


class Norm(Node):
    """Batch norm, in one of four modes.

    Attributes:
        mode: `"batch"` normalises by the batch's moments, and `"measure"` only takes them.
            `"frozen"` normalises by `statistics`, a mean and a variance. `"given"` is told the
            batch's mean and inverse deviation there, and optionally its own scale and offset.
        moments: Where the first two modes leave what they measured.
        synchronized: Whether the batch is that of all replicas.
    """

    axis: int
    mode: Literal["batch", "measure", "frozen", "given"]
    gamma: Value
    beta: Value
    epsilon: float = 0.0
    statistics: tuple[Value, ...] = ()
    moments: Moments | None = None
    synchronized: bool = False

    @property
    def weights(self) -> list[Value]:
        return [self.gamma, self.beta, *self.statistics]


class GroupNorm(Node):
    axis: int
    groups: int
    gamma: Value
    beta: Value
    epsilon: float

    @property
    def weights(self) -> list[Value]:
        return [self.gamma, self.beta]


class LayerNorm(Node):
    """Over the last axis. Unless it `centers`, it is an RMS norm."""

    epsilon: float
    centers: bool
    gamma: Value
    beta: Value | None = None

    @property
    def weights(self) -> list[Value]:
        return [self.gamma, self.beta] if self.beta else [self.gamma]


class Seed(NamedTuple):
    """A generator's two words, of `dtype`, in 16-bit pieces."""

    pieces: Value
    dtype: str


class Activation(Node):
    """Only a PReLU has `alpha`, with a number for each channel of the last axis.

    Only an RReLU in training has a `seed`.
    """

    function: Function
    alpha: Value | None = None
    seed: Seed | None = None

    @property
    def weights(self) -> list[Value]:
        return [self.alpha] if self.alpha else [self.seed.pieces] if self.seed else []


class Add(Node):
    """The sum of two tensors of one shape. Where the batch is unknown, one's may turn out 1."""


class Multiply(Node):
    """Their product."""


class Scale(Node):
    """A tensor times a gate, which has one number for each channel of each sample."""

    axis: int


class Offset(Node):
    """A tensor plus one number for each channel of each sample, such as a time embedding."""

    axis: int


class Rescale(Node):
    """A tensor times a `factor` that stems from no input, and is the same for all its pixels.

    That is a number, a learnt one for each channel of the last axis, or a mask over the samples.
    """

    factor: Value
    is_number: bool

    @property
    def weights(self) -> list[Value]:
        return [self.factor]


class Shift(Node):
    """Adds a number."""

    amount: float


class Dropout(Node):
    """An active dropout. Its mask has `noise_shape`, in which `None` is the input's size."""

    rate: float
    noise_shape: Shape
    seed: Seed

    @property
    def boost(self) -> float:
        """The factor on what it keeps."""
        return 1 / (1 - self.rate)

    @property
    def weights(self) -> list[Value]:
        return [self.seed.pieces]


class Attention(Node):
    """Its inputs are the queries, keys and values, then any biases, and then any masks.

    The first three are (batch, length, heads, depth). The others broadcast to (batch, heads,
    queries, keys). For each mask, `hides` says whether it is true where a key is hidden.
    `by_cudnn` says whether the stock call would use cuDNN's flash attention where that can run.
    """

    scoring: Scoring
    hides: tuple[bool, ...] = ()
    seed: Seed | None = None
    by_cudnn: bool = False

    @property
    def biases(self) -> tuple[Value, ...]:
        return self.inputs[3 : len(self.inputs) - len(self.hides)]

    @property
    def masks(self) -> tuple[Value, ...]:
        return self.inputs[len(self.inputs) - len(self.hides) :]

    @property
    def weights(self) -> list[Value]:
        return [self.seed.pieces] if self.seed else []


class Rotary(Node):
    """`x * cos + concatenate([-x2, x1]) * sin`, of the halves of each head of `x`.

    That is (batch, length, heads, depth). `cos` and `sin` broadcast to it, and have one head.
    """


class Pad(Node):
    """Zeros around the spatial axes."""

    axis: int
    zeros: tuple[tuple[int, int], ...]


class Pool(Node):
    """The largest or the average in each window. Explicit padding is zeros, as from a `Pad`."""

    axis: int
    window: Window
    average: bool = False


class Mean(Node):
    """The mean of each channel of each sample. The output may keep the other axes, of size 1."""

    axis: int


class Upsample(Node):
    """Repeats each pixel along the spatial axes."""

    axis: int
    sizes: tuple[int, ...]


class Bilinear(Node):
    """Upsamples an image of a known size by interpolating."""

    axis: int
    sizes: tuple[int, ...]


class Concat(Node):
    axis: int


class Split(Node):
    """Cuts a tensor into equal slices."""

    axis: int


class Shuffle(Node):
    axis: int
    groups: int


class Reshape(Node):
    """Gives each sample the output's shape. Unknown sizes lead both shapes, and stay."""


class Rearrange(Node):
    """Splits axes into elementary ones of some `sizes`, permutes those, and merges them again."""

    source: Layout
    target: Layout
    sizes: Shape


class Transpose(Node):
    order: tuple[int, ...]


class Cast(Node):
    """Converts to the output's dtype."""


class Opaque(Node):
    """Anything else. It runs as it was written, and `reason` says why.

    `kind` tells the planner what XLA could merge with it, and the report what is worth a line.
    """

    reason: str = "the kernels have no form of it"
    kind: Literal["", "activation", "product", "norm", "notable"] = ""
