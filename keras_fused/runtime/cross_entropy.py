"""A linear head and its cross-entropy, a few thousand rows at a time.

Each chunk's logits become their own gradient in place, and are then multiplied into the gradients
of the input and the kernel. That happens in the forward pass, since the rows' weights are known and
the upstream gradient is one number. So nothing is computed twice.
"""

import itertools
from collections.abc import Collection, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_fused import arguments, native
from keras_fused.native import Backward, Tensor

_CHUNK_BYTES = 1 << 29  # of logits
# Fewer rows would not repay adding to the kernel's gradient, and more would gain nothing.
_FEWEST_ROWS, _MOST_ROWS = 512, 4096
_TILE = 128  # columns of a GEMM
# Lifts small probabilities out of float16's subnormal numbers.
_GAIN = 16.0
MOST_CLASSES = 1 << 23  # since labels travel as float32
OPERANDS = frozenset({"x", "kernel", "bias"})


class Head(NamedTuple):
    """The logits `x @ kernel + bias`, under any soft cap.

    Attributes:
        trained: The operands whose gradient is likely to be asked for. Any other costs a new pass.
        clip: The probabilities are clipped to `[clip, 1 - clip]`.
        renormalizes: Whether they are then divided by their new sum.
    """

    x: Tensor
    kernel: Tensor
    bias: Tensor = None
    soft_cap: float = 0.0
    trained: Set[str] = OPERANDS
    clip: float = 0.0
    renormalizes: bool = False


class CrossEntropy(NamedTuple):
    """`loss` is the weighted sum of the `losses`. Only it has a gradient."""

    loss: Tensor
    losses: Tensor
    predictions: Tensor


def cross_entropy(
    head: Head, labels: Tensor, weights: Tensor, valid: Tensor = None
) -> CrossEntropy:
    """Labels and weights have a number for each row. A row that is not `valid` has no loss."""
    wide, shape = arguments.wide_dtype(head.x), ops.shape(labels)
    labels, weights = ops.stop_gradient(ops.cast(labels, wide)), ops.cast(weights, wide)
    valid = ops.ones_like(labels, "bool") if valid is None else valid
    labels = ops.where(valid, labels, ops.zeros_like(labels))
    valid = valid & native.backend().counted_labels(labels, head.kernel.shape[1])
    labels, weights = (ops.where(valid, each, ops.zeros_like(each)) for each in (labels, weights))
    rows = [
        ops.reshape(head.x, (-1, head.kernel.shape[0])),
        *(ops.reshape(x, (-1,)) for x in (labels, weights)),
    ]
    whole = [head.kernel, *([] if head.bias is None else [head.bias])]
    is_fused = native.enabled(*rows) and native.backend().shards(rows, whole)
    run = _by_kernels if is_fused else _by_reference

    def on_shard(rows: Sequence[Tensor], whole: Sequence[Tensor]) -> tuple[list[Tensor], None]:
        (loss,), side = run(head, *rows, *whole)
        return [loss[None], *side], None

    found = native.backend().per_shard(on_shard, rows, whole) if is_fused else on_shard(rows, whole)
    losses, predictions = (ops.reshape(ops.stop_gradient(x), shape) for x in found[0][1:])
    losses = ops.where(valid, losses, ops.zeros_like(losses))
    return CrossEntropy(ops.sum(found[0][0]), losses, ops.cast(predictions, "int32"))


def _by_reference(
    head: Head, x: Tensor, labels: Tensor, weights: Tensor, kernel: Tensor, bias: Tensor = None
) -> Any:
    logits = arguments.widen(
        _logits(x, *(w if w is None else ops.cast(w, x.dtype) for w in (kernel, bias)))
    )
    if head.soft_cap:
        logits = ops.tanh(logits / head.soft_cap) * head.soft_cap
    logs = ops.log_softmax(logits)
    if head.clip:
        logs = ops.log(ops.clip(ops.exp(logs), head.clip, 1 - head.clip))
        logs = ops.log_softmax(logs) if head.renormalizes else logs
    is_label = ops.cast(labels, "int32")[:, None] == ops.arange(kernel.shape[1])
    losses = -ops.sum(ops.where(is_label, logs, ops.zeros_like(logs)), 1)
    losses = losses * ops.cast(ops.where(ops.any(is_label, 1), 1.0, np.nan), losses.dtype)
    return [ops.sum(losses * weights)], [losses, ops.cast(ops.argmax(logits, 1), losses.dtype)]


