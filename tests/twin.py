"""A block written out in stock layers, and the comparison of ours with it."""

import contextlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from helpers import UNIT, assert_accurate, f64, in_tf32, with_gradients
from keras import layers
from samples import randomize

import keras_fused as kf
from keras_fused.arguments import widen
from keras_fused.ir.settings import LINEAR
from keras_fused.runtime.calls import Schedule
from keras_fused.runtime.coefficients import backend_normalize
from keras_fused.runtime.reference import activate

POLICIES = {"float16": "mixed_float16", "bfloat16": "mixed_bfloat16", "tf32": "float32"}


class Tf32:
    """Rounds as tensor cores do, which a CPU does not, nor cuDNN on every small shape."""

    def convolution_op(self, inputs, kernel):
        return in_tf32(super().convolution_op, inputs, kernel)


class StockBlock:
    """What a block's config describes. It makes its layers in the first call."""

    def __init__(self, config, precision):
        self.config, self.layers = config, {}
        self.policy = POLICIES.get(precision, precision)
        self.tf32, self.rank = precision == "tf32", len(config["strides"][0])
        self.conv = self.kind("Conv")

    @property
    def weights(self):
        return [w for layer in self.layers.values() for w in layer.weights]

    def apply(self, key, kind, x, *args, training=None, **kwargs):
        if key not in self.layers:
            self.layers[key] = kind(*args, **kwargs, dtype=self.policy)
        return self.layers[key](x, **({} if training is None else {"training": training}))

    def kind(self, name):
        kind = getattr(layers, f"{name}{self.rank}D")
        return type(kind.__name__, (Tf32, kind), {}) if name == "Conv" and self.tf32 else kind

    def padded(self, key, x, padding):
        if isinstance(padding, str):
            return x, padding
        zeros = padding[0] if self.rank == 1 else padding
        return self.apply((key, "pad"), self.kind("ZeroPadding"), x, zeros), "valid"

    def norm(self, key, x, training):
        options = {name: self.config[name] for name in ("momentum", "epsilon", "center", "scale")}
        return self.apply((key, "norm"), layers.BatchNormalization, x, **options, training=training)

    def convolve(self, key, x, index, strides):
        own = {name: v[index] for name, v in self.config.items() if isinstance(v, list)}
        x, padding = self.padded(key, x, own["padding"])
        shape = (own["kernel_size"], strides or own["strides"], padding)
        options = {name: own[name] for name in ("dilation_rate", "use_bias")}
        if own["depthwise"]:
            multiplier = own["filters"] // x.shape[-1]
            return self.apply(key, self.kind("DepthwiseConv"), x, *shape, multiplier, **options)
        return self.apply(
            key, self.conv, x, own["filters"], *shape, groups=own["groups"], **options
        )

    def __call__(self, x, training, outputs=None):
        """`outputs` are another run's activations. Its ReLUs then decide for this one's."""
        config, outputs = self.config, iter(outputs or ())
        for repeat in range(config["repeats"]):
            y = x
            for index, name in enumerate(config["activation"]):
                key = (repeat, index)
                y = self.norm(key, self.convolve(key, y, index, 1 if repeat else None), training)
                if config["shortcut"] and index == len(config["filters"]) - 1:
                    strides = np.prod(config["strides"], 0).tolist()
                    strides = [1] * self.rank if repeat else strides
                    if max(strides) > 1 or x.shape[-1] != y.shape[-1]:
                        x = self.apply("1x1", self.conv, x, y.shape[-1], 1, strides, use_bias=False)
                        x = self.norm("1x1", x, training)
                    y = y + x
                activation, given = keras.activations.get(name), next(outputs, None)
                if given is not None:
                    given = given[..., : y.shape[-1]]  # without a widened region's zero channels
                if given is None or given.shape != y.shape or str(name) not in KINKED:
                    y = activation(y)
                else:
                    slope, ceiling = KINKED[name]
                    y = tf.where(given >= ceiling, tf.cast(ceiling, y.dtype), y)
                    y = tf.where(given > 0, y, y * slope)
            x = y
        if config["max_pool"]:
            size, strides, padding = config["max_pool"]
            x, padding = self.padded("pool", x, padding)
            x = self.apply("pool", self.kind("MaxPooling"), x, size, strides, padding)
        return x


