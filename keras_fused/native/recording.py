"""What a backend's recorder notes while a `call` is traced, in terms that all backends share.

The code runs as it is written, on the backend's own kind of tensor. A recorder lists the ops that
depend on the call's inputs, and can hand out tensors whose values are defined afterwards.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, Protocol

from keras_fused.ir.nodes import Opaque, Value
from keras_fused.ir.settings import Shape
from keras_fused.native.adapter import Orders, Tensor

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclasses.dataclass(eq=False)
class Scope:
    """One call of a layer or a Keras op.

    Attributes:
        is_open: Whether its ops may join a region.
        is_leaf: Whether it names its ops. Those of a model or a subclass are named by their kind.
        reason: Why it runs as it is, and `kind` is then its `Opaque.kind`.
        is_explained: Whether a node already stands for it in the report.
    """

    name: str
    is_open: bool = True
    is_leaf: bool = False
    reason: str = Opaque.reason
    kind: Any = ""
    is_explained: bool = False

    def path_of(self, name: str) -> str:
        """Returns the full name of something that is called within it."""
        return f"{self.name}/{name}".lstrip("/")


OPEN = Scope("")


class Var:
    """One tensor of a trace. Each backend has a subclass.

    Attributes:
        tensor: The backend's, once there is one.
        is_tracked: Whether it depends on the call's inputs or on a deferred call.
        is_plain: Whether it is dense, of known rank, and of a dtype that does not yield to others.
        number: What all its elements are, if that is known while tracing.
        origin: If it is not tracked, the cast, reshape or broadcast that gave it. That is in no
            list of steps.
    """

    tensor: Tensor = None
    producer: "Step | None" = None
    origin: "Step | None" = None
    is_tracked = False
    is_plain: bool
    shape: Shape
    dtype: str
    number: float | None


@dataclasses.dataclass(eq=False)
class Step:
    """A backend's op, or a deferred call.

    Attributes:
        run: Gives the outputs' tensors from the inputs'.
        repeat: The same, from those and then the `weights`, if the op may run twice.
        kind: Its name. These are alike on all backends: add, sub, mul, div, pow, square, sqrt,
            rsqrt, reciprocal, neg, tanh, erf, erfc, cast, reshape, conv, select (of a condition and
            what true and false give), sum and mean (with `axes`), broadcast (with the `axes` that
            the input's become), transpose (with `order`), concat, stack and split (with `axis`),
            columns (a run of the last axis, from `start`), layer_norm and rms_norm (over the last
            axis, with `epsilon` and the vars of their `weights`), and
            matmul (with `labels` for the axes of both operands and the output, as in an einsum).
        operands: The inputs that are data, in an op of a known kind. The others are in `settings`.
        is_replaceable: Whether its outputs can be defined as other tensors.
        scope: What the recorder's `scope` was.
        place: The device, and whatever else a region must not reach across.
        source: The file and line of the user's code that made it, if those were asked for.
        key: Is the same for two ops that differ only in their tensors, in an eager step.
    """

    inputs: list[Var]
    outputs: list[Var]
    run: Function
    kind: str = ""
    operands: Sequence[Var] = ()
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_replaceable: bool = True
    scope: Scope = OPEN
    place: Any = None
    source: str = ""
    repeat: Function | None = None
    weights: Sequence[Tensor] = ()
    key: Hashable = None

    def __post_init__(self) -> None:
        for x in self.outputs:
            x.producer, x.is_tracked = self, True

    @property
    def orders(self) -> list[Sequence[Var]]:
        """The operands, in each order that gives the same result."""
        return [self.operands, self.operands[::-1]][: 1 + (self.kind in ("add", "mul"))]


def is_open(step: Step) -> bool:
    """Returns whether a step's operands are known, and it may join a region."""
    return step.scope.is_open and bool(step.operands and step.outputs)


def made_by(x: Var, kind: str) -> Step | None:
    """Returns the open step of some kind that gives a var."""
    return x.producer if x.producer and x.producer.kind == kind and is_open(x.producer) else None


class Recorder(Protocol):
    """Records from `__enter__` to `__exit__`. Then each var that is needed must be defined."""

    steps: list[Step]

    def __init__(self, inputs: Sequence[Tensor], scope: Scope, locate: Callable[[], str]) -> None:
        """`locate` gives each step's `source`."""

    def __enter__(self) -> Any: ...

    def __exit__(self, *error: Any) -> None: ...

    @staticmethod
    def example(function: Callable[..., Tensor], inputs: Sequence[Value]) -> list[Var]:
        """Records a function by itself. Returns the vars of its inputs, and then of its output."""

    def enter(self, scope: Scope) -> None:
        """Sets the scope of the steps from now on."""

    def is_current(self) -> bool:
        """Returns whether ops go to this trace now, and not to a branch, a loop or a function."""

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        """Says why a call on these tensors cannot be deferred now, if so."""

    def tracked(self, x: Any) -> Var | None:
        """Returns the var of any object that is a tracked tensor."""

    def defer(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        outputs: Sequence[Value],
        run: Any,
    ) -> tuple[Step, list[Tensor]]:
        """Stands in for `run([*inputs, *weights])`, of whose outputs the first has a gradient."""

    def strays(self, found: Set[Var]) -> list[Tensor]:
        """Returns the tensors that Python still holds, beyond those of some vars."""

    def placed(self, place: Any) -> AbstractContextManager[Any]:
        """Makes new ops go where those of a step went."""

    def define(self, x: Var, tensor: Tensor) -> Tensor:
        """Gives a var its value, and returns the tensor to go on with."""

    def finish(self) -> None:
        """Drops whatever was neither run nor defined."""

    def final(self, x: Tensor) -> Tensor:
        """Returns what must take the place of a tracked tensor that Python still holds."""


class EagerRecorder(Recorder, Protocol):
    """Records code that runs eagerly, and so must compute its steps whenever that needs a result.

    Its tensors take their values in place. So it has no `strays`, `finish` or `final`.

    Attributes:
        compute: Runs the steps so far, and defines at least these vars, which Python holds.
    """

    compute: Callable[[list[Var]], None]

    def defer(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        outputs: Sequence[Value],
        run: Any,
        orders: Orders | None = None,
    ) -> tuple[Step, list[Tensor]]:
        """With the `orders` that are known of the function, its first output has its strides."""

    def postpone(self, y: Tensor, start: Var) -> Tensor | None:
        """Leaves the steps from a var to a tensor undone until something reads its elements.

        Returns the var's tensor, or `None` if anything else needs those steps.
        """

    def flush(self) -> None:
        """Calls `compute`, and starts a new list of steps."""
