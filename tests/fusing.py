"""Runs one model before and after `fuse`, from the same state."""

import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from helpers import UNIT, f64, graph_ops, in_tf32, kernels_in, normal, with_gradients
from keras import layers
from samples import randomize

import keras_fused as kf
from keras_fused import runtime
from keras_fused.frontend.options import Options
from keras_fused.frontend.survey import survey
from keras_fused.runtime import regions


def model_of(network, shape=(6, 6, 8)):
    x = keras.Input(shape)
    model = keras.Model(x, network(x))
    randomize(model)
    return model


def batch_for(model, rows=4):
    def tensor(x):
        shape = [5 if size is None else size for size in x.shape[1:]]
        return normal((rows, *shape), x.dtype, seed=sum(x.name.encode()))

    return keras.tree.map_structure(
        tensor, model.input if hasattr(model, "input") else model.inputs[0]
    )


def results(model, x, training, jit=None):
    """Returns the outputs, all gradients and the new state, and puts the old state back."""
    start = [variable.numpy() for variable in model.variables]

    def joined(*flat):
        outputs = model(keras.tree.pack_sequence_as(x, flat), training=training)
        return tf.concat([tf.reshape(y, [-1]) for y in keras.tree.flatten(outputs)], 0)

    def run(*flat):
        return with_gradients(joined, flat, variables=[w.value for w in model.trainable_weights])

    found = (run if jit is None else tf.function(run, jit_compile=jit, autograph=False))(
        *keras.tree.flatten(x)
    )
    pairs = zip(found[::-1], model.trainable_weights[::-1], strict=False)
    assert all(grad is None or grad.dtype == weight.dtype for grad, weight in pairs)
    state = [variable.numpy() for variable in model.non_trainable_variables]
    for variable, value in zip(model.variables, start, strict=True):
        variable.assign(value)
    given = (np.asarray(each) for each in (*found, *state) if each is not None)
    return [each if each.dtype.kind in "iu" else f64(each) for each in given]


def assert_same(ours, stock, tolerance=1e-9):
    """A gradient that batch norm cancels is held to the size of the largest float tensor."""
    stock = list(map(np.asarray, stock))
    size = max(np.abs(each).max() for each in stock if each.dtype.kind == "f")
    for index, (a, b) in enumerate(zip(ours, stock, strict=True)):
        bound = (tolerance * np.abs(b).max() + 1e-3 * tolerance * size) * (b.dtype.kind == "f")
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=f"result {index}")


def round_to_tf32(model):
    """Makes the stock convolutions round their operands, as tensor cores do and a CPU does not."""

    def convolve(layer, x, kernel):
        return in_tf32(functools.partial(type(layer).convolution_op, layer), x, kernel)

    def separately(layer, x):
        settings = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
        x = keras.ops.depthwise_conv(x, layer.depthwise_kernel, *settings)
        y = in_tf32(keras.ops.conv, x, layer.pointwise_kernel)
        return layer.activation(y + layer.bias if layer.use_bias else y)

    def transposed(layer, x):
        settings = {name: getattr(layer, name) for name in ("strides", "padding", "dilation_rate")}
        y = in_tf32(functools.partial(keras.ops.conv_transpose, **settings), x, layer.kernel)
        return layer.activation(y + layer.bias if layer.use_bias else y)

    for layer in model._flatten_layers():
        if hasattr(layer, "output_padding"):
            layer.call = functools.partial(transposed, layer)
        elif hasattr(layer, "convolution_op"):
            layer.convolution_op = functools.partial(convolve, layer)
            if isinstance(layer, layers.Conv1D):  # whose own `call` does not use that method
                layer.call = super(layers.Conv1D, layer).call
        elif hasattr(layer, "pointwise_kernel"):
            layer.call = functools.partial(separately, layer)
    return model