def _logits(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return ops.matmul(x, kernel) if bias is None else ops.matmul(x, kernel) + bias


def _by_kernels(head: Head, *operands: Tensor) -> Any:
    names = ("x", "labels", "weights", "kernel", "bias")[: len(operands)]
    early = [name for name in names if name in head.trained]
    head = head._replace(x=None, kernel=None, bias=None)  # so that only `kept` holds any tensor

    def forward(*tensors: Tensor) -> tuple[list[Tensor], Backward, Any]:
        given = dict(zip(names, map(ops.stop_gradient, tensors), strict=True))
        largest = ops.max(ops.abs(given["weights"]), initial=0)
        unit = ops.where(largest > 0, largest, ops.ones_like(largest)) / _GAIN
        scaled = given | {"weights": given["weights"] / unit}
        found = _scan(head, early, **scaled)
        loss = ops.sum(found["losses"] * given["weights"])
        kept = [unit, found["losses"], *scaled.values(), *(found[name] for name in early)]
        return [loss], Backward(backward, kept), [found["losses"], found["predictions"]]

    def backward(kept: list[Tensor], grads: Sequence[Tensor], wanted: Any) -> list[Tensor]:
        unit, losses, *rest = kept
        scaled = dict(zip(names, rest[: len(names)], strict=True))
        found = dict(zip(early, rest[len(names) :], strict=True))
        asked = set(itertools.compress(names, wanted))
        # A compiler prunes this pass, unless a gradient is asked for against expectation.
        if late := (asked & OPERANDS) - head.trained:
            found |= _scan(head, late, **scaled)
        terms = {name: arguments.widen(found[name]) * unit for name in asked & OPERANDS}
        terms |= {"weights": losses} if "weights" in asked else {}
        return [
            ops.cast(terms[name] * grads[0], x.dtype) if name in terms else None
            for name, x in scaled.items()
        ]

    def reference(*tensors: Tensor) -> Any:
        return _by_reference(head, *tensors)

    return native.backend().custom_gradient(forward, reference, operands)


def _scan(
    head: Head,
    wanted: Collection[str],
    x: Tensor,
    kernel: Tensor,
    bias: Tensor = None,
    **rows: Tensor,
) -> dict[str, Tensor]:
    """Returns the `losses`, the `predictions` and the gradients of some operands, by name."""
    backend, classes, wide = native.backend(), kernel.shape[1], arguments.wide_dtype(x)
    kernel = ops.pad(ops.cast(kernel, x.dtype), [(0, 0), (0, -classes % _TILE)])
    bias = None if bias is None else ops.pad(ops.cast(bias, x.dtype), [(0, -classes % _TILE)])
    settings = {"classes": classes, "renormalizes": head.renormalizes}
    settings |= {"soft_cap": native.real(head.soft_cap), "clip": native.real(head.clip)}

    def step(sums: dict[str, Tensor], chunk: dict[str, Tensor]) -> tuple[Any, Any]:
        operands = {"logits": _logits(chunk["x"], kernel, bias), "labels": chunk["labels"]}
        operands |= {"weights": chunk["weights"]} if wanted else {}
        name = "CrossEntropyGrad" if wanted else "CrossEntropy"
        found = backend.call(name, operands | settings, donated={"logits"})
        own, sums = {"losses": found.losses, "predictions": found.predictions}, dict(sums)
        if "x" in wanted:
            own["x"] = ops.matmul(found.grad, ops.transpose(kernel))
        if "kernel" in wanted:
            sums["kernel"] += backend.wide_matmul(ops.transpose(chunk["x"]), found.grad)
        if "bias" in wanted:
            sums["bias"] += ops.sum(arguments.widen(found.grad), 0)
        return sums, own

    count = ops.shape(x)[0]
    limit = _CHUNK_BYTES // (kernel.shape[1] * np.dtype(arguments.dtype_of(x)).itemsize)
    limit //= 1 if "kernel" in wanted else 2  # since no sum over the chunks is to be repaid
    chunks = (count - 1) // int(np.clip(limit, _FEWEST_ROWS, _MOST_ROWS)) + 1
    chunks = max(chunks, 1) if isinstance(chunks, int) else ops.maximum(chunks, 1)
    size = (count + 8 * chunks - 1) // (8 * chunks) * 8

    def chunked(each: Tensor) -> Tensor:
        padded = ops.pad(each, [(0, chunks * size - count), *[(0, 0)] * (len(each.shape) - 1)])
        return ops.reshape(padded, (chunks, size, *each.shape[1:]))

    weights = {"kernel": kernel, "bias": bias}
    start = {name: ops.zeros(w.shape, wide) for name, w in weights.items() if name in wanted}
    sums, stacked = backend.scan(step, start, {k: chunked(v) for k, v in (rows | {"x": x}).items()})
    found = {k: ops.reshape(v, (-1, *v.shape[2:]))[:count] for k, v in stacked.items()}
    return found | {name: total[..., :classes] for name, total in sums.items()}
