"""Random subclasses that mix stock layers with all else that Python and the backend allow."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import seeds
from steps import IS_TORCH, compare, raw, raw_nn, scope, step

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

WIDTH = 8
TOKENS = np.array([[1, 2, 3, 4, 0, 0], [5, 6, 0, 0, 0, 0], [7, 8, 1, 2, 3, 4], [3, 0, 0, 0, 0, 0]])


class Drawn(layers.Layer):
    """Each statement takes the newest tensor and any earlier one, and returns a new tensor.

    Attributes:
        log: What ran, in order, in this layer and all others of its model.
    """

    def __init__(self, rng, depth, log):
        super().__init__()
        self.supports_masking, self.log, self.gain = rng.random() < 0.7, lambda x: log.append(x), 1
        names = [name for name in vars(Drawn) if name.startswith("with_")]
        self.program = [(rng.choice(names), rng.random()) for _ in range(rng.randint(3, 7))]
        self.program += [("with_row_norm", rng.random())] + [("child", 0.5)] * bool(depth)
        rng.shuffle(self.program)
        self.inner = Drawn(rng, depth - 1, log) if depth else None
        self.convs = [layers.Conv1D(WIDTH, rng.choice([1, 3]), padding="same") for _ in range(2)]
        self.batch_norms = [layers.BatchNormalization(momentum=0.5) for _ in range(2)]
        self.row_norms = [layers.LayerNormalization(), layers.RMSNormalization()]
        self.up, self.down = layers.Dense(2 * WIDTH, "gelu"), layers.Dense(WIDTH)
        self.dropout, self.seeds = layers.Dropout(0.25), keras.random.SeedGenerator(3)
        self.scale = self.add_weight((WIDTH,), "ones")
        self.total = self.add_weight((), "zeros", trainable=False)
        self.kept = {}

    def build(self, shape):
        for layer in (*self.convs, *self.batch_norms, *self.row_norms, self.up, self.dropout):
            layer.build(shape)
        self.down.build((*shape[:-1], 2 * WIDTH))
        if self.inner:
            self.inner.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, mask=None):
        self.mask, tensors = mask, [x]
        for name, number in self.program:
            self.log(name)
            other = tensors[int(number * 997) % len(tensors)]
            tensors.append(getattr(self, name)(tensors[-1], other, number))
        return tensors[-1]

    def child(self, x, other, number):
        self.inner.gain = 0.5
        y = self.inner(x)
        self.inner.gain = 1
        return y * self.gain + self.inner.kept.get("mean", 0.0)

    def with_unit(self, x, other, number):
        self.log("Norm")
        return self.batch_norms[number < 0.5](self.convs[int(number * 10) % 2](x))

    def with_residual_unit(self, x, other, number):
        with scope("block"):
            return raw_nn.relu(raw["add"](self.with_unit(x, other, number), other))

    def with_row_norm(self, x, other, number):
        self.log("LayerNorm")
        return self.row_norms[number < 0.5](x + other if number < 0.7 else x)

    def with_mlp(self, x, other, number):
        return x + self.down(self.up(self.with_row_norm(x, x, 0.8 + number / 10)))

    def with_activation(self, x, other, number):
        choices = [raw_nn.relu, raw_nn.silu, raw_nn.gelu, ops.tanh, ops.sigmoid, ops.softplus]
        return choices[int(number * len(choices))](x)

    def with_product(self, x, other, number):
        return raw["mul"](ops.tanh(other), x) if number < 0.5 else x * self.scale / 1.5

    def with_raw_op(self, x, other, number):
        return raw["reshape"](raw["cumsum"](raw["reshape"](x, (-1, 12, 4)), 1), (-1, 6, WIDTH)) / 3

    def with_mask(self, x, other, number):
        return x if self.mask is None else x * ops.cast(self.mask, x.dtype)[..., None] + other

    def with_attribute(self, x, other, number):
        self.kept["mean"], self.kept["whole"] = ops.mean(other), x
        return x * (1 + len(self.kept) / 10)

    def with_setting(self, x, other, number):
        norm = self.row_norms[0]
        before, norm.epsilon = norm.epsilon, number
        try:
            return self.with_row_norm(x, other, 0.9) if number < 0.5 else x
        finally:
            norm.epsilon = before

    def with_mutated_argument(self, x, other, number):
        parts = [x, other]
        joined = layers.Concatenate()(parts)
        parts[1] = -x
        return sum(ops.split(joined + ops.concatenate(parts, -1), 2, -1)) / 2

    def with_type_test(self, x, other, number):
        is_real = ops.is_tensor(x) and not isinstance(x, keras.KerasTensor)
        return x * (1 + is_real + hasattr(x, "get_shape") + (x is other)) / 2

    def with_draws(self, x, other, number):
        noise = keras.random.uniform((ops.shape(x)[0], 1, 1), 0.5, 1.5, seed=self.seeds)
        return self.dropout(x) * noise + random.random()

    def with_state(self, x, other, number):
        self.total.assign(self.total + ops.stop_gradient(ops.mean(other)))
        self.add_loss(ops.mean(x * x))
        return x + self.total + self.batch_norms[0].moving_mean


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("seed", seeds(8, 150))
def test_equals_stock(seed, recompute, pretend):
    def build():
        rng, tokens = random.Random(seed), keras.Input((6,), dtype="int32")
        x = layers.Embedding(9, WIDTH, mask_zero=rng.random() < 0.7)(tokens)
        logs.append([])
        return keras.Model(tokens, Drawn(rng, rng.randint(0, 2), logs[-1])(x))

    def after(model):
        return model.layers[-1].kept.get("whole", 0.0) * 0.1

    def run(model, x, after):
        logs[-1].append("step")
        # PyTorch keeps the first trace, records the calls of the second step, and replays them.
        return keras.tree.flatten(
            [step(model, np.roll(x, i, 0), after) for i in range(1 + 2 * IS_TORCH)]
        )

    pretend(xla=False)
    logs = []
    *_, nodes = compare(
        build, TOKENS.astype("int32"), after, run, tolerance=2e-3, recompute=recompute
    )
    assert logs[1] == logs[0]
    ran = logs[1][logs[1].index("step") :]
    for kind in ("Norm", "LayerNorm"):
        assert ran.count(kind) <= nodes[kind] <= (1 + recompute) * ran.count(kind)
