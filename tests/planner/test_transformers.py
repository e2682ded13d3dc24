"""Layer, RMS and group norm and MLPs, in stock layers and in `keras.ops`."""

import keras
import pytest
from fusing import (
    assert_as_accurate,
    assert_same,
    batch_for,
    check_fused,
    kernels_of,
    model_of,
    patterns,
    reasons,
    results,
)
from keras import layers, ops
from small_networks import LayerScale, conv

import keras_fused as kf
from keras_fused.native import matrix
from keras_fused.planner.patterns import XLA_IS_AS_FAST

TOKENS = (5, 16)


class SpelledRMSNorm(layers.Layer):
    """As KerasHub's Llama has it."""

    def build(self, shape):
        self.scale = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        x = ops.cast(x, self.variable_dtype)
        x = x * ops.rsqrt(ops.mean(ops.power(x, 2), axis=-1, keepdims=True) + 1e-3)
        return ops.cast(x * self.scale, self.compute_dtype)


class NormOps(layers.Layer):
    def build(self, shape):
        self.gamma, self.beta = (self.add_weight(shape[-1:], "random_normal") for _ in range(2))

    def call(self, x):
        x = ops.layer_normalization(x, self.gamma, self.beta, epsilon=0.01)
        return ops.rms_normalization(x, self.beta, epsilon=0.1)


def gated(x, activation="silu", between=lambda x: x):
    gate, up = layers.Dense(24, activation)(x), layers.Dense(24, use_bias=False)(x)
    return layers.Dense(16)(between(gate * up))


def pre_norm(x, norm):
    for _ in range(2):
        x = x + gated(norm()(x))
    return norm()(x)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("norm", "name"),
    [
        (layers.LayerNormalization, "layer norm"),
        (lambda: layers.LayerNormalization(2, center=False, scale=False), "layer norm"),
        (layers.RMSNormalization, "RMS norm"),
        (SpelledRMSNorm, "RMS norm"),
    ],
)
def test_a_norm_takes_the_sum_before_it(norm, name):
    report = check_fused(model_of(lambda x: pre_norm(x, norm), TOKENS))
    expected = [f"{name}, gated MLP", f"bias, sum, {name}, gated MLP", f"bias, sum, {name}"]
    assert patterns(report) == expected


def test_the_casts_around_a_spelled_norm_cost_nothing():
    def build():
        return model_of(lambda x: pre_norm(layers.Dense(16)(x), SpelledRMSNorm), TOKENS)

    assert_as_accurate(build, "mixed_bfloat16", True)
    keras.config.set_dtype_policy("mixed_bfloat16")
    (model := kf.fuse(build())).compile(jit_compile=False)
    assert sum("sum, RMS norm" in note for note in patterns(kf.fusion_report(model))) == 2


@pytest.mark.usefixtures("float64")
def test_a_spelled_norm_over_any_number_of_tokens():
    model = model_of(lambda x: SpelledRMSNorm()(x), (None, 16))
    assert patterns(check_fused(model)) == ["RMS norm"]


@pytest.mark.usefixtures("float64")
def test_the_ops():
    assert patterns(check_fused(model_of(NormOps(), TOKENS))) == ["layer norm", "RMS norm"]


@pytest.mark.usefixtures("float64")
def test_a_sum_that_is_read_without_its_norm_stays_apart():
    def network(x):
        total = x + layers.Dense(16)(x)
        return [layers.LayerNormalization()(total), ops.sin(total)]

    assert patterns(check_fused(model_of(network, TOKENS))) == ["layer norm"]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("shape", [(12,), (7, 12), (None, None, 12), (3, 4, 2, 12)])
