"""A linear head and its cross-entropy, without ever holding all the logits."""

import keras
from keras import ops

from keras_fused import arguments, native
from keras_fused.native import Tensor
from keras_fused.ops.symbolic import symbolic
from keras_fused.runtime.cross_entropy import (
    MOST_CLASSES,
    OPERANDS,
    CrossEntropy,
    Head,
    cross_entropy,
)


@symbolic
def linear_cross_entropy(
    x: Tensor,
    kernel: Tensor,
    labels: Tensor,
    *,
    bias: Tensor = None,
    transpose_kernel: bool = False,
    soft_cap: float | None = None,
    ignore_class: int | None = None,
    sample_weight: Tensor = None,
) -> CrossEntropy:
    """Computes the sparse cross-entropy of the logits `x @ kernel + bias`.

    Args:
        x: A floating tensor, whose dtype the matrix products have.
        kernel: Of shape (features, classes).
        labels: One class for each row of `x`. Any other number gives what the backend's own
            cross-entropy does: NaN or an error on TensorFlow, and a loss of zero on JAX.
        bias: One number for each class.
        transpose_kernel: Whether `kernel` is (classes, features), as a tied embedding is.
        soft_cap: Replaces the logits `z` by `soft_cap * tanh(z / soft_cap)`.
        ignore_class: A label whose rows have no loss.
        sample_weight: Broadcasts to the shape of `labels`.

    Returns:
        A named tuple. `loss` is the weighted sum, and has gradients. `losses` and `predictions`
        have each row's own loss and likeliest class, and no gradient.

    Example:
        >>> found = kf.ops.linear_cross_entropy([[0.0, 1.0]], np.eye(2), [1])
        >>> round(float(found.loss), 4), found.predictions.numpy()
        (0.3133, array([1], dtype=int32))
    """
    is_frozen = isinstance(kernel, keras.Variable) and not kernel.trainable
    x, matrix = arguments.floats("x", x), arguments.floats("kernel", kernel)
    is_transposed = arguments.flag("transpose_kernel", transpose_kernel)
    features, classes = (*matrix.shape, None, None)[:2][:: -1 if is_transposed else 1]
    if len(matrix.shape) != 2 or not features or tuple(x.shape[-1:]) != (features,):
        raise ValueError(
            "`kernel` must be a matrix that takes the last axis of `x`. Received: shapes "
            f"{tuple(matrix.shape)} and {tuple(x.shape)}, with transpose_kernel={transpose_kernel}"
        )
    if not 0 < (classes or 0) < MOST_CLASSES:
        raise ValueError(f"The classes must be known, and from 1 to 2**23. Received: {classes}")
    wide = arguments.wide_dtype(x)
    labels = arguments.shaped("labels", labels, ops.shape(x)[:-1], wide)
    weights = arguments.cast(1.0 if sample_weight is None else sample_weight, wide)
    arguments.check_broadcast("sample_weight", tuple(weights.shape), tuple(labels.shape))
    bias = None if bias is None else arguments.shaped("bias", bias, (classes,), wide)
    valid = (
        None
        if ignore_class is None
        else ops.not_equal(labels, arguments.integer("ignore_class", ignore_class))
    )
    trained = OPERANDS
    if native.enabled() and not native.backend().differentiating():
        trained = frozenset()
    elif is_frozen and native.enabled() and native.backend().tracing():
        trained -= {"kernel"}
    head = Head(
        x,
        ops.transpose(matrix) if is_transposed else matrix,
        bias,
        arguments.soft_cap(soft_cap),
        trained,
    )
    return cross_entropy(head, labels, ops.broadcast_to(weights, ops.shape(labels)), valid)
