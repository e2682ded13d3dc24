"""The layers in `model.fit`, and in saved files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import kernels_of
from helpers import HAS_GPU, assert_close, graph_ops, kernels_in, normal
from keras import layers
from processes import ROOT, python
from samples import every_family, every_layer

import keras_fused as kf
from keras_fused.bench import demo, kits
from keras_fused.native import matrix

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
KERNELS = {"Statistics", "Normalize", "NormalizeSums", "NormalizeGrad"}
KERNELS |= {op + suffix for op in ("SwiGLU", "RReLU", "ShuffleChannel") for suffix in ("", "Grad")}


def digit_classifier(kit, x):
    x = kit.shuffle(kit.block(x, [32], [3], [1]), 4)
    x = kit.block(x, [32, 32, 128], [1, 3, 1], [1, 2, 1], shortcut=True, repeats=2)
    x = kit.swiglu(kit.apply(layers.Dense(256), layers.GlobalAveragePooling2D()(x)))
    x = kit.rrelu(kit.apply(layers.Dense(64), x))
    return kit.apply(layers.Dense(10), x)


def test_fit_runs_the_kernels_inside_xla():
    model = kits.twins(digit_classifier, (8, 8, 1))["fused"]
    model.compile("adam", LOSS, jit_compile="auto" if HAS_GPU else True)
    assert model.jit_compile
    (x, y), _ = demo.digits()
    history = model.fit(x[:200], y[:200], 64, epochs=3, verbose=0).history["loss"]
    assert history[-1] < history[0]
    batch = tf.constant(x[:8]), tf.constant(y[:8])
    step = tf.function(model.train_step, jit_compile=True)
    assert kernels_in(graph_ops(step, batch)) >= KERNELS
    hlo = step.experimental_get_compiler_ir(batch)(stage="optimized_hlo")
    for kernel in KERNELS:
        assert f'custom_call_target="KerasFused{kernel}"' in hlo


def small_resnet(kit, x):
    x = kit.block(x, [16], [3], [1])
    x = kit.block(x, [8, 8, 32], [1, 3, 1], [1, 1, 1], shortcut=True, repeats=2)
    x = kit.block(x, [16, 16, 64], [1, 3, 1], [1, 2, 1], shortcut=True, repeats=2)
    return kit.apply(layers.Dense(10), layers.GlobalAveragePooling2D()(x))


def resnet18(kit, x):
    x = kit.block(x, [16], [3], [1])
    for stage in range(4):
        strides = [2 if stage else 1, 1]
        x = kit.block(x, [16 << stage] * 2, [3, 3], strides, shortcut=True, repeats=2)
    return kit.apply(layers.Dense(10), layers.GlobalAveragePooling2D()(x))


def unet(kit, x):
    """It labels each pixel with its digit, or as paper."""
    skips = []
    for width in (16, 32):
        skips.append(kit.block(x, [width] * 2, [3, 3], [1, 1]))
        x = layers.MaxPooling2D()(skips[-1])
    x = kit.block(x, [64] * 2, [3, 3], [1, 1])
    for width in (32, 16):
        x = layers.Concatenate()([kit.apply(layers.Conv2DTranspose(width, 2, 2), x), skips.pop()])
        x = kit.block(x, [width] * 2, [3, 3], [1, 1])
    return kit.apply(layers.Conv2D(11, 1), x)


def twins_and_another(network, rate=0.01):
    """Yields a network's two twins, and the stock one from another seed, ready to train."""
    models = kits.twins(network, (8, 8, 1))
    keras.utils.set_random_seed(1)
    models["other seed"] = kits.twins(network, (8, 8, 1))["stock"]
    for name, model in models.items():
        model.compile(keras.optimizers.SGD(rate, momentum=0.9), LOSS, jit_compile=False)
        yield name, model


def distances(curves):
    return {name: np.linalg.norm(np.subtract(c, curves["stock"])) for name, c in curves.items()}


@pytest.mark.release
def test_a_resnet_follows_the_stock_loss_curve():
    """352 steps on real digits. On a GPU these are the matrix kernels and the folded lowering."""
    keras.config.set_dtype_policy("mixed_bfloat16" if HAS_GPU else "float32")
    (x, y), _ = demo.digits()
    curves = {
        name: model.fit(x, y, 64, 16, 0, shuffle=False).history["loss"]
        for name, model in twins_and_another(small_resnet)
    }
    assert curves["fused"][-1] < 0.1 * curves["fused"][0]
    assert distances(curves)["fused"] < distances(curves)["other seed"]