def test_group_norm(shape):
    def network(x):
        x = ops.silu(layers.GroupNormalization(3)(x))
        return layers.GroupNormalization(-1, scale=False)(x + 0.5 * x * x)

    report = check_fused(model_of(network, shape), tolerance=1e-7)
    assert patterns(report) == ["group norm, activation", "sum, group norm"]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LayerNormalization(1),
        lambda: layers.LayerNormalization([1, 2]),
        lambda: layers.RMSNormalization(1),
        lambda: lambda x: x * ops.rsqrt(ops.mean(x**2, 1, keepdims=True) + 0.1),
        lambda: lambda x: x * ops.rsqrt(ops.mean(x**4, 2, keepdims=True) + 0.1),
    ],
)
def test_other_norms_stay_stock(make):
    model = model_of(lambda x: gated(make()(x)), (16, 16))
    assert patterns(check_fused(model)) == ["gated MLP"]


def test_a_float32_stream_is_normalised_before_it_is_cast():
    x = keras.Input(TOKENS)
    model = keras.Model(x, layers.LayerNormalization(dtype="mixed_float16")(x))
    x = batch_for(model) + 1e5  # which float16 cannot hold
    stock = results(model, x, True)
    assert_same(results(kf.fuse(model), x, True), stock, 0.05)
    assert kernels_of(model, x) == {"LayerNorm"}


def test_under_xla_a_norm_of_one_row_for_each_sample_is_left(pretend):
    pretend(xla=True)
    model = model_of(lambda x: layers.GroupNormalization(2)(layers.RMSNormalization()(x)), (16,))
    assert not kernels_of(kf.fuse(model), batch_for(model))
    assert reasons(kf.fusion_report(model)) == [XLA_IS_AS_FAST] * 2


def einsum(width, activation=None):
    return layers.EinsumDense("abc,cd->abd", (None, width), activation, "d")


class Written(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


GELUS = {
    "erf": lambda x: x * 0.5 * (1.0 + ops.erf(x / 2**0.5)),
    "tanh": lambda x: 0.5 * x * (1 + ops.tanh(0.7978845608 * (x + 0.044715 * ops.power(x, 3)))),
    "factored": lambda x: (ops.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)) + 1) * x / 2,
    "another constant": lambda x: 0.5 * x * (1 + ops.tanh(0.8 * (x + 0.044715 * x**3))),
}
MLPS = {
    "GELU": lambda x: x + LayerScale()(layers.Dense(16)(layers.Dense(32, "gelu")(x))),
    "by tanh": lambda x: einsum(16)(ops.gelu(einsum(48)(x), True)),
    "convolutions": lambda x: layers.Conv1D(16, 1)(layers.Conv1D(32, 1, activation="gelu")(x)),
    "GeGLU": lambda x: gated(x, "gelu"),
    "ReGLU": lambda x: gated(x, "relu"),
    "SiLU": lambda x: layers.Dense(16)(layers.Dense(32, "silu")(x)),
    "by erf": lambda x: einsum(16)(Written(GELUS["erf"])(einsum(48)(x))),
}


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_keeps_no_activated_tensor(name, policy, pretend):
    if not kf.native.load().gpus:
        pretend(generations=frozenset({90}))
    assert_as_accurate(lambda: model_of(MLPS[name], TOKENS), policy, True)
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy(policy)
    model = kf.fuse(model_of(MLPS[name], TOKENS))
    assert "FeedForwardGateGrad" in kernels_of(model, batch_for(model), backward=True)


@pytest.mark.parametrize("name", GELUS)
def test_gelu_is_found_however_it_is_written(name):
    def network(x):
        return layers.RMSNormalization()(einsum(16)(Written(GELUS[name])(einsum(48)(x))))

    report = check_fused(model_of(network, TOKENS), tolerance=1e-4)
    assert ("MLP" in patterns(report)) == (name != "another constant")


def dropped(x):
    return layers.Dropout(0.25)(x)


