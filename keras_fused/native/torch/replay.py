"""Records the ATen ops and the launches of a function, and from then on runs those alone.

That saves the Python around them, which takes longer than a GPU takes to run them.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from keras_fused.native.adapter import ListFunction, Tensor
from keras_fused.native.torch import modes
from keras_fused.native.torch.forms import mapped

_ALIGNMENT = 16  # bytes, of a kernel's operands
_EMPTY = torch.ops.aten.empty.memory_format

# Such an op gives something else at the next call, or lets Python see the elements of a tensor.
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}


class Replayed:
    """A function that is recorded once it gets tensors of the same forms twice in a row."""

    def __init__(self, function: ListFunction) -> None:
        self._function = function
        self._latest: Any = None
        self._recorded: tuple[Any, ListFunction] = None, function

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        if modes.is_traced():
            return self._function(tensors)
        # A convolution's library decides on the layout of its result.
        forms = [
            *map(_form, tensors),
            torch._C._get_cudnn_enabled(),
            torch._C._get_mkldnn_enabled(),
        ]
        recorded, replay = self._recorded
        if forms == recorded:
            return replay(tensors)
        is_repeated, self._latest = forms == self._latest, forms
        if not is_repeated:
            return self._function(tensors)
        # One tensor may stand for two inputs now, and not at the next call.
        tensors[:] = [x.detach() if isinstance(x, torch.Tensor) else x for x in tensors]
        with _Tape(tensors) as tape:
            results = self._function(tensors)
        self._recorded = forms, tape.function(results) or self._function
        return results


def _form(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return x.shape, x.stride(), x.dtype, x.get_device(), is_addressable(x)


def is_addressable(x: Tensor) -> bool:
    """Returns whether a tensor's memory is aligned, and holds its elements as they are."""
    return not (x.is_neg() or x._is_zerotensor() or x.data_ptr() % _ALIGNMENT)


def note(launch: Callable[..., None], tensors: Sequence[Tensor]) -> None:
    """Adds a kernel's launch to whatever is being recorded."""
    if isinstance(tape := _get_current_dispatch_mode(), _Tape):
        tape.add(launch, tensors, {})


class _Tape(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._graph, self._nodes, self._is_repeatable = fx.Graph(), WeakIdKeyDictionary(), True
        self._name(list(inputs), given := self._graph.placeholder("tensors"))
        self._graph.call_method("clear", (given,))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = op(*args, **kwargs or {})
        self._is_repeatable &= op.namespace == "aten" and _UNREPEATABLE.isdisjoint(op.tags)
        is_alias = op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
        self._name(found, self._node_of(args[0]) if is_alias else self.add(op, args, kwargs or {}))
        return found

    def add(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> fx.Node:
        return self._graph.call_function(function, *mapped(self._node_of, (tuple(args), kwargs)))

    def _node_of(self, x: Any) -> Any:
        """A tensor that no op gave was made from Python's data."""
        if not isinstance(x, torch.Tensor):
            return x
        self._is_repeatable &= x in self._nodes
        return self._nodes.get(x)

    def _name(self, found: Any, node: fx.Node) -> None:
        if isinstance(found, torch.Tensor):
            self._nodes[found] = node
        for index, each in enumerate(found) if isinstance(found, tuple | list) else ():
            self._name(each, self._graph.call_function(operator.getitem, (node, index)))

    def function(self, results: list[Tensor]) -> ListFunction | None:
        """Returns what runs the ops again, if that gives what the recorded function would."""
        self._graph.output(mapped(self._node_of, results))
        if not self._is_repeatable:
            return None
        self._graph.eliminate_dead_code(_has_effect)
        for node in self._graph.find_nodes(op="call_function", target=_EMPTY):
            node.target, node.args, node.kwargs = _allocator(*node.args, **node.kwargs), (), {}
        code = self._graph.python_code("self")  # whose text a `GraphModule` would keep for good
        exec(code.src, code.globals)
        return functools.partial(code.globals.pop("forward"), None)


def _allocator(shape: Sequence[int], **options: Any) -> Callable[[], Tensor]:
    """Most ops of a pass only allocate, which takes ATen's own entry three times as long."""
    shape = tuple(shape)

    def empty() -> Tensor:
        return torch.empty(shape, **options)

    return empty


def _has_effect(node: fx.Node) -> bool:
    """Anything but an op or a choice among its results may have one, as a launch does."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable or not node.target._schema.returns)
    return node.target is not operator.getitem