def assert_as_accurate(build, policy, training, count=5):
    """Holds a fused model's output, and each of its gradients, to the accuracy rule.

    Each side's rounding flips other ReLUs and pools, and one flip can outweigh the rest of an
    error. A fault shows in every batch, and a rare flip does not. So our median error over a few
    batches is set against stock's mean square.
    """

    def built(policy):
        keras.utils.set_random_seed(1)
        keras.config.set_floatx("float64" if policy == "float64" else "float32")
        keras.config.set_dtype_policy(policy)
        model = build()
        for layer in model.layers:
            if isinstance(layer, layers.Dropout):  # whose mask depends on the dtype
                layer.rate = 0
            if isinstance(layer, kf.RReLU):  # whose slopes are rounded to it
                layer.lower = layer.upper = 0.25
        return model

    def run(model, weights):
        """Returns, for each result, a row for each batch."""
        model.set_weights([a.astype(b.dtype) for a, b in zip(weights, model.weights, strict=True)])
        batches = [normal((32, *model.input_shape[1:]), "bfloat16", seed) for seed in range(count)]
        found = [results(model, tf.cast(x, model.input.dtype), training) for x in batches]
        return [np.stack(each).reshape(len(batches), -1) for each in zip(*found, strict=True)]

    precision = policy.removeprefix("mixed_")
    if precision == "float32" and runtime.current_target(True).has_gemm("float32"):
        precision = "tf32"
    weights = (model := built(policy)).get_weights()
    found = run(kf.fuse(model), weights)
    stock = run(round_to_tf32(built(policy)) if precision == "tf32" else built(policy), weights)
    with tf.device("CPU"):
        exact = run(built("float64"), weights)

    def norms(rows):
        return np.linalg.norm(rows, axis=1)

    largest = max(norms(each).mean() for each in exact[1:] if each.dtype.kind == "f")
    for index, (ours, theirs, true) in enumerate(zip(found, stock, exact, strict=True)):
        error, stock_error = (
            np.median(norms(ours - true)),
            np.mean(norms(theirs - true) ** 2) ** 0.5,
        )
        # A gradient that batch norm cancels is zero, up to the rounding of its terms.
        size = norms(true).mean() if norms(true).mean() > 1e-9 * largest else largest / 2
        bound = 2 * max(stock_error, UNIT[precision] * size)
        assert error <= bound, f"result {index}: error {error:.3g}, bound {bound:.3g}"


def kernels_of(model, x, training=True, backward=False):
    def run(x):
        if not backward:
            return model(x, training=training)
        return with_gradients(lambda x: model(x, training=training), [x])

    return kernels_in(graph_ops(tf.function(run), x))


def calls_of(model, target):
    """Returns the names of the forward calls that are planned for a target."""
    plans = survey(model, Options(), target).plans
    return [op.name for plan in plans for region in plan.regions for op in region.calls.forward]


def check_fused(model, x=None, inside=(), tolerance=1e-9):
    """Fuses a float64 model, checks that it computes the same, and returns the report."""
    x = batch_for(model) if x is None else x
    stock = [results(model, x, training) for training in (True, False)]
    assert kf.fuse(model, inside) is model
    # An eager call fuses no layer that a subclass calls.
    is_stock = all(type(x).__module__.startswith("keras") for x in model._flatten_layers())
    for training, jit in [(True, False), (True, None), (False, None if is_stock else False)]:
        with mock.patch.object(regions, "run", wraps=regions.run) as run:
            assert_same(results(model, x, training, jit), stock[not training], tolerance)
        assert run.called or (jit is None and not is_stock), f"no kernel ran: {training=}, {jit=}"
    if not model.compiled:
        model.compile(jit_compile=False)
    return kf.fusion_report(model)


def patterns(report):
    return [entry.note for entry in report.fused]


def reasons(report):
    return [entry.note for entry in report.left]


class Residual(layers.Layer):
    """A subclassed block, as tutorials write it."""

    def __init__(self, filters=8, strides=1, **kwargs):
        super().__init__(**kwargs)
        self.convs = [layers.Conv2D(filters, 3, s, "same", use_bias=False) for s in (strides, 1)]
        self.norms = [layers.BatchNormalization() for _ in self.convs]
        self.project = layers.Conv2D(filters, 1, strides) if strides > 1 else None
        self.adds = True

    def build(self, input_shape):
        self.call(keras.Input(batch_shape=input_shape))

    def call(self, x, training=None):
        y = keras.ops.relu(self.norms[0](self.convs[0](x), training=training))
        y = self.norms[1](self.convs[1](y), training=training)
        return keras.ops.relu(y + (self.project(x) if self.project else x) if self.adds else y)
