"""`ops.attention`, and attention that `fuse` finds however it is written."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, normal, to_numpy, with_gradients
from steps import IS_TORCH, compare, fused_nodes, step, twin

import keras_fused as kf
from keras_fused import native

pytestmark = pytest.mark.usefixtures("exact_products")

LENGTH = 40
AHEAD = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
QUERY, KEY, VALUE = (normal((2, LENGTH, heads, 12), seed) for seed, heads in enumerate((4, 2, 2)))
# The first sample has no token at all.
USED = np.arange(LENGTH) < np.array([0, 25, LENGTH])[:, None]
TOKENS = normal((3, LENGTH, 32)) * USED[..., None]


def by_keras(query, key, value, bias=None, **settings):
    key, value = (ops.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    if IS_TORCH and bias is not None and "mask" in settings:  # of which it takes only one
        mask = ops.array(settings.pop("mask"))
        bias = ops.where(mask, bias, -1e30)
        query = query * ops.reshape(ops.any(mask, (-2, -1)), (-1, 1, 1, 1))
    return ops.dot_product_attention(query, key, value, bias, flash_attention=False, **settings)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ({}, {}),
        ({"is_causal": True, "scale": 0.7},) * 2,
        ({"mask": USED[:2, None, None]},) * 2,
        ({"window": 5}, {"mask": (AHEAD <= 0) & (AHEAD > -5)}),
        ({"window": (3, 7)}, {"mask": (AHEAD <= 7) & (AHEAD >= -3)}),
    ],
)
def test_the_op_equals_keras(ours, stock, mode):
    operands = QUERY, KEY, VALUE, normal((1, 4, LENGTH, LENGTH), 3)
    found = with_gradients(lambda *x: kf.ops.attention(*x[:3], bias=x[3], **ours), *operands)
    assert_near(found, with_gradients(functools.partial(by_keras, **stock), *operands))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (70, 1), (70, 9), (0, 5), (5, 0)])
@pytest.mark.parametrize("settings", [{"is_causal": True}, {"window": 2}, {"soft_cap": 2.0}])
def test_odd_lengths_equal_the_reference(queries, keys, settings):
    operands = normal((2, queries, 2, 8)), normal((2, keys, 1, 8), 1), normal((2, keys, 1, 20), 2)
    found = with_gradients(functools.partial(kf.ops.attention, **settings), *operands)
    if not (queries and keys):
        assert [tuple(x.shape) for x in found] == [
            (2, queries, 2, 20),
            *(x.shape for x in operands),
        ]
        assert not any(to_numpy(x).any() for x in found)
        return
    with kf.kernels("reference"):
        expected = with_gradients(functools.partial(kf.ops.attention, **settings), *operands)
    assert_near(found, expected, 1e-3)


@pytest.mark.parametrize("size", [1e4, 1e12])
def test_huge_scores_pick_one_key(size):
    found, expected = (
        with_gradients(f, QUERY * size, KEY, VALUE) for f in (kf.ops.attention, by_keras)
    )
    assert_near([found[0], found[3]], [expected[0], expected[3]], 1e-2)
    assert all(np.isfinite(to_numpy(x)).all() for x in found)


@pytest.mark.parametrize("fill", [-1e9, float(np.finfo("float32").min)])
def test_an_added_mask_swamps_an_empty_row_and_passes_its_gradient(fill):
    bias = np.where(USED[:2, None, None], 0, fill).astype("float32")
    ours, stock = (functools.partial(f, bias=bias) for f in (kf.ops.attention, by_keras))
    assert_near(with_gradients(ours, QUERY, KEY, VALUE), with_gradients(stock, QUERY, KEY, VALUE))


def kept_weights(**dropout):
    """With equal scores and one-hot values, the output is the weights."""
    zeros, value = np.zeros((4, 128, 4, 8), "float32"), np.eye(128, dtype="float32")[None, :, None]
    return to_numpy(kf.ops.attention(zeros, zeros, np.tile(value, (4, 1, 4, 1)), **dropout)) * 128


def test_dropout_draws_each_weight_by_itself():
    weights = kept_weights(dropout=0.1, seed=1)
    np.testing.assert_allclose(np.unique(weights.round(4)), [0, 1 / 0.9], atol=1e-3)
    noise = ((weights > 0) - 0.9) / 0.3
    assert abs(noise.mean()) < 4 / noise.size**0.5
    correlations = np.fft.ifftn(np.abs(np.fft.fftn(noise)) ** 2).real / noise.size**1.5
    assert np.abs(correlations.ravel()[1:]).max() < 5.5


def test_dropout_follows_its_seed():
    draw = functools.partial(kept_weights, dropout=0.5)
    np.testing.assert_array_equal(draw(seed=7), draw(seed=7))
    for seed in (None, keras.random.SeedGenerator(7)):
        assert 0.49 < np.mean(draw(seed=seed) != draw(seed=seed)) < 0.51


def test_second_derivatives_see_the_same_dropout():
    attend = functools.partial(kf.ops.attention, dropout=0.3, seed=1, mask=AHEAD < 3)

    def to_value(query):
        return with_gradients(attend, query, KEY, VALUE)[3]

    direction = normal(QUERY.shape, 5)
    change = (to_value(QUERY + 0.01 * direction) - to_value(QUERY - 0.01 * direction)) / 0.02
    (found,) = native.backend().vjp(to_value, [ops.array(QUERY)], ops.array(VALUE))
    np.testing.assert_allclose(
        np.vdot(to_numpy(found), direction), np.vdot(to_numpy(change), VALUE), 1e-2
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": QUERY[0]}, r"`query` must have shape .* Received: \(40, 4, 12\)"),
        ({"key": KEY[..., :8]}, r"`key` must have shape .* Received: \(2, 40, 2, 8\)"),
        ({"value": VALUE[:, :7]}, r"`value` must have shape \(2, 40, 2, None\)"),
        ({"query": QUERY[:, :, :3]}, "must divide those of `query`. Received: 2 and 3"),
        ({"mask": USED}, r"`mask` must broadcast to shape \(2, 4, 40, 40\). Received: \(3, 40\)"),
        ({"dropout": 1}, r"in \[0, 1\). Received: dropout=1"),
        ({"dropout": -0.1}, r"Received: dropout=-0.1"),
        ({"window": 0}, "Received: window=0"),
        ({"soft_cap": 0}, "Received: soft_cap=0"),
        ({"scale": np.inf}, "Received: scale=inf"),
        ({"seed": "a"}, "Received: seed='a'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        kf.ops.attention(**{"query": QUERY, "key": KEY, "value": VALUE} | change)


def test_the_op_stands_in_a_functional_model(tmp_path):
    x = keras.Input(QUERY.shape[1:])
    keras.Model(x, kf.ops.attention(x, x, x, window=(2, 1))).save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras")(QUERY)
    assert_near(found, kf.ops.attention(QUERY, QUERY, QUERY, window=(2, 1)))


class Written(keras.Model):
    """Runs `attend(self, query, key, value, used)` between projections."""

    def __init__(self, attend, key_heads=4):
        super().__init__()
        self.attend, self.norm, self.out = attend, layers.LayerNormalization(), layers.Dense(32)
        self.parts = [layers.Dense(8 * heads) for heads in (4, key_heads, key_heads)]
        self.softmax, self.dropout = layers.Softmax(), layers.Dropout(0.25, seed=1)
        self.table = self.add_weight((4, LENGTH, LENGTH), "zeros")
        self.gain = self.add_weight((), "ones")

    def call(self, x):
        y, used = self.norm(x), ops.any(x != 0, -1)
        heads = (ops.reshape(part(y), (-1, LENGTH, part.units // 8, 8)) for part in self.parts)
        return x + self.out(ops.reshape(self.attend(self, *heads, used), (-1, LENGTH, 32)))


def by_matmul(change, after=lambda model, weights, used: weights):
    def attend(model, query, key, value, used):
        query, key, value = (ops.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
        scores = ops.matmul(query, ops.transpose(key, (0, 1, 3, 2)))
        weights = after(model, ops.softmax(change(model, scores, used[:, None, None])), used)
        return ops.transpose(ops.matmul(weights, value), (0, 2, 1, 3))

    return attend


def by_einsum(model, query, key, value, used, repeat=ops.repeat):
    key, value = (repeat(x, 2, 2) for x in (key, value))
    scores = ops.einsum("bquh,bkuh->buqk", query * 0.5, key)
    return ops.einsum("buqk,bkuh->bquh", model.softmax(scores, used[:, None, None]), value)


def in_groups(model, query, key, value, used):
    scores = ops.einsum("btkgh,bskh->bkgts", ops.reshape(query, (-1, LENGTH, 2, 2, 8)), key)
    weights = model.softmax(
        ops.tanh(scores / 5.0) * 5.0, used[:, None, None, None] & ops.array(AHEAD <= 0)
    )
    return ops.einsum("bkgts,bskh->btkgh", weights, value)


def halves(x):
    first, second = ops.split(x, 2, -1)
    return ops.concatenate([-second, first], -1)


def stacked(x):
    first, second = ops.split(x, 2, -1)
    return ops.reshape(ops.stack([-second, first], -2), ops.shape(x))


ROTATIONS = {
    "split": halves,
    "stacked": stacked,
    "sliced": lambda x: ops.concatenate([-x[..., 4:], x[:, :, :, :4]], -1),
    "the other way": lambda x: ops.concatenate([-x[..., :4], x[..., 4:]], -1),
    "reversed": lambda x: ops.concatenate([-ops.flip(x, 1)[..., 4:], x[..., :4]], -1),
}


def rotated(x, rotate=halves, gain=1.0):
    angles = np.outer(np.arange(LENGTH), 0.5 ** np.tile(np.arange(4), 2)).astype("float32")[:, None]
    sines = ops.array(np.sin(angles + np.float32(0.1)))
    return x * ops.cos(ops.multiply(angles, gain)) + rotate(x) * sines


def tiled(x, count, axis):
    x = ops.tile(ops.expand_dims(x, axis), (1, 1, count, 1, 1))
    return ops.reshape(x, (-1, LENGTH, 4, 8))


SPELLINGS = {
    "a computed scale": by_matmul(lambda m, s, used: s / ops.sqrt(ops.cast(8, "float32"))),
    "a learnt scale": by_matmul(lambda m, s, used: s * m.gain),
    "a selected mask": by_matmul(lambda m, s, used: ops.where(used, s * 0.3, -1e9)),
    "an inverted mask": by_matmul(lambda m, s, used: ops.where(AHEAD > 0, -np.inf, s)),
    "two masks": by_matmul(lambda m, s, u: ops.where(u, ops.where(AHEAD > 0, -1e9, s), -1e9)),
    "an added mask": by_matmul(lambda m, s, used: s - 1e9 * ops.cast(~used, s.dtype)),
    "a shift by a mask": by_matmul(lambda m, s, used: ops.where(~used, s - 1e9, s)),
    "two biases": by_matmul(lambda m, s, u: s * 0.3 + m.table + ops.where(u, 0.0, -1e9)),
    "a product with the mask": by_matmul(
        lambda m, s, used: m.softmax.__dict__.update(kept=used) or ops.where(used, s, -1e9),
        lambda m, weights, used: weights * ops.cast(vars(m.softmax).pop("kept"), weights.dtype),
    ),
    "the op": lambda m, q, k, v, u: by_keras(
        q, k, v, m.table, mask=u[:, None, None], is_causal=True
    ),
}
GROUPED = {
    "repeated keys": by_einsum,
    "tiled keys": functools.partial(by_einsum, repeat=tiled),
    "keys repeated for the op": lambda m, q, k, v, used: by_keras(q, k, v),
    "keys tiled for the op": lambda m, q, k, v, used: by_keras(q, tiled(k, 2, 2), tiled(v, 2, 2)),
    "groups and a cap": in_groups,
    "normalised heads": lambda m, q, k, v, u: by_einsum(m, *map(ops.normalize, (q, k)), v, u),
}


@pytest.mark.parametrize("name", [*SPELLINGS, *GROUPED])
def test_written_attention_is_fused_with_its_projections(name):
    build = functools.partial(Written, (SPELLINGS | GROUPED)[name], 2 if name in GROUPED else 4)
    *_, counts = compare(build, TOKENS)
    is_left = IS_TORCH and name == "the op"  # which has a bias
    assert (counts["Attention"], counts["Conv"]) == ((0, 0) if is_left else (1, 3))


@pytest.mark.parametrize("name", ["repeated keys", "keys repeated for the op"])
def test_repeated_keys_and_transposes_cost_no_call(name):
    report = kf.fusion_report(twin(functools.partial(Written, GROUPED[name], 2), TOKENS, kf.fuse))
    assert [entry.note for entry in report.fused] == ["layer norm, projections, attention"]


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotary_embedding_is_fused_with_the_gradient_of_its_angles(name):
    def attend(model, query, key, value, used):
        query, key = (rotated(x, ROTATIONS[name], model.gain) for x in (query, key))
        return by_einsum(model, query, key, value, used)

    *_, counts = compare(functools.partial(Written, attend, 2), TOKENS)
    assert counts["Rotary"] == (2 if name in ("split", "stacked", "sliced") else 0)


def keeps_weights(model, weights, used):
    model.weights_seen = weights
    return weights


LEFT = {
    "returned, read elsewhere or changed": by_matmul(lambda m, s, u: s, keeps_weights),
    "weights are returned, read elsewhere or changed": by_matmul(
        lambda m, s, used: ops.where(used, s, -1e9),
        lambda m, weights, used: ops.where(used[:, None, :, None], weights, 0.0),
    ),
    "mixes ways to mask": by_matmul(lambda m, s, used: ops.where(used, s + m.table, -1e9)),
    "multiplies two activations": lambda m, q, k, v, used: ops.einsum(
        "bhqk,bkhd->bqhd", ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k), 2), v
    ),
    "no attention that the kernels know": by_matmul(lambda m, s, u: ops.where(u, s, -2.0)),
}


@pytest.mark.parametrize("reason", LEFT)
def test_other_attention_stays_stock_and_the_report_says_why(reason):
    _, model, counts = compare(functools.partial(Written, LEFT[reason]), TOKENS)
    assert not counts["Attention"]
    assert any(reason in entry.note for entry in kf.fusion_report(model).left)


def test_a_projection_without_a_gradient_gets_none():
    def attend(model, query, key, value, used):
        return by_einsum(model, query, key, ops.stop_gradient(value), used)

    *_, counts = compare(functools.partial(Written, attend, 2), TOKENS)
    assert counts["Conv"] == 3


@pytest.mark.parametrize("shape", [(LENGTH, 4, 8), (16,)], ids=["for each head", "for each sample"])
def test_projections_whose_rows_are_not_tokens(shape):
    def build():
        x = keras.Input(shape)
        parts = (layers.Dense(8 if len(shape) > 1 else LENGTH * 32)(x) for _ in range(3))
        return keras.Model(
            x, ops.dot_product_attention(*map(layers.Reshape((LENGTH, 4, 8)), parts))
        )

    assert compare(build, normal((3, *shape)))[2]["Attention"] == 1


def with_layer(make, call, length=LENGTH, masks=True):
    def build():
        x, layer = keras.Input((length, 32)), make()
        y = layers.LayerNormalization()(layers.Masking()(x) if masks else x)
        return keras.Model(x, call(layer, y))

    return build


def adapted(layer, y):
    out = layer(y, y)
    for part in (layer._query_dense, layer._value_dense, layer._output_dense):
        part.enable_lora(2, 3)
    return out


MULTI_HEAD = functools.partial(layers.MultiHeadAttention, 4, 8)
LAYERS = {
    "self": (MULTI_HEAD, lambda layer, y: layer(y, y)),
    "causal": (MULTI_HEAD, lambda layer, y: layer(y, y, use_causal_mask=True)),
    "cross": (MULTI_HEAD, lambda layer, y: layer(y, ops.sin(y[:, :30]))),
    "odd depths": (functools.partial(layers.MultiHeadAttention, 3, 5, 5), lambda f, y: f(y, y)),
    "other values": (functools.partial(MULTI_HEAD, 16, 1e-9), lambda layer, y: layer(y, y)),
    "idle dropout": (functools.partial(MULTI_HEAD, dropout=1e-9), lambda layer, y: layer(y, y)),
    "LoRA": (MULTI_HEAD, adapted),
    "grouped": (lambda: layers.GroupQueryAttention(8, 4, 2), lambda layer, y: layer(y, y)),
    "Luong": (layers.Attention, lambda layer, y: layer([y, y * 0.2], use_causal_mask=True)),
    "scaled": (functools.partial(layers.Attention, True), lambda layer, y: layer([y * 0.2, y])),
}


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_attention_layers_are_fused(name, masks):
    *_, counts = compare(with_layer(*LAYERS[name], masks=masks), TOKENS, tolerance=5e-4)
    # On PyTorch these call its fused kernels, which are left a query without keys.
    is_written_out = name in ("other values", "idle dropout", "Luong", "scaled")
    assert counts["Attention"] == (is_written_out or not (IS_TORCH and masks))


def test_returned_scores_are_there():
    build = with_layer(MULTI_HEAD, lambda layer, y: layer(y, y, return_attention_scores=True))
    assert not compare(build, TOKENS)[2]["Attention"]


@pytest.mark.parametrize("name", ["multi-head", "Luong"])
def test_dropout_has_the_mean_and_the_seeds_of_stock(name):
    make = functools.partial(MULTI_HEAD if name == "multi-head" else layers.Attention, dropout=0.3)
    build = with_layer(make, lambda f, y: f(y, y) if name == "multi-head" else f([y, y * 0.3]))
    x = np.repeat(TOKENS[2:], 256, 0)
    stock, model = (twin(build, x, prepare) for prepare in (lambda model: model, kf.fuse))
    with fused_nodes() as counts:
        found, expected = step(model, x), step(stock, x)
    assert counts["Attention"] == 1
    for summary in (np.mean, np.std):
        assert_near(*(summary(to_numpy(each[0]), 0) for each in (found, expected)), 0.1)
    seeds = [
        [ops.convert_to_numpy(x) for x in each if "int" in str(x.dtype)]
        for each in (found, expected)
    ]
    np.testing.assert_array_equal(*seeds)
    assert "draws another mask" in str(kf.fusion_report(model))


def test_attention_that_is_too_short_stays_stock_with_its_dropout():
    build = with_layer(functools.partial(MULTI_HEAD, dropout=0.3), lambda f, y: f(y, y), length=8)
    _, model, counts = compare(build, TOKENS[:, :8])
    assert not counts["Attention"]
    assert "too short" in str(kf.fusion_report(model))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX knows every size")
@pytest.mark.parametrize("name", ["causal", "idle dropout", "grouped"])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_unknown_lengths(name, jit_compile):
    import tensorflow as tf

    def run(model, x, _):
        def gradients(x):
            with tf.GradientTape() as tape:
                y = ops.sin(model(x, training=True))
            return y, tape.gradient(y, model.trainable_weights)

        specs = [tf.TensorSpec((None, None, 32))]
        return keras.tree.flatten(tf.function(gradients, specs, jit_compile=jit_compile)(x))

    *_, counts = compare(with_layer(*LAYERS[name], length=None), TOKENS, run=run)
    assert counts["Attention"] == 1