DROPPING = {
    "MLP, dropout": lambda x: layers.Dense(16)(dropped(layers.Dense(32, "silu")(x))),
    "MLP, dropout, scale": lambda x: LayerScale()(einsum(16)(dropped(einsum(32, "silu")(x)))),
    "gated MLP, dropout": lambda x: gated(x, between=dropped),
    "bias, dropout, sum, RMS norm": lambda x: layers.RMSNormalization()(x + dropped(einsum(16)(x))),
    "dropout, sum, layer norm": lambda x: layers.LayerNormalization()(
        layers.Dropout(0.5, (None, 1, 1))(x * 2) + einsum(16)(x)
    ),
}


@pytest.mark.usefixtures("float64", "fused_inference")
@pytest.mark.parametrize("pattern", DROPPING)
def test_a_dropout_keeps_its_mask(pattern):
    assert patterns(check_fused(model_of(DROPPING[pattern], TOKENS))) == [pattern]


@pytest.mark.parametrize("pattern", ["MLP, dropout", "gated MLP, dropout"])
def test_a_dropout_in_the_epilogue_keeps_its_mask(pattern, pretend):
    if not kf.native.load().gpus:
        pretend(generations=frozenset({90}))
    keras.config.set_dtype_policy("mixed_float16")
    assert patterns(check_fused(model_of(DROPPING[pattern], TOKENS), tolerance=2e-2)) == [pattern]


@pytest.mark.usefixtures("float64")
def test_a_dropout_before_a_sum_that_broadcasts_it_keeps_its_mask():
    model = model_of(
        lambda x: layers.RMSNormalization()(x + dropped(Written(lambda x: x[:1])(x))), TOKENS
    )
    assert "dropout" not in " ".join(patterns(check_fused(model)))


def test_a_relu_mlp_gains_only_by_its_epilogues(pretend):
    keras.config.set_dtype_policy("mixed_float16")
    model = model_of(lambda x: layers.Dense(16)(layers.Dense(32, "relu")(x)), TOKENS)
    for generation, expected in [(80, []), (90, ["MLP"])]:
        pretend(generations=frozenset({generation}))
        assert patterns(kf.fusion_report(model)) == expected
    if matrix.generations() <= {90}:
        check_fused(model, tolerance=2e-2)


@pytest.mark.parametrize(("tokens", "joins"), [(1, False), (127, False), (128, True)])
def test_few_rows_do_not_repay_joining_two_kernels(tokens, joins):
    model = kf.fuse(model_of(gated, (tokens, 256)))
    kernels = kernels_of(model, batch_for(model, rows=4), backward=True)
    assert ("FeedForwardGateGrad" in kernels, "SwiGLUGrad" in kernels) == (joins, not joins)


@pytest.mark.usefixtures("fused_inference")
@pytest.mark.parametrize(
    ("name", "adapted", "pattern"),
    [
        ("GeGLU", (0, 1, 2), "gated MLP"),
        ("GeGLU", (1,), "gated MLP"),
        ("by tanh", (0, 1), "MLP"),
        ("GELU", (0,), "MLP, scale"),
        ("GELU", (1,), "MLP"),
    ],
    ids=str,
)
def test_lora_follows_its_weights(name, adapted, pattern):
    model = model_of(MLPS[name], TOKENS)
    dense = [layer for layer in model.layers if hasattr(layer, "enable_lora")]
    for index in adapted:
        dense[index].enable_lora(2 + index, lora_alpha=3, b_initializer="random_normal")
    assert patterns(check_fused(model, tolerance=1e-4)) == [pattern]
    for weight in model.trainable_weights:
        weight.assign(weight * 3)
    fused = results(model, batch_for(model), True)
    assert_same(fused, results(kf.unfuse(model), batch_for(model), True), 1e-4)


@pytest.mark.usefixtures("float64")
def test_a_wide_depthwise_convolution_needs_no_batch_norm(pretend):
    pretend(gpu=True, onednn=False)
    model = model_of(lambda x: layers.LayerNormalization()(conv(x, 8, 7, groups=8)), (9, 9, 8))
    assert patterns(check_fused(model)) == ["convolution", "bias, layer norm"]
    assert "DepthwiseGrad" in kernels_of(model, batch_for(model), backward=True)
