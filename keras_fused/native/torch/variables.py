"""What a recorder knows of each tensor: its var, whether it is tracked, and any number in it."""

import collections
import numbers
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from keras_fused.native.adapter import Strides, Tensor
from keras_fused.native.recording import Step, Var
from keras_fused.native.torch import kinds
from keras_fused.native.torch.forms import mapped
from keras_fused.native.torch.placeholders import Placeholder

# How the number in a scalar follows from those in an op's operands.
_ON_NUMBERS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ON_NUMBERS |= {"multiply": np.multiply, "div": np.divide, "divide": np.divide, "sqrt": np.sqrt}
_ON_NUMBERS |= {"rsqrt": lambda x: np.power(x, -0.5), "neg": np.negative}


class TorchVar(Var):
    """`base` is the var whose memory it is a view of, if any. `strides` are stock's."""

    is_plain, has_views = True, False
    base: "TorchVar | None" = None
    number: float | None = None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        recorder: Any = None,
        strides: Strides | None = None,
    ) -> None:
        self.strides = strides
        self.shape, self.dtype, self.recorder = tuple(shape), kinds.DTYPE_NAMES[dtype], recorder

    @classmethod
    def number_of(cls, number: float, dtype: str) -> Var:
        """Returns an op's Python number as an operand."""
        x = cls((), getattr(torch, dtype))
        x.number = float(number)
        return x

    def view(self, of: "TorchVar") -> None:
        self.base, of.has_views = of.base or of, True


def memory_of(x: Tensor) -> Any:
    """Returns what all views of one memory have in common, or `None` if that is not dense."""
    return torch._C._storage_address(x) if torch._C._has_storage(x) and not x.is_nested else None


class Variables:
    """The vars of the computed tensors that the steps since the last flush read."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._tracked = weakref.WeakValueDictionary({id(x): x for x in inputs})
        self._vars: dict[int, tuple[Tensor, TorchVar]] = {}
        self._read: set[int] = set()
        self._numbers: dict[int, tuple[Tensor, float]] = {}  # by their memory

    def restart(self, computed: Iterable[Tensor]) -> None:
        self._tracked.update({id(x): x for x in computed})
        self._vars, self._read = {}, set()

    def is_tracked(self, x: Any) -> bool:
        return type(x) is Placeholder or id(x) in self._tracked

    def is_read(self, x: Tensor) -> bool:
        """Returns whether a deferred op reads this tensor's memory."""
        return memory_of(x) in self._read

    def of(self, x: Tensor) -> TorchVar:
        if type(x) is Placeholder:
            return x._fused_var
        if id(x) not in self._vars:
            var = TorchVar(x.shape, x.dtype)
            var.tensor, var.is_tracked, var.number = x, self.is_tracked(x), self._number(x)
            self._vars[id(x)] = x, var
        return self._vars[id(x)][1]

    def read(self, x: Tensor) -> TorchVar:
        """Returns the var of a tensor that a deferred op reads."""
        if type(x) is Placeholder:
            return x._fused_var
        self._read.add(memory_of(x))
        # NumPy can write to memory that it shares, and no op would tell.
        is_shared = type(x) is torch.Tensor and x.is_cpu and not x.untyped_storage().resizable()
        if is_shared and not (x.requires_grad or self.is_tracked(x)):
            self._vars.pop(id(x), None)
            self.of(x).tensor = x.clone()
        return self.of(x)

    def _number(self, x: Any) -> float | None:
        if not isinstance(x, torch.Tensor):
            return float(x) if isinstance(x, numbers.Real) else None
        found = None if x.ndim or x.requires_grad else self._numbers.get(memory_of(x))
        return found[1] if found and found[0] is x else None

    def follow(
        self, function: Any, args: Any, tensors: list[Tensor], found: Any, is_pure: bool
    ) -> None:
        """Takes note of an op that has run."""
        for x in () if is_pure else tensors:
            self._numbers.pop(memory_of(x), None)
        if any(map(self.is_tracked, tensors)):
            mapped(self._track, found)
        elif isinstance(found, torch.Tensor) and not found.ndim and found.is_floating_point():
            operands, rule = args, _ON_NUMBERS.get(kinds.PURE.get(function, ""))
            if function in kinds.FILLS or function in kinds.CASTS:
                operands, rule = args[function is torch.full :][:1], float
            given = list(map(self._number, operands))
            if rule and given and None not in given:
                with np.errstate(all="ignore"):
                    number = np.array(rule(*given)).astype(kinds.DTYPE_NAMES[found.dtype])
                self._numbers[memory_of(found)] = found, float(number)

    def _track(self, x: Any) -> None:
        if type(x) is torch.Tensor:
            self._tracked[id(x)] = x


def forget_producers(steps: Sequence[Step]) -> None:
    """Breaks the cycles that would keep each step's tensors until the next garbage collection."""
    for step in steps:
        for x in step.outputs:
            x.producer = None


def keep_aliases(held: Any) -> set[Var]:
    """Tensors that share memory must go on doing so, since Python may change one of them.

    Returns the vars that own the memory of the held ones.
    """
    counts, owners = collections.Counter(x.base or x for x in held), set()
    for x in held:
        if x.base and (counts[x.base] > 1 or not x.base.producer):
            while x.base:
                x.producer.operands, x = (), x.producer.inputs[0]
        owners.add(x)
    return owners
