"""Records ATen ops and launches, and writes a Python function that runs them again."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from keras_fused.native.adapter import ListFunction, Tensor
from keras_fused.native.torch.forms import mapped
from keras_fused.native.torch.kinds import current_gpu

_aten = torch.ops.aten
_guards: Any = torch._C._dynamo.guards  # whose stubs lack what Inductor takes from it
_LARGEST_SHARED = 32 << 20  # bytes of a workspace that is held from the first launch to the last

# Such an op gives something else at the next call, or lets Python see the elements of a tensor.
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}
# These take the same arguments as their ATen ops, and half as long to call.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: torch.add,
    _aten.sub.Tensor: torch.sub,
    _aten.mul.Tensor: torch.mul,
    _aten.sum.dim_IntList: torch.sum,
    _aten.mm.default: torch.mm,
    _aten.cat.default: torch.cat,
    _aten.clone.default: torch.clone,
    _aten.copy_.default: torch.Tensor.copy_,
    _aten.convolution.default: torch.convolution,
}
# Inductor's generated code allocates with these, on the current device.
_ALLOCATORS = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}


def note(launch: Callable[..., None], tensors: Sequence[Tensor]) -> None:
    """Adds a launch to whatever is being recorded. The last tensor is its workspace."""
    if isinstance(tape := _get_current_dispatch_mode(), Tape):
        tape.add_launch(launch, tensors)


class _Place(NamedTuple):
    """A tensor is that of a node, or a view that starts `offset` elements after that."""

    node: fx.Node
    offset: int | None = None


class Tape(TorchDispatchMode):
    """A chain of views becomes one, which is made only if an op or the caller takes it."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._graph, self._places, self._is_repeatable = fx.Graph(), WeakIdKeyDictionary(), True
        self._effects: set[fx.Node] = set()
        self._workspaces: dict[torch.device, fx.Node] = {}
        self._name(list(inputs), given := self._graph.placeholder("tensors"))
        self._effects.add(self._graph.call_method("clear", (given,)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._is_repeatable &= op.namespace == "aten" and _UNREPEATABLE.isdisjoint(op.tags)
        symbols = mapped(self._node_of, (tuple(args), kwargs))  # before any is changed in place
        found = op(*args, **kwargs)
        if (op.is_view or op is _aten._unsafe_view.default) and self._note_views(args[0], found):
            return found
        node = self._call(op, args, found, *symbols)
        self._effects.update([node] * (op._schema.is_mutable or not op._schema.returns))
        self._name(found, node)
        return found

    def _call(self, op: Any, given: Any, found: Any, args: Any, kwargs: Any) -> fx.Node:
        if op is _aten.empty.memory_format and _is_on_current_device(found):
            form = tuple(found.shape), found.stride(), found.dtype
            return self._graph.call_function(_ALLOCATORS[found.device.type], form)
        is_copy = op is _aten._to_copy.default and "memory_format" not in kwargs
        if is_copy and found.device == given[0].device and found.dtype != given[0].dtype:
            return self._graph.call_method("to", (args[0], found.dtype))
        return self._graph.call_function(_BINDINGS.get(op, op), args, kwargs)

    def _note_views(self, x: Tensor, found: Any) -> bool:
        views = found if isinstance(found, list) else [found]
        are_plain = all(y.dtype == x.dtype and not (y.is_neg() or x.is_neg()) for y in views)
        if not (are_plain and x in self._places):
            return False
        place = self._places[x]
        for y in views:
            offset = y.storage_offset() - x.storage_offset()
            is_same = (y.shape, y.stride(), offset) == (x.shape, x.stride(), 0)
            self._places[y] = place if is_same else _Place(place.node, offset + (place.offset or 0))
        return True

    def add_launch(self, launch: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        """A launch takes only addresses, and so needs no view that starts where its base does."""
        *operands, workspace = tensors
        nodes = [self._node_of(x, for_address=True) for x in operands]
        self._effects.add(self._graph.call_function(launch, (*nodes, self._shared(workspace))))

    def _shared(self, workspace: Tensor) -> fx.Node:
        """The launches run one after another, so the first one's workspace grows to serve all."""
        own = self._node_of(workspace)
        if workspace.numel() > _LARGEST_SHARED or own.target not in _ALLOCATORS.values():
            return own
        shared = self._workspaces.setdefault(workspace.device, own)
        shared.update_arg(0, max(shared.args[0], own.args[0]))
        return shared

    def _node_of(self, x: Any, for_address: bool = False, view: Any = None) -> Any:
        """A tensor that no op gave was made from Python's data."""
        if not isinstance(x, torch.Tensor):
            return x
        self._is_repeatable &= x in self._places
        node, offset = self._places.get(x, (None, None))
        if offset is None or (for_address and not offset):
            return node
        form = node, tuple(x.shape), x.stride(), offset
        return self._graph.call_function(view or _guards._reinterpret_tensor, form)

    def _name(self, found: Any, node: fx.Node) -> None:
        if isinstance(found, torch.Tensor):
            self._places[found] = _Place(node)
        for index, each in enumerate(found) if isinstance(found, tuple | list) else ():
            self._name(each, self._graph.call_function(operator.getitem, (node, index)))

    def function(self, results: list[Tensor]) -> ListFunction | None:
        """Returns what runs the ops again, if that gives what the recorded function would."""
        self._graph.output(mapped(functools.partial(self._node_of, view=_watched_view), results))
        if not self._is_repeatable:
            return None
        self._graph.eliminate_dead_code(lambda x: x in self._effects or not x.op.startswith("call"))
        code = self._graph.python_code("self")  # whose text a `GraphModule` would keep for good
        exec(code.src, code.globals)
        return functools.partial(code.globals.pop("forward"), None)


def _is_on_current_device(x: Tensor) -> bool:
    return bool(x.is_cpu or (x.is_cuda and x.get_device() == current_gpu()))


def _watched_view(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Returns one that shares the version of `x`, so that autograd notices a change to either."""
    return x.as_strided(shape, strides, x.storage_offset() + offset)
