"""`ops.linear_cross_entropy`, and the head and loss that `fuse` joins in `fit` and `evaluate`."""

import contextlib
import functools
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops
from portable import assert_near, normal, to_numpy, with_gradients

import keras_fused as kf
from keras_fused import native
from keras_fused.runtime import cross_entropy

pytestmark = pytest.mark.usefixtures("exact_products")
BACKEND = keras.backend.backend()

CLASSES = 1030
X, KERNEL, BIAS = normal((3, 7, 16)), normal((16, CLASSES), 1) * 0.5, normal((CLASSES,), 2)
LABELS = np.random.default_rng(0).integers(0, 6, (3, 7))
WEIGHTS = np.abs(normal((3, 7), 3))


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch.multiple(cross_entropy, _FEWEST_ROWS=8, _MOST_ROWS=8):
        yield


@pytest.mark.parametrize("soft_cap", [None, 4.0])
def test_the_op_equals_keras(soft_cap, mode):

    def logits(x, kernel, bias):
        z = ops.matmul(x, ops.transpose(kernel)) + ops.convert_to_tensor(bias)
        return ops.tanh(z / soft_cap) * soft_cap if soft_cap else z

    def losses(*operands):
        return keras.losses.sparse_categorical_crossentropy(LABELS, logits(*operands), True, 3)

    def ours(x, kernel, bias, weights):
        settings = {"transpose_kernel": True, "soft_cap": soft_cap, "ignore_class": 3}
        return kf.ops.linear_cross_entropy(
            x, kernel, LABELS, bias=bias, sample_weight=weights, **settings
        )

    operands = X, KERNEL.T.copy(), BIAS, WEIGHTS
    found, rows = with_gradients(lambda *x: ours(*x).loss, *operands), ours(*operands)
    assert_near(found, with_gradients(lambda *x: ops.sum(losses(*x[:3]) * x[3]), *operands))
    assert_near(rows.losses, losses(*operands[:3]))
    np.testing.assert_array_equal(
        to_numpy(rows.predictions), to_numpy(logits(*operands[:3])).argmax(-1)
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("compiles", [False, True])
def test_tiny_weights_and_a_large_loss_scale_keep_their_precision(dtype, compiles):
    def gradients(x, kernel):
        def loss(x, kernel):
            return kf.ops.linear_cross_entropy(x, kernel, LABELS, sample_weight=1e-7).loss * 2.0**20

        return native.backend().vjp(loss, [x, kernel], ops.ones(()))

    x, kernel = (ops.cast(ops.cast(each, dtype), "float32") for each in (X, KERNEL))
    run = native.backend().compiled(gradients) if compiles else gradients
    assert_near(
        run(ops.cast(x, dtype), kernel), gradients(x, kernel), 2e-2 if dtype == "bfloat16" else 3e-3
    )


def test_a_frozen_kernel_still_gets_a_gradient_that_is_asked_for():
    head = cross_entropy.Head(None, None, trained=frozenset({"x"}))

    def loss(x, kernel):
        return cross_entropy.cross_entropy(head._replace(x=x, kernel=kernel), LABELS, WEIGHTS).loss

    def expected(x, kernel):
        return kf.ops.linear_cross_entropy(x, kernel, LABELS, sample_weight=WEIGHTS).loss

    assert_near(with_gradients(loss, X, KERNEL), with_gradients(expected, X, KERNEL))


def test_no_rows_give_no_loss():
    found = with_gradients(
        lambda *x: kf.ops.linear_cross_entropy(*x, LABELS[:0]).loss, X[:0], KERNEL
    )
    assert [tuple(x.shape) for x in found] == [(), (0, 7, 16), KERNEL.shape]
    assert not any(to_numpy(x).any() for x in found)


@pytest.mark.parametrize("label", [-1, CLASSES, 2**30])
def test_a_label_outside_the_classes_gives_what_stock_does(label):
    labels = ops.array(np.where(LABELS == 3, label, LABELS), "int32")
    found = native.backend().compiled(lambda y: kf.ops.linear_cross_entropy(X, KERNEL, y).losses)
    stock = native.backend().compiled(
        lambda y: ops.sparse_categorical_crossentropy(y, ops.array(X @ KERNEL), True)
    )
    if BACKEND == "torch":
        # On a GPU, stock too fails an assertion that ends the CUDA context.
        with keras.device("cpu"), pytest.raises(IndexError, match=rf"1030\). Received: {label}"):
            found(labels.cpu())
        labels = ops.where(labels == label, -100, labels)
    np.testing.assert_allclose(to_numpy(found(labels)), to_numpy(stock(labels)), 1e-4)
    if BACKEND == "tensorflow" and not native.load().gpus:
        with pytest.raises(Exception, match=r"Labels must be in \[0, 1030\)"):
            kf.ops.linear_cross_entropy(X, KERNEL, labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": KERNEL.T}, r"Received: shapes \(1030, 16\) and \(3, 7, 16\)"),
        ({"labels": LABELS[0]}, r"`labels` must have shape \(3, 7\). Received: \(7,\)"),
        ({"bias": BIAS[:5]}, r"`bias` must have shape \(1030,\)"),
        ({"sample_weight": np.ones(3)}, r"`sample_weight` must broadcast to shape \(3, 7\)"),
        ({"soft_cap": -1}, "Received: soft_cap=-1"),
        ({"ignore_class": 0.5}, "Received: ignore_class=0.5"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        kf.ops.linear_cross_entropy(**{"x": X, "kernel": KERNEL, "labels": LABELS} | change)


def with_lora(x, embedding):
    head = layers.Dense(CLASSES)
    logits = head(x)
    head.enable_lora(2)
    return logits


HEADS = {
    "Dense": lambda x, _: layers.Dense(CLASSES)(x),
    "frozen": lambda x, _: layers.Dense(CLASSES, trainable=False)(x),
    "LoRA": with_lora,
    "EinsumDense": lambda x, _: layers.EinsumDense("btd,vd->btv", (None, CLASSES), bias_axes="v")(
        x
    ),
    "tied": lambda x, embedding: embedding(x, reverse=True),
    "softmax": lambda x, _: layers.Dense(CLASSES, "softmax")(x),
}
TOKENS = np.random.default_rng(1).integers(0, 6, (5, 9))
DATA = TOKENS[:, :-1], TOKENS[:, 1:], np.abs(normal((5, 8)))


@contextlib.contextmanager
def kernels_called():
    with mock.patch.object(native.backend(), "call", wraps=native.backend().call) as call:
        yield lambda: {each.args[0] for each in call.call_args_list if "Entropy" in each.args[0]}


def trained(head, prepare, loss, outputs=lambda y: y, data=DATA, **settings):
    """Returns all that `fit` and `evaluate` give, and the new weights."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((8,), dtype="int32")
    embedding = layers.ReversibleEmbedding(CLASSES, 16, mask_zero=True, logit_soft_cap=3.0)
    y = head(layers.LayerNormalization()(embedding(tokens)), embedding)
    model = prepare(keras.Model(tokens, outputs(y)))
    settings = {"jit_compile": BACKEND == "jax", "weighted_metrics": ["accuracy"]} | settings
    model.compile(keras.optimizers.SGD(1.0), loss, **settings)
    x, y, weights = data
    history = model.fit(x, y, 3, 2, 0, sample_weight=weights, shuffle=False).history
    logs = model.evaluate(x, y, 5, 0, weights)
    return model, [ops.array(each) for each in (*history.values(), logs, *model.weights)]


def check(head, loss, fuses=True, **settings):
    _, expected = trained(head, lambda model: model, loss, **settings)
    with kernels_called() as called:
        model, found = trained(head, kf.fuse, loss, **settings)
    assert_near(found, expected)
    assert called() >= {"CrossEntropyGrad", "CrossEntropy"} if fuses else not called()
    return model


Sparse = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


@pytest.mark.parametrize("name", ["Dense", "frozen", "LoRA", "EinsumDense", "tied"])
def test_heads_are_fused_with_their_loss(name):
    compiles = BACKEND == "jax" or (BACKEND, name) == ("tensorflow", "tied")
    model = check(HEADS[name], Sparse(), jit_compile=compiles)
    assert "head, cross-entropy" in [entry.note for entry in kf.fusion_report(model).fused]


@pytest.mark.parametrize(
    "loss", ["sparse_categorical_crossentropy", Sparse(from_logits=False, ignore_class=3)]
)
def test_a_softmax_is_fused_too(loss):
    check(HEADS["softmax"], loss)


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_reductions_and_an_ignored_class(reduction):
    data = DATA[0], np.where(DATA[1] == 3, -100, DATA[1])[..., None], DATA[2] * 0.1
    check(HEADS["Dense"], Sparse(reduction=reduction, ignore_class=-100), data=data)


def test_other_outputs_and_metrics_still_get_the_logits():
    settings = {"outputs": lambda y: [y, ops.mean(y, -1)], "loss_weights": [0.5, 2.0]}
    settings["weighted_metrics"] = [["accuracy", "sparse_top_k_categorical_accuracy"], []]
    data = DATA[0], [DATA[1], DATA[2]], None
    check(HEADS["Dense"], [Sparse(), "mse"], BACKEND != "torch", data=data, **settings)


@pytest.mark.parametrize("name", ["Dense", "tied"])
def test_a_metric_gets_the_logits_from_before_the_update(name):
    def entropy(labels, logits):
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    check(HEADS[name], Sparse(), weighted_metrics=[entropy])


def test_another_loss_gets_the_logits_and_the_report_says_so():
    class Own(keras.losses.SparseCategoricalCrossentropy):
        def call(self, y_true, y_pred):
            return super().call(y_true, y_pred) ** 0.5

    model = check(HEADS["Dense"], Own(from_logits=True), fuses=False)
    assert "no plain sparse cross-entropy" in str(kf.fusion_report(model))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs a tape")
def test_a_tape_of_the_users_gets_the_gradient_of_the_logits():
    import tensorflow as tf

    model, _ = trained(HEADS["Dense"], kf.fuse, Sparse())

    def gradient(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = model.compute_loss(x, y, logits)
        return tape.gradient(loss, logits)

    assert_near(tf.function(gradient)(*DATA[:2]), gradient(*DATA[:2]))
    model.train_step = lambda data: {}
    assert "your `train_step` may ask for its gradient" in str(kf.fusion_report(model))


@pytest.mark.skipif(BACKEND == "torch", reason="reads XLA's program")
def test_the_compiled_step_holds_no_whole_logits():
    model, _ = trained(HEADS["Dense"], kf.fuse, Sparse(), jit_compile=True)
    data = tuple(map(ops.array, DATA))
    if BACKEND == "jax":
        import jax

        state = model._get_jax_state(True, True, True, True)
        text = jax.jit(model.train_step).lower(state, data).compile().as_text()
    else:
        text = (
            native.backend()
            .compiled(model.train_step)
            .experimental_get_compiler_ir(data)("optimized_hlo")
        )
    assert "[8,1152]" in text
    assert f"[5,8,{CLASSES}]" not in text
    assert f"[40,{CLASSES}]" not in text


def test_a_trained_model_saves_and_goes_back_to_stock(tmp_path):
    model, _ = trained(HEADS["Dense"], kf.fuse, Sparse())
    expected = model.evaluate(*DATA[:2], verbose=0)
    model.save(tmp_path / "model.keras")
    with kernels_called() as called:
        for each in (keras.saving.load_model(tmp_path / "model.keras"), kf.unfuse(model)):
            np.testing.assert_allclose(each.evaluate(*DATA[:2], verbose=0), expected, 1e-5)
    assert not called()
