"""Random graphs of every node equal their stock selves. The seed of each is its test's name."""

import random
from unittest import mock

import keras
import pytest
import tensorflow as tf
from fusing import assert_same, batch_for, kernels_of, model_of, results
from keras import layers, ops
from samples import conv_norm

import keras_fused as kf
from keras_fused.bench.kits import stock_shuffle
from keras_fused.runtime import regions

pytestmark = pytest.mark.usefixtures("float64")

SHAPE = (4, 3, 4)


def alone(kind, *args, **kwargs):
    """Returns a maker of layers that take the first of a step's two operands."""
    return lambda: ([layer := kind(*args, **kwargs)], lambda x, _: layer(x))


def called(function, *kinds):
    """Returns a maker of `function(x, y, *layers)`."""

    def make():
        made = [kind() for kind in kinds]
        return made, lambda x, y: function(x, y, *made)

    return make


def dense(units=4, **options):
    return lambda: layers.Dense(units, **options)


def gated(x, y, both, down):
    gate, value = ops.split(both(x), 2, -1)
    return down(ops.silu(gate) * value)


CONVOLUTIONS = {
    "1x1": alone(layers.Conv2D, 4, 1),
    "1x1 without bias": alone(layers.Conv2D, 4, 1, use_bias=False),
    "3x3": alone(layers.Conv2D, 4, 3, padding="same", use_bias=False),
    "grouped": alone(layers.Conv2D, 4, 1, groups=2, activation="relu"),
    "depthwise": alone(layers.DepthwiseConv2D, 3, padding="same", use_bias=False),
    "separable": alone(layers.SeparableConv2D, 4, 3, padding="same"),
    "padded": called(lambda x, _, p, c: c(p(x)), layers.ZeroPadding2D, lambda: layers.Conv2D(4, 3)),
}
STEPS = CONVOLUTIONS | {
    "norm": alone(layers.BatchNormalization, momentum=0.5),
    "frozen norm": alone(layers.BatchNormalization, trainable=False),
    "norm of rows": alone(layers.BatchNormalization, axis=1, scale=False),
    "inference norm": called(lambda x, _, n: n(x, training=False), layers.BatchNormalization),
    "training argument": called(lambda x, _, r: r(x, training=True), layers.ReLU),
    "relu": alone(layers.ReLU),
    "silu": called(lambda x, _: ops.silu(x)),
    "tanh": called(lambda x, _: ops.tanh(x)),
    "float32": alone(layers.ReLU, 6, dtype="float32"),
    "dropout": alone(layers.Dropout, 0.25),
    "pool": alone(layers.MaxPooling2D, 2, 1, "same"),
    "padded pool": called(
        lambda x, _, p, m: m(p(x)), layers.ZeroPadding2D, lambda: layers.MaxPooling2D(3, 1)
    ),
    "pool of one": alone(layers.MaxPooling2D, 1),
    "add": called(lambda x, y, add: add([x, y]), layers.Add),
    "+": called(lambda x, y: ops.cast(y, x.dtype) + x),
    "*": called(lambda x, y: x * ops.cast(y, x.dtype)),
    "broadcast": called(lambda x, y, add: add([x, y[:, :1]]), layers.Add),
    "constant": called(lambda x, y, add: add([x, y, ops.ones((1, *SHAPE))]), layers.Add),
    "mlp": called(gated, dense(8), dense(use_bias=False)),
    "gate": called(lambda x, y, g, u: g(x) * u(y), dense(activation="silu"), dense()),
    "shuffle": called(lambda x, _: stock_shuffle(x, 2)),
    "join": called(
        lambda x, y, c, s: s(c([x, y]))[..., 2:6], layers.Concatenate, lambda: kf.ShuffleChannel(2)
    ),
}
PHRASES = [[name] for name in STEPS] + [
    [conv, "norm", *rest] for conv in CONVOLUTIONS for rest in ([], ["relu"], ["add", "relu"])
]


class Subclass(layers.Layer):
    def __init__(self, held, network, traces):
        super().__init__(autocast=False)
        self.held, self.network, self.traces = held, network, traces

    def call(self, x):
        return self.network(x if self.traces else tf.identity(x))


def draw_network(rng, depth, shared):
    """Returns the layers of a function that keeps a tensor's shape, and the function."""
    held, plan = [], []
    for _ in range(rng.randint(2, 6) if depth == 0 else rng.randint(1, 2)):
        names, luck = rng.choice(PHRASES), rng.random()
        if luck < 0.15 and shared:
            steps = [rng.choice(shared)]
        elif luck < 0.4 and depth < 2:
            steps = [draw_nested(rng, depth + 1, shared)]
        else:
            steps = [STEPS[name]() for name in names]
        shared += steps
        held += [layer for made, _ in steps for layer in made]
        plan.append(
            ([function for _, function in steps], rng.choice([1, 1, 1, 2]), rng.randint(1, 3))
        )

    def network(x):
        ends = [x]
        for functions, first, second in plan:
            y, other = ends[-min(first, len(ends))], ends[-min(second, len(ends))]
            for function in functions:
                y = function(y, other)
            ends.append(y)
        return ops.cast(ends[-1], "float64") + 0.5 * ops.cast(ends[len(ends) // 2], "float64")

    return held, network


def draw_nested(rng, depth, shared):
    held, network = draw_network(rng, depth, shared)
    x = keras.Input(SHAPE)
    y = network(x)  # which builds the layers
    kind = rng.choice(["model", "sequential", "subclass", "subclass", "untraceable"])
    if kind in ("model", "sequential"):
        layer = keras.Model(x, y)
        layer = keras.Sequential([layer]) if kind == "sequential" else layer
    else:
        layer = Subclass(held, network, kind == "subclass")
    return [layer], lambda x, _: layer(x)


def norms_in_sight(layer):
    """Yields the name of each batch norm that some code calls which `fuse` can trace."""
    for child in layer._flatten_layers(include_self=False, recursive=False):
        if isinstance(child, layers.BatchNormalization) and getattr(layer, "traces", True):
            yield child.name
        yield from norms_in_sight(child)


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(n, marks=pytest.mark.release) for n in range(30, 200))]
)
def test_random_graph(seed, pretend):
    rng = random.Random(seed)
    network = draw_network(rng, 0, [])[1]
    # The last batch norm gives every graph something that must be fused.
    model = model_of(lambda x: conv_norm(network(x), 4), SHAPE)
    x, training = batch_for(model), rng.random() < 0.7
    stock = results(model, x, training)
    pretend(xla=(xla := rng.random() < 0.3), onednn=False)
    kf.fuse(model)
    rounds = "float32" in {layer.dtype for layer in model._flatten_layers()}
    for jit in (False, None):
        assert_same(results(model, x, training, jit), stock, 1e-4 if rounds else 1e-7)
    with mock.patch.object(regions, "run", wraps=regions.run) as run:
        assert kernels_of(model, x)
    fused = {node.name.rpartition("/")[2] for c in run.call_args_list for node in c.args[0].nodes}
    # XLA is as fast on some, which the report must then say.
    left = [entry.layers for entry in kf.fusion_report(model).left] if xla else []
    explained = {name.rpartition("/")[2] for names in left for name in names}
    assert fused | explained >= set(norms_in_sight(model))
    kf.fuse(model, recompute=True)
    assert_same(
        results(model, x, training, rng.choice([None, False])), stock, 1e-4 if rounds else 1e-7
    )
    assert not kernels_of(kf.unfuse(model), x) - {"ShuffleChannel"}
