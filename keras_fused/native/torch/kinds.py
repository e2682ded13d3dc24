"""PyTorch's functions in the terms of `native.recording`, and which of them can be deferred."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from keras_fused.native.recording import Step, Var

DTYPE_NAMES = {x: str(x)[6:] for x in vars(torch).values() if isinstance(x, torch.dtype)}


def _functions(names: str) -> dict[Any, str]:
    """Finds each name among the functions, the methods and the properties of a tensor."""
    found = {}
    for name in names.split():
        for owner in (torch, torch.Tensor, functional):
            member = getattr(owner, name, None)
            if not isinstance(member, type | torch.dtype | None):
                found[member if callable(member) else getattr(member, "__get__", None)] = name
    return found


_RESHAPES = "reshape view flatten unflatten squeeze unsqueeze contiguous"
# Their results may share memory with their first operand.
VIEWS = _functions(
    f"{_RESHAPES} permute transpose swapaxes movedim moveaxis T mT expand broadcast_to split chunk "
    "unbind narrow detach __getitem__"
)
CASTS = _functions("to float half bfloat16 double")
# They change nothing and draw nothing. Any other op is tried out before it is deferred.
PURE = (VIEWS | CASTS) | _functions(
    "add sub subtract __rsub__ mul multiply div divide true_divide __rdiv__ pow __pow__ __rpow__ "
    "square sqrt rsqrt reciprocal neg negative exp tanh erf erfc clip clamp where masked_fill "
    "eq ne lt le gt ge __eq__ sum mean cat concat concatenate stack tile matmul bmm einsum linear "
    "conv1d conv2d conv3d softmax layer_norm rms_norm scaled_dot_product_attention relu relu6 "
    "leaky_relu elu selu gelu silu sigmoid hardsigmoid hardswish softplus softsign mish"
)
PURE[torch.ops.aten.native_dropout_backward] = "dropout"
LIKE = _functions("zeros_like ones_like full_like empty_like")
# They read no element, and neither the layout in memory nor the autograd graph.
METADATA = LIKE | _functions(
    "shape dtype device ndim layout size dim numel __len__ __hash__ element_size requires_grad "
    "is_meta is_cuda is_cpu is_nested is_sparse is_floating_point is_complex"
)
FILLS = _functions("full as_tensor tensor")
# Each gives what the pure function does, in the memory of its first operand.
IN_PLACE = {
    getattr(torch.Tensor, f"{name}_"): getattr(torch, name)
    for name in ("add", "sub", "mul", "div", "rsqrt", "relu", "clamp", "masked_fill")
}

_SYNONYMS = {"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"}
_SYNONYMS |= {"__pow__": "pow", "negative": "neg", "swapaxes": "transpose", "clamp": "clip"}
_SYNONYMS |= {"cat": "concat", "concatenate": "concat", "bmm": "matmul", "chunk": "split"}
_SYNONYMS |= {"expand": "broadcast", "broadcast_to": "broadcast", "__rsub__": "sub"}
_SYNONYMS |= {"linear": "matmul", "__rdiv__": "div", "where": "select", "softmax": "Softmax"}
_SYNONYMS |= dict.fromkeys(_RESHAPES.split(), "reshape") | dict.fromkeys(CASTS.values(), "cast")
_SYNONYMS |= dict.fromkeys(("conv1d", "conv2d", "conv3d"), "conv")
_ELEMENTWISE = {"add", "sub", "mul", "div", "pow", "square", "sqrt", "rsqrt", "reciprocal", "neg"}
_ELEMENTWISE |= {"tanh", "erf", "erfc", "relu", "relu6", "selu", "silu", "sigmoid", "hardsigmoid"}
_ELEMENTWISE |= {"hardswish", "softplus", "softsign", "mish", "leaky_relu", "elu", "clip"}
_ORDERED_KEYWORDS = {(), ("negative_slope",), ("alpha",), ("min", "max")}


def dtype_of_cast(function: Any, args: Any, kwargs: Any) -> torch.dtype | None:
    """Returns none if the call does more than to change the dtype."""
    x, *rest = args
    if function is not torch.Tensor.to:
        return None if rest or kwargs else getattr(torch, CASTS[function])
    if not kwargs.keys() <= {"device", "dtype"} or len(rest) > 2:
        return None
    dtype = x.dtype
    for each in filter(None, (*rest, *kwargs.values())):
        if isinstance(each, torch.dtype):
            dtype = each
        elif not isinstance(each, str | torch.device) or resolved(each) != x.device:
            return None
    return dtype


def current_gpu() -> int:
    """Unlike `torch.cuda.current_device`, it is quick and does not start CUDA."""
    return torch._C._cuda_getDevice() if torch.cuda.is_initialized() else 0


def resolved(device: str | torch.device) -> torch.device:
    return _with_index(device, current_gpu())


@functools.cache
def _with_index(device: str | torch.device, current: int) -> torch.device:
    device = torch.device(device)
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", current) if is_current else device


def describe(step: Step, function: Any, args: Any, kwargs: Any, number: Callable[..., Var]) -> None:
    """Fills in a step's kind, operands and settings. The arguments hold vars for tensors.

    A call with any argument that this does not account for gets no operands, and so joins nothing.
    """
    name = PURE.get(function, "")
    if not name:
        step.kind = getattr(function, "__name__", "op")
        return
    step.kind = _SYNONYMS.get(name, name)
    given = {key: x for key, x in kwargs.items() if key not in ("inplace", "_stacklevel")}
    try:
        operands = _operands(step, name, function, [*args], given)
    except TypeError:  # from a signature below that does not fit
        operands = []
    if all(isinstance(x, Var | int | float) for x in operands):
        dtype = step.outputs[0].dtype
        step.operands = [x if isinstance(x, Var) else number(x, dtype) for x in operands]


def _operands(step: Step, name: str, function: Any, args: list[Any], kwargs: Any) -> list[Any]:
    x, y, settings = step.inputs[0], step.outputs[0], step.settings
    match step.kind:
        case kind if kind in _ELEMENTWISE:
            is_plain = tuple(kwargs) in _ORDERED_KEYWORDS and not (
                kwargs and kind in ("add", "sub")
            )
            is_plain &= len(args) <= 2 + (kind == "clip")
            return [*args, *kwargs.values()][:: -1 if name.startswith("__r") else 1] * is_plain
        case "gelu":
            settings["approximate"] = kwargs.get("approximate", "none")
        case "reshape" if x.dtype != y.dtype:  # a view of the bits
            return []
        case "cast" | "reshape":
            pass
        case "broadcast":
            settings["axes"] = tuple(range(len(y.shape) - len(x.shape), len(y.shape)))
        case "tile" if len(x.shape) == len(y.shape):
            step.kind, settings["axes"] = "broadcast", tuple(range(len(y.shape)))
            return [x] * all(a in (1, b) for a, b in zip(x.shape, y.shape, strict=True))
        case "layer_norm" | "rms_norm":
            return _norm_operands(step, *args, **kwargs)
        case "select" if not kwargs:
            return [args[1], args[0], *args[2:]] if function is torch.Tensor.where else args
        case "masked_fill" if not kwargs:
            step.kind = "select"
            return [args[1], args[2], args[0]]
        case "matmul" | "einsum" if len(step.inputs) == 2 and name != "linear":
            step.kind, settings["labels"] = "matmul", _labels(step, args[0])
            return [*step.inputs]
        case "concat" | "stack":
            settings["axis"] = _axis(*args, **kwargs) % len(y.shape)
            return [*step.inputs]
        case "split" if len({each.shape for each in step.outputs}) == 1:
            settings["axis"] = _split_axis(*args, **kwargs) % len(x.shape)
        case "Softmax" if x.dtype == y.dtype and x.shape:
            is_last = _softmax_axis(*args, **kwargs) in (-1, len(x.shape) - 1)
            return [x] * is_last
        case "mean" | "sum" if x.dtype == y.dtype and x.shape:
            axes = _reduced_axes(*args, **kwargs) or range(len(x.shape))
            settings["axes"] = tuple(sorted(axis % len(x.shape) for axis in axes))
        case "permute" | "transpose" if x.shape:
            order = _order(name, *args, **kwargs)
            step.kind = "reshape" if sorted(order) == [*order] else "transpose"
            settings.update({"order": order} if step.kind == "transpose" else {})
        case "__getitem__":
            return [x] * _describe_index(step, args[1] if isinstance(args[1], tuple) else args[1:])
        case _:
            return []
    return [x]


def _norm_operands(
    step: Step, x: Var, shape: Any, weight: Any = None, bias: Any = None, eps: Any = None
) -> list[Var]:
    """`rms_norm` has no bias, and so takes its epsilon in that place."""
    bias, eps = (None, bias or eps) if step.kind == "rms_norm" else (bias, eps)
    step.settings.update(epsilon=eps, weights=[weight, bias])
    return [x] * (len(shape) == 1 and eps is not None and step.outputs[0].dtype == x.dtype)


def _axis(tensors: Any, dim: int = 0, *, axis: int = 0) -> int:
    return dim or axis


def _split_axis(tensor: Var, split_size_or_sections: Any, dim: int = 0) -> int:
    return dim


def _softmax_axis(x: Var, dim: int | None, dtype: Any = None) -> int | None:
    return dim


def _reduced_axes(x: Var, dim: Any = None, keepdim: bool = False) -> Any:
    return [dim] if isinstance(dim, int) else dim


def _order(name: str, x: Var, *axes: Any, dims: Any = ()) -> tuple[int, ...]:
    order = list(range(len(x.shape)))
    if name == "permute":
        given = dims or (axes if isinstance(axes[0], int) else axes[0])
        return tuple(order[axis] for axis in given)
    a, b = axes
    order[a], order[b] = order[b], order[a]
    return tuple(order)


def _describe_index(step: Step, index: Any) -> bool:
    """Returns whether it only adds axes, or takes a run of the last one."""
    x, y, whole = step.inputs[0], step.outputs[0], (slice(None), Ellipsis)
    if all(each is None or each in whole for each in index):
        step.kind = "reshape"
        return True
    *others, last = index
    is_last = Ellipsis in others or len(index) == len(x.shape)
    if not (is_last and isinstance(last, slice) and all(each in whole for each in others)):
        return False
    step.kind, step.settings["start"] = "columns", last.indices(x.shape[-1] or 0)[0]
    return last.step in (None, 1) and x.shape[:-1] == y.shape[:-1]


def _labels(step: Step, equation: Any) -> list[list[Any]] | None:
    ranks = [len(x.shape) for x in (*step.inputs, *step.outputs)]
    if not isinstance(equation, str):
        equation = "...ij,...jk->...ik" if min(ranks) > 1 else ""
    terms = [term.partition("...") for term in re.split(",|->", equation.replace(" ", ""))]
    if len(terms) != len(ranks):
        return None
    pairs = zip(terms, ranks, strict=True)
    return [[*a, *range(len(a + b) - rank, 0), *b] for (a, _, b), rank in pairs]
