"""JAX's primitives in the terms of `native.recording`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from keras_fused.native.recording import Step, Var

_KINDS = {"convert_element_type": "cast", "reduce_sum": "sum", "concatenate": "concat"}
_KINDS |= {"dot_general": "matmul", "conv_general_dilated": "conv"}


def describe(step: Step, name: str, params: Any, outputs: Sequence[Var]) -> None:
    """Fills in the kind and the settings of a primitive's step."""
    step.kind = _KINDS.get(name, name)
    match name:
        case "integer_pow":
            step.kind = {2: "square", -1: "reciprocal"}.get(params["y"], "integer_pow")
            step.settings = {"exponent": params["y"]}
        case "reshape" | "broadcast_in_dim" | "squeeze":
            keeps = math.prod(step.inputs[0].shape) == math.prod(outputs[0].shape)  # type: ignore[arg-type]
            axes = tuple(params.get("broadcast_dimensions", ()))
            is_ordered = axes == tuple(sorted(axes)) and (
                name != "reshape" or not params["dimensions"]
            )
            step.kind = "reshape" if keeps and is_ordered else "permuted"
            if name == "broadcast_in_dim" and step.kind != "reshape":
                step.kind, step.settings = "broadcast", {"axes": axes}
        case "select_n" if len(step.inputs) == 3 and step.inputs[0].dtype == "bool":
            step.kind, step.operands = "select", [step.inputs[i] for i in (0, 2, 1)]
        case "dot_general":
            step.settings = {"labels": _labels(step, params)}
        case "reduce_sum":
            step.settings = {"axes": tuple(params["axes"])}
        case "transpose":
            step.settings = {"order": tuple(params["permutation"])}
        case "slice" if step.inputs[0].shape[:-1] == outputs[0].shape[:-1] and outputs[0].shape:
            if set(params["strides"] or [1]) == {1}:
                step.kind, step.settings = "columns", {"start": params["start_indices"][-1]}
        case "concatenate" | "split" | "stack":
            step.settings = {"axis": params.get("dimension", params.get("axis"))}


def _labels(step: Step, params: Any) -> list[list[Any]] | None:
    """Returns none if the product asks for a precision of its own."""
    usual = (None, jax.lax.Precision.DEFAULT, jax.config.jax_default_matmul_precision)
    if any(
        each not in usual and getattr(each, "name", "").lower() not in usual
        for each in jax.tree.leaves(params["precision"])
    ):
        return None
    summed, shared = params["dimension_numbers"]
    sides = []
    for side, x in enumerate(step.inputs):
        named = {axis: ("sum", i) for i, axis in enumerate(summed[side])}
        named |= {axis: ("batch", i) for i, axis in enumerate(shared[side])}
        sides.append([named.get(axis, (side, axis)) for axis in range(len(x.shape))])
    free = [label for labels in sides for label in labels if label[0] in (0, 1)]
    return [*sides, [*(("batch", i) for i in range(len(shared[0]))), *free]]


def describe_call(jaxpr: Any) -> tuple[str, dict[str, Any]]:
    """A function with its own derivative, such as ReLU, is told by where both were written."""
    if [each.primitive.name for each in jaxpr.eqns] != ["custom_jvp_call"]:
        return "call", {}
    params = jaxpr.eqns[0].params
    inner = params["call_jaxpr"].jaxpr
    rules = (each.debug_info.func_src_info for each in (inner, params["jvp_jaxpr_fun"]))
    names = (each.primitive.name for each in inner.eqns)
    return "custom_jvp", {"rules": (*rules, *names), "axes": list(_reduced_axes(inner))}


def _reduced_axes(jaxpr: Any) -> Iterator[tuple[int, ...]]:
    for each in jaxpr.eqns:
        if "axes" in each.params:
            yield tuple(each.params["axes"])
        for inner in [each.params["jaxpr"].jaxpr] if each.primitive.name == "jit" else ():
            yield from _reduced_axes(inner)