@pytest.mark.release
@pytest.mark.parametrize(("network", "rate"), [(resnet18, 3e-4), (unet, 0.05)])
def test_the_implicit_gemm_follow_the_stock_loss_curve(network, rate, generation):
    """Step by step on real digits. At a higher rate, rounding parts two ResNets as a seed does."""
    keras.config.set_dtype_policy("mixed_bfloat16")
    (x, y), _ = demo.digits()
    y = np.where(x[..., 0] > 0.25, y[:, None, None], 10) if network is unet else y
    batches = [(x[at : at + 64], y[at : at + 64]) for at in range(0, len(x) - 63, 64)] * 2
    curves = {}
    for name, model in twins_and_another(network, rate):
        curves[name] = [model.reset_metrics() or model.train_on_batch(*each) for each in batches]
    assert curves["fused"][-1] < 0.5 * curves["fused"][0]
    assert distances(curves)["fused"] < 0.7 * distances(curves)["other seed"]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_dtype_policy(policy, mode):
    keras.config.set_dtype_policy(policy)
    model = every_layer()
    x = normal((4, 8, 8, 3))
    for layer in model.layers:
        x = layer(x, training=True)
        assert x.dtype == model.compute_dtype
    assert {weight.dtype for weight in model.weights} == {model.variable_dtype}


@pytest.mark.release
def test_saved_model_loads_in_a_new_process(tmp_path):
    model, x = every_layer(), normal((6, 8, 8, 3)).numpy()
    model.compile("sgd", LOSS, jit_compile=False)
    model.fit(x, np.arange(6), 4, verbose=0)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    np.save(tmp_path / "x.npy", x)
    script = f"""
import keras, numpy as np, tensorflow as tf
tf.function(lambda x: x + 1, jit_compile=True)(1.0)  # XLA has run before the kernels load
import keras_fused
tf.config.experimental.enable_tensor_float_32_execution(False)
model = keras.saving.load_model("{tmp_path}/model.keras")
np.save("{tmp_path}/y.npy", tf.function(model, jit_compile=True)(np.load("{tmp_path}/x.npy")))
"""
    python("-c", script)
    assert_close(np.load(tmp_path / "y.npy"), model(x), 1e-5)
    fresh = every_layer()
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_close(fresh(x), model(x), 0)


@pytest.mark.release
@pytest.mark.skipif(not HAS_GPU, reason="takes an hour without a GPU")
def test_resnet50_follows_its_twins_loss_in_fit():
    """A default `fit`, so with XLA, of 44 steps on digits that are enlarged to 64x64.

    The loss is the mean so far. Two runs of the stock model part by about half of the last bound.
    """
    keras.config.set_dtype_policy(
        "mixed_bfloat16" if min(matrix.generations()) >= 80 else "mixed_float16"
    )
    (x, y), _ = demo.digits()
    x = tf.image.resize(np.repeat(x, 3, -1), (64, 64))
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(64, drop_remainder=True)
    curves = {}
    for name in ("stock", "fused"):
        keras.utils.set_random_seed(0)
        model = keras.applications.ResNet50(
            weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None
        )
        # Each block starts near the identity. Otherwise rounding parts two runs at once.
        for layer in model.layers:
            if layer.name.endswith("_3_bn"):
                layer.gamma.assign(0.1 * layer.gamma)
        (kf.fuse(model) if name == "fused" else model).compile(
            keras.optimizers.SGD(2e-3, 0.9), LOSS
        )
        assert model.jit_compile
        curves[name] = losses = []
        noting = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs, losses=losses: losses.append(logs["loss"])
        )
        model.fit(data.repeat(2), verbose=0, shuffle=False, callbacks=[noting])
    print({name: np.round(curve[::6], 3).tolist() for name, curve in curves.items()})
    assert curves["fused"][-1] < 0.65 * curves["fused"][0]
    for steps, bound in [(1, 0.005), (16, 0.04), (44, 0.08)]:
        np.testing.assert_allclose(curves["fused"][:steps], curves["stock"][:steps], bound)


@pytest.mark.release
@pytest.mark.parametrize("policy", ["mixed_float16", "float32"])
def test_determinism(policy):
    script = """
import sys, keras, numpy as np, tensorflow as tf, keras_fused as kf
sys.path.insert(0, sys.argv[2])
from samples import every_family
tf.config.experimental.enable_op_determinism()
keras.config.set_dtype_policy(sys.argv[1])
def run():
    keras.utils.set_random_seed(0)
    block = kf.FusedConvBNReLUBlock(
        [8, 8, 8], [1, 3, 1], shortcut=True, repeats=2, exhaustive_search=True
    )
    model = kf.fuse(keras.Sequential([keras.Input((16, 16, 8)), block, kf.RReLU(), every_family()]))
    block.norms[1].trainable = block.norms[3].trainable = False
    model.compile("sgd", "mse")
    model.fit(np.random.normal(size=(64, 16, 16, 8)), np.ones((64, 16)), 16, 25, 0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    return b"".join(weight.tobytes() for weight in model.get_weights())
assert run() == run()
assert not (kf.native.builds.cache_folder() / "search").exists()
"""
    assert python("-c", script, policy, ROOT / "tests").returncode == 0


def test_the_model_of_the_long_runs_has_every_family(generation):
    keras.config.set_dtype_policy("mixed_float16")
    model = kf.fuse(every_family())
    found = kernels_of(model, normal((16, 16, 16, 8)), backward=True)
    assert found >= {"FoldGrad", "Depthwise", "Accumulate", "Pool", "GroupNorm", "LayerNorm"}
    assert found >= {"ConvDgradSums", "GemmWgrad", "FeedForwardGateGrad"}
