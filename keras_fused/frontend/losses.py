"""Gives a compiled model's cross-entropy and accuracy the head in place of its logits.

A traced output is marked with its head. Keras's own loss still applies masks, sample weights and
the reduction. Those are linear in the rows' losses, so their gradient is the rows' weights.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_fused import arguments, native
from keras_fused.frontend import hooks, kinds
from keras_fused.native import Tensor
from keras_fused.runtime.cross_entropy import Head, cross_entropy

_MARK = "_keras_fused_head"
# A tape can be asked for the gradient of any tensor, and the logits would have none. So there the
# loss is fused only if Keras's own step calls it.
_HAS_TAPES = keras.backend.backend() != "jax"
_SPARSE = keras.losses.sparse_categorical_crossentropy


@dataclasses.dataclass
class _Mark:
    head: Head | None
    has_softmax: bool = False
    predictions: Tensor = None


def mark(model: keras.Layer, output: Tensor, head: Head, has_softmax: bool) -> None:
    """Notes an output's head, and has the model's loss and metrics look for such notes."""
    hooks.set_attribute(output, _MARK, _Mark(head, has_softmax))
    hooks.wrap_losses(model, _Loss)
    hooks.wrap_metrics(model, _with_predictions)


def why_unfused(model: keras.Model, has_softmax: bool) -> str | None:
    """Says why no loss of a compiled model can be fused with such a head."""
    given = (keras.losses.get(each) for each in tree.flatten(model.loss) if each is not None)
    fits = (has_softmax if each is _SPARSE else _settings(each, has_softmax) for each in given)
    # On PyTorch, no other loss may get logits that are not computed yet.
    if not (all if native.is_eager_backend() and model.loss else any)(fits):
        return "its output is kept whole, since the loss is no plain sparse cross-entropy"
    for name in ("train_step", "compute_loss") if _HAS_TAPES else ():
        if not kinds.is_stock(getattr(model, name)):
            return f"your `{name}` may ask for its gradient. Call `ops.linear_cross_entropy` there"
    return None


def _settings(loss: Any, has_softmax: bool) -> dict[str, Any] | None:
    """Returns those of a sparse cross-entropy that the kernel accounts for in full."""
    function, given = hooks.function_of(loss)
    if function is not _SPARSE or not kinds.is_stock(type(loss)) or "call" in vars(loss):
        return None
    settings = {"from_logits": False, "ignore_class": None} | given
    is_plain = settings.pop("axis", -1) == -1 and not settings.pop("label_smoothing", 0)
    is_reduced = loss.reduction not in (None, "none") and loss.dtype in ("float32", "float64")
    fits = len(settings) == 2 and bool(settings["from_logits"]) != has_softmax
    return settings if is_plain and is_reduced and fits else None


@dataclasses.dataclass
class _Loss:
    """Stands in for a loss. Any output without a mark goes to that."""

    stock: Any

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        loss, found = self.stock, hooks.attribute(y_pred, _MARK) if ops.is_tensor(y_pred) else None
        is_hidden = not _HAS_TAPES or kinds.is_called_by("train_step", "test_step")
        settings = found and is_hidden and _settings(loss, found.has_softmax)
        if (
            not (found and found.head and settings)
            or (labels := _labels(y_true, y_pred, loss.dtype)) is None
        ):
            return loss(y_true, y_pred, sample_weight)
        ignored = settings["ignore_class"]
        valid = None if ignored is None else ops.not_equal(labels, ops.cast(ignored, loss.dtype))

        def reduced(losses: Tensor) -> Tensor:
            def call(*_: Any) -> Tensor:
                if valid is None:
                    return losses
                counted = ops.where(valid, losses, ops.zeros_like(losses))
                hooks.set_attribute(counted, "_keras_mask", valid)
                return counted

            return hooks.copy_of(loss, call=call)(y_true, y_pred, sample_weight)

        (weights,) = native.backend().vjp(
            reduced, [ops.zeros_like(labels)], ops.ones((), loss.dtype)
        )
        head = _clipped(found.head, y_pred, loss.dtype, valid) if found.has_softmax else found.head
        total, _, predictions = cross_entropy(head, labels, weights, valid)
        # On JAX the metrics see the output after it has left the gradient's trace.
        for output in native.backend().primals(y_pred):
            known = _Mark(None, predictions=native.backend().primals(predictions)[-1])
            hooks.set_attribute(output, _MARK, known)
        return ops.cast(total, loss.dtype)


def _labels(y_true: Any, y_pred: Tensor, dtype: str) -> Tensor:
    """Returns them with one number for each row, or `None` if they may not fit."""
    if not ops.is_tensor(y_true) or not hasattr(y_true, "ndim") or y_true.ndim is None:
        return None
    labels = ops.cast(y_true, dtype)
    if labels.ndim == y_pred.ndim and labels.shape[-1] == 1:
        labels = ops.squeeze(labels, -1)
    pairs = zip(labels.shape, y_pred.shape, strict=False)
    fits = labels.ndim == y_pred.ndim - 1 and all(a == b or None in (a, b) for a, b in pairs)
    return labels if fits else None


def _clipped(head: Head, y_pred: Tensor, dtype: str, valid: Tensor) -> Head:
    """Keras clips probabilities, unless on TensorFlow it finds the logits behind them."""
    is_tensorflow = keras.backend.backend() == "tensorflow"
    is_unchanged = valid is None and arguments.dtype_of(y_pred) == dtype
    if (
        is_tensorflow
        and is_unchanged
        and (hasattr(y_pred, "_keras_logits") or y_pred.op.type == "Softmax")
    ):
        return head
    return head._replace(clip=keras.config.epsilon(), renormalizes=is_tensorflow)


def _with_predictions(update_state: Callable[..., Any]) -> Callable[..., Any]:
    """Answers any metric that asks for the largest of each row of a marked output."""

    def answer(function: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        is_argmax = getattr(function, "__name__", "") == "argmax" and len(args) == 1
        found = hooks.attribute(args[0], _MARK) if is_argmax and ops.is_tensor(args[0]) else None
        if not found or found.predictions is None or kwargs.get("keepdims"):
            return proceed()
        return found.predictions if kwargs.get("axis") in (-1, args[0].ndim - 1) else proceed()

    @functools.wraps(update_state)
    def update(*args: Any, **kwargs: Any) -> Any:
        with hooks.listening(answer):
            return update_state(*args, **kwargs)

    return update