KINKED = {"relu": (0, np.inf), "relu6": (0, 6), "leaky_relu": (0.2, np.inf)}


@contextlib.contextmanager
def watch_blocks():
    """Collects the lowering and the output of each block that the kernels compute."""
    seen, nodes, run = [], set(), Schedule.run

    def note_outputs(schedule, given):
        every = [*given, *(x for op in schedule.calls for x in op.results.values())]
        values = run(Schedule(schedule.calls, every), given)
        parts = list(dict.fromkeys(part for op in schedule.calls for part in op.parts))
        known, later = dict(values), {}
        for op in parts:
            if op.name == "depthwise":  # which applies the activation before it
                later[op.input] = op.settings["function"]
            elif op.name == "normalize" and op.output not in known and op.input in known:
                z, norm = widen(known[op.input]), known[op.operands["norm"]]
                known[op.output] = backend_normalize(z, norm, op.settings["function"])
        for op in parts:
            is_block = op.name in ("folded_gemm", "normalize", "backend_normalize", "NormalizePool")
            if is_block and op.output in known and op.node not in nodes:
                nodes.add(op.node)
                output = activate(known[op.output], later.get(op.output, LINEAR))
                seen.append(("folded" if op.name == "folded_gemm" else "direct", output))
        return values

    with mock.patch.object(Schedule, "run", note_outputs):
        yield seen


def make_block(precision, shape, *args, **kwargs):
    policy = POLICIES.get(precision, precision)
    block = kf.FusedConvBNReLUBlock(*args, **{"momentum": 0.5} | kwargs, dtype=policy)
    block.build(shape)
    randomize(block)
    return block


def compare_with_stock(block, x, precision, training=True, upstream=None):
    """Holds output, gradients and moving statistics to the accuracy rule. Returns the lowerings."""
    start = block.get_weights()
    trained = [i for i, weight in enumerate(block.weights) if weight.trainable]
    names = ["output", "input", *(f"grad {i} {block.weights[i].name}" for i in trained)]
    names += [f"{i} {weight.name}" for i, weight in enumerate(block.weights)]

    def results(model, x, **kwargs):
        variables = [model.weights[i].value for i in trained]
        found = with_gradients(
            lambda x: model(x, training=training, **kwargs), [x], upstream, variables
        )
        return found + [weight.numpy() for weight in model.weights]

    with watch_blocks() as seen:
        ours = results(block, x)

    def stock_results(precision, x):
        twin = StockBlock(block.get_config(), precision)
        twin(x[:1], training=False)
        norms = [each for each in twin.layers.values() if type(each) is layers.BatchNormalization]
        own = [each for each in block._layers if type(each) is layers.BatchNormalization]
        for theirs, norm in zip(norms, own, strict=True):
            theirs.trainable = norm.trainable

        def reset():
            for weight, value in zip(twin.weights, start, strict=True):
                weight.assign(value.astype(weight.dtype))

        reset()
        output = twin(x, training)
        reset()
        return [output, *results(twin, x, outputs=[output for _, output in seen])[1:]]

    with tf.device("CPU"):
        exact = stock_results("float64", tf.cast(x, "float64"))
    stock = [None] * len(exact) if precision == "float64" else stock_results(precision, x)
    # A gradient that batch norm cancels, such as a bias's, is zero up to the rounding of its terms.
    size = max(np.linalg.norm(f64(each)) for each in exact[1 : 2 + len(trained)])
    for name, a, b, c in zip(names, ours, exact, stock, strict=True):
        cancelled = name.startswith("grad") and np.linalg.norm(f64(b)) < 1e-9 * size
        assert_accurate(a, b, precision, c, name, zero=UNIT[precision] * size * cancelled)
    return [lowering for lowering, _ in seen]
