"""`fusion_report`, and `skip`."""

import collections

import keras
import pytest
import tensorflow as tf
from fusing import Residual, batch_for, kernels_of, model_of, patterns, reasons
from helpers import graph_ops
from keras import layers, ops
from samples import conv_norm

import keras_fused as kf


def compiled(model):
    model.compile(jit_compile=False)
    return model


def test_it_says_whether_the_model_is_fused_now(tmp_path):
    model = model_of(conv_norm)
    assert "not fused now" in str(kf.fusion_report(model))
    assert kf.fusion_report(kf.fuse(model)).active
    assert "not fused now" not in str(kf.fusion_report(model))
    model.save(tmp_path / "model.keras")
    copies = [keras.models.clone_model(model), keras.saving.load_model(tmp_path / "model.keras")]
    assert not any(kf.fusion_report(each).active for each in [*copies, kf.unfuse(model)])


def test_the_plan_has_the_kernels_that_run():
    model = compiled(kf.fuse(model_of(lambda x: Residual()(layers.MaxPooling2D()(conv_norm(x))))))

    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, model.trainable_weights)

    nodes = graph_ops(tf.function(step), batch_for(model))
    ran = sorted(node.op.partition(">")[2] for node in nodes if "KerasFused" in node.op)
    plan = kf.fusion_report(model).plan
    called = (line.partition(" = ")[2].partition("(")[0] for line in plan.splitlines())
    assert sorted(name for name in called if name[:1].isupper()) == ran
    assert repr(plan) == str(plan)


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda x: layers.Dropout(1.0, name="end")(x), "unusual dropout"),
        (lambda x: layers.Softmax(name="end")(x), "no form"),
        (lambda x: layers.ReLU(name="end", dtype="float16")(x), "another dtype"),
        (lambda x: [layers.Flatten(name="end")(x), x], "more than one"),
    ],
)
def test_it_names_the_layer_that_ended_a_region(end, reason):
    report = kf.fusion_report(compiled(model_of(lambda x: end(conv_norm(x)))))
    ((names, note),) = report.ends
    assert names == ("end",)
    assert reason in note
    assert note in str(report)


def test_it_gives_the_line_of_the_op_that_ended_a_region():
    def cumulate(x):
        return tf.cumsum(x, 1)

    (end,) = kf.fusion_report(model_of(lambda x: layers.Lambda(cumulate)(conv_norm(x)))).ends
    assert end.note.endswith(f"(test_report.py:{cumulate.__code__.co_firstlineno + 1})")


def test_it_is_never_empty_without_a_reason():
    assert "none of the patterns" in str(kf.fusion_report(model_of(layers.Dense(2), (3,))))
    assert "`skip`" in str(kf.fusion_report(model := model_of(layers.Dense(2)), skip=model))


def test_a_model_that_does_not_know_its_arguments():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.block, self.built = Residual(), True
            self.block.build((None, 6, 6, 8))
            self.block.built = False

        def call(self, x, y):
            return self.block(x + y)

    model, x = compiled(kf.fuse(Pair())), tf.ones((2, 6, 6, 8))
    assert "once it is called" in reasons(kf.fusion_report(model))[0]
    model(x, x)
    assert len(kf.fusion_report(model).fused) == 1


@pytest.mark.parametrize("how", ["layer", "class", "name", "path"])
def test_skip(how):
    block = Residual(name="block")
    inner = keras.Sequential([block], name="inner")
    model = compiled(model_of(lambda x: inner(ops.relu(conv_norm(x)))))
    skip = {"layer": [block], "class": Residual, "name": "block", "path": ["inner/block"]}[how]
    expected = kf.fusion_report(model, skip=skip)
    assert patterns(expected) == ["convolution, batch norm, activation"]
    assert expected.left == [(("inner/block",), "it is in `skip`")]
    kf.fuse(model)
    assert kf.fusion_report(kf.fuse(model, skip=skip)) == expected
    assert not kernels_of(inner, batch_for(model))
    assert kernels_of(model, batch_for(model))
    kf.fuse(model)
    assert kernels_of(inner, batch_for(model))


@pytest.mark.parametrize("entry", ["nothing", 3, int, layers.ReLU(name="stranger")], ids=repr)
def test_a_bad_skip_is_named(entry):
    with pytest.raises(ValueError, match=rf"`skip`.*Received: {entry!r}"):
        kf.fuse(model_of(conv_norm), skip=[entry])


class Transformer(layers.Layer):
    def build(self, shape):
        self.attention, self.norm = (
            layers.MultiHeadAttention(2, 4, dropout=0.1),
            layers.LayerNormalization(),
        )
        self.up, self.down, self.dropout = layers.Dense(16), layers.Dense(8), layers.Dropout(0.1)

    def call(self, x):
        x = self.norm(x + self.attention(x, x))
        scores = ops.softmax(ops.einsum("bqd,bkd->bqk", x, x))
        return x + self.down(self.dropout(ops.gelu(self.up(x)))) * ops.mean(scores)


def test_everything_heavy_has_a_row_and_equal_rows_are_counted():
    report = kf.fusion_report(compiled(model_of(lambda x: Transformer()(Transformer()(x)), (5, 8))))
    line = Transformer.call.__code__.co_firstlineno + 2
    assert collections.Counter(reasons(report)) == {
        "it is a lone matrix product, which the backend computes as fast": 8,
        "its attention is too short to gain": 2,
        f"its attention weights are returned, read elsewhere or changed (test_report.py:{line})": 2,
    }
    *rows, last = str(report).splitlines()
    assert [row.count(" more ") for row in rows if row.startswith(("fused", "left"))] == [1] * 5
    assert "CPU" not in str(report)
    assert f"{report.coverage:.0%}" in last
    assert f"{report.kept_bytes / 1e6:.1f} MB" in last


def test_the_coverage_is_a_share_of_the_bytes():
    def coverage(network):
        return kf.fusion_report(compiled(model_of(network))).coverage

    assert coverage(conv_norm) == 1
    assert coverage(lambda x: layers.Softmax()(conv_norm(x))) == pytest.approx(2 / 3)
    assert coverage(layers.Softmax()) == 0


def test_a_layer_in_a_branch_has_a_row_with_its_line():
    class Branching(layers.Layer):
        def build(self, shape):
            self.conv = layers.Conv2D(8, 1)
            self.conv.build(shape)

        def call(self, x):
            return ops.cond(ops.sum(x) > 0, lambda: self.conv(x), lambda: x)

    (reason,) = reasons(kf.fusion_report(model_of(Branching())))
    line = Branching.call.__code__.co_firstlineno + 1
    assert f"in a branch, a loop or a compiled function (test_report.py:{line})" in reason


def test_a_report_with_other_options_leaves_the_models_own():
    model = compiled(kf.fuse(model_of(conv_norm)))
    assert not kf.fusion_report(model, skip=layers.BatchNormalization).fused
    assert kernels_of(model, batch_for(model))
