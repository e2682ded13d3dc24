"""Activations and norms that a subclass writes in the backend's ops join a region."""

import keras
import pytest
from keras import ops
from portable import normal
from steps import IS_TORCH, Block, compare, raw, raw_nn

X = normal((4, 6, 8))
pytestmark = pytest.mark.usefixtures("as_on_a_cpu")


ACTIVATIONS = {
    **{name: getattr(raw_nn, name) for name in ("relu", "relu6", "silu", "elu", "selu", "gelu")},
    **{"raw sigmoid": raw_nn.sigmoid, "raw tanh": raw_nn.tanh},
    "leaky": lambda x: raw_nn.leaky_relu(x, 0.125),
    "written-out silu": lambda x: ops.sigmoid(x) * x,
    "tanh gelu": lambda x: raw_nn.gelu(x, approximate="tanh" if IS_TORCH else True),
    "exact gelu": lambda x: raw_nn.gelu(x, approximate="none" if IS_TORCH else False),
    "elu with alpha": lambda x: ops.elu(x, 0.5),
    "clipped relu": lambda x: keras.activations.relu(x, max_value=1.5),
    **{name: keras.activations.get(name) for name in ("hard_silu", "hard_sigmoid", "mish")},
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_raw_ops_join_a_region(name):
    def action(self, y, x):
        return raw["add"](x, raw["mul"](ACTIVATIONS[name](y), 0.5))

    *_, nodes = compare(lambda: Block(action), X)
    assert nodes == {"Conv": 2, "Bias": 2, "Norm": 2, "Add": 1, "Rescale": 1, "Activation": 1}


def test_a_gradient_of_the_users_own_is_kept():
    @ops.custom_gradient
    def straight(x):
        return ops.relu(x), lambda *args, upstream=None: args[0] if upstream is None else upstream

    *_, nodes = compare(lambda: Block(lambda self, y, x: straight(y)), X)
    assert "Activation" not in nodes


NORMS = {
    "rsqrt": lambda x, w: x * ops.rsqrt(ops.mean(ops.power(x, 2), -1, keepdims=True) + 1e-3) * w,
    "reciprocal": lambda x, w: (
        x * ops.reciprocal(ops.sqrt(ops.mean(x * x, -1, True) + 1e-3)) * (1 + w)
    ),
    "quotient": lambda x, w: w * (x / ops.sqrt(1e-3 + ops.mean(x**2, -1, keepdims=True))),
    "rms op": lambda x, w: ops.rms_normalization(x, epsilon=0.1),
    "layer op": lambda x, w: ops.layer_normalization(x, w, 2 * w, epsilon=0.1),
    "bare layer op": lambda x, w: ops.layer_normalization(x),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_that_is_written_out(name):
    def action(self, y, x):
        heads = raw["reshape"](y, (-1, 3, 2, 8))
        return ops.reshape(NORMS[name](heads, ops.cast(self.gamma, y.dtype)), (-1, 6, 8))

    assert compare(lambda: Block(action), X)[2]["LayerNorm"] == 1


def test_a_mean_over_another_axis_is_no_norm():
    def action(self, y, x):
        return y * ops.rsqrt(ops.mean(y * y, 1, keepdims=True) + 1e-3)

    assert "LayerNorm" not in compare(lambda: Block(action), X)[2]
