"""JAX's transformations and `keras.distribution`."""

import functools
import re

import keras
import numpy as np
import pytest
from portable import assert_near, normal, results, to_numpy
from samples import every_layer, mobile_network
from small_networks import NETWORKS

import keras_fused as kf
from keras_fused.native import builds, library, mode

if keras.backend.backend() != "jax":
    pytest.skip("needs KERAS_BACKEND=jax", allow_module_level=True)

import jax
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from keras_fused.native.jax import calls


def as_function(model):
    variables = [
        [v.value for v in each]
        for each in (model.trainable_variables, model.non_trainable_variables)
    ]
    return lambda x: model.stateless_call(*variables, x, training=True)[0]


def pointwise(x):
    return kf.ops.clip(kf.ops.rrelu(kf.ops.shuffle_channel(kf.ops.swiglu(x[..., :2]), 1)), -0.1, 1)


def loss(function):
    return lambda x: jax.numpy.sin(function(x)).sum()


TRANSFORMS = {
    "eager grad": lambda f: jax.grad(loss(f)),
    "grad of jit": lambda f: jax.grad(loss(jax.jit(f))),
    "vmap": lambda f: jax.jit(lambda x: jax.vmap(f)(jax.numpy.stack([x, x * x]))),
    "vmap of grad": lambda f: jax.jit(
        lambda x: jax.vmap(jax.grad(loss(f)))(jax.numpy.stack([x, -x]))
    ),
    "grad of vmap": lambda f: jax.jit(
        jax.grad(lambda x: loss(jax.vmap(f))(jax.numpy.stack([x, -x])))
    ),
    "checkpoint": lambda f: jax.jit(jax.grad(loss(jax.checkpoint(f)))),
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [x * x]),
    "jvp of jit": lambda f: lambda x: jax.jvp(jax.jit(f), [x], [x * x]),
    "jacfwd": lambda f: jax.jit(lambda x: jax.jacfwd(lambda a: f(x * a))(jax.numpy.ones(3))),
    "hessian": lambda f: jax.jit(lambda x: jax.hessian(lambda a: loss(f)(x + a * x**2))(0.5)),
    "grad of jvp": lambda f: jax.jit(jax.grad(loss(lambda x: jax.jvp(f, [x], [x * x])[1]))),
    "grad of grad": lambda f: jax.jit(jax.grad(loss(jax.grad(loss(f))))),
}


def attending(x):
    y = kf.ops.attention(x, x[:, :, :1], x[:, :, 1:2], mask=x[:, None, None, :, 0, 0] > -1)
    return (
        y * kf.ops.linear_cross_entropy(y, x[0, 0].T, np.ones(x.shape[:3]), sample_weight=0.01).loss
    )


@pytest.fixture(params=["pointwise", "attending", "model"])
def function(request):
    if request.param == "model":
        return as_function(kf.fuse(mobile_network()))
    return pointwise if request.param == "pointwise" else attending


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name, function):
    x = jax.numpy.asarray(normal((2, 12, 12, 3)))
    # A new function each time, since JAX would reuse the trace of the other mode.
    ours = TRANSFORMS[name](lambda x: function(x))(x)
    with kf.kernels("reference"):
        assert_near(ours, TRANSFORMS[name](lambda x: function(x))(x), 1e-3)


def test_the_kernels_run():
    step = jax.grad(loss(as_function(kf.fuse(mobile_network()))))
    found = set(
        re.findall(r'kernel = "(\w+)"', jax.jit(step).lower(normal((2, 12, 12, 3))).as_text())
    )
    assert found >= {"NormalizePoolGrad", "Depthwise", "DepthwiseGrad", "NormalizeSums"}


def test_the_search_runs_while_tracing(generation):
    if not library.load().gpus:
        pytest.skip("needs a GPU")
    block = kf.FusedConvBNReLUBlock(64, 1, exhaustive_search=True, dtype="mixed_bfloat16")
    block.build((8, 8, 8, 16))
    assert np.isfinite(to_numpy(results(block, normal((8, 8, 8, 16)))[0])).all()
    assert list((builds.cache_folder() / "search").glob("*.json"))


@pytest.fixture
def distribution():
    return keras.distribution.DataParallel(devices=jax.devices("cpu"))


@pytest.mark.parametrize("rows", [8, 6])
def test_data_parallel_has_the_statistics_of_the_whole_batch(rows, distribution):
    x = normal((rows, 12, 12, 3)) + np.linspace(-2, 2, rows, dtype="float32")[:, None, None, None]
    with distribution.scope():
        model = mobile_network()
        stock = results(model, x)
        assert_near(results(kf.fuse(model), x), stock)


@pytest.mark.parametrize("name", ["dense", "u_net", "excited", "dropped"])
def test_data_parallel_across_memory_bound_ops(name, distribution):
    x = normal((8, 6, 8, 8)) + np.linspace(-2, 2, 8, dtype="float32")[:, None, None, None]
    with distribution.scope():
        model = keras.Model(inputs := keras.Input((6, 8, 8)), NETWORKS[name][0](inputs))
        stock = results(model, x)
        assert_near(results(kf.fuse(model), x), stock)


def test_data_parallel_on_an_empty_batch(distribution):
    with distribution.scope():
        stack = [kf.RReLU(), kf.SwiGLU(), kf.FusedLayerNorm(), kf.FusedConvBNReLUBlock(8, 1)]
        model = keras.Sequential([keras.Input((6, 8, 8)), *stack])
        assert results(model, normal((0, 6, 8, 8)))[0].shape == (0, 6, 8, 8)


def test_data_parallel_on_each_lowering(distribution, lowering):
    x = normal((8, 6, 6, 16)) + np.linspace(-2, 2, 8, dtype="float32")[:, None, None, None]
    with distribution.scope():
        block = kf.FusedConvBNReLUBlock(32, 1, activation=None, dtype="mixed_float16")
        block.build(x.shape)
        ours = results(block, x)
        with kf.kernels("reference"):
            assert_near(ours, results(block, x), 5e-3)


@pytest.mark.parametrize("make", [every_layer, lambda: kf.fuse(mobile_network())])
def test_data_parallel_gathers_nothing(make, distribution):
    with distribution.scope():
        model = make()
        sharding = NamedSharding(distribution.device_mesh.backend_mesh, PartitionSpec("batch"))
        x = jax.device_put(normal((20, *model.input_shape[1:])), sharding)
        text = jax.jit(functools.partial(results, model)).lower(x).compile().as_text()
        assert "all-reduce" in text
        assert not re.search("all-gather|all-to-all|collective-permute", text)
        kernels = [line for line in text.splitlines() if '"KerasFused"' in line]
        assert any("[5," in line for line in kernels)
        assert not any("[20," in line for line in kernels)
        model.compile("adam", "mse")
        y = normal(jax.eval_shape(as_function(model), x).shape)
        losses = model.fit(np.asarray(x), y, 20, 6, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def language_model(rate=0.0):
    tokens = keras.Input((40,), dtype="int32")
    x = keras.layers.Embedding(9, 16, mask_zero=True)(tokens)
    y = keras.layers.LayerNormalization()(x)
    y = keras.layers.MultiHeadAttention(2, 8, dropout=rate)(y, y, use_causal_mask=True)
    return keras.Model(tokens, keras.layers.Dense(1024)(x + y))


@pytest.mark.usefixtures("exact_products")
def test_data_parallel_attention_and_loss_gather_nothing(distribution):
    tokens, found = np.random.default_rng(0).integers(0, 9, (12, 40), "int32"), []
    with distribution.scope():
        for prepare in (lambda model: model, kf.fuse):
            keras.utils.set_random_seed(0)
            model = prepare(language_model())
            model.compile(
                "sgd", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"]
            )
            logs = model.fit(tokens, tokens, 12, 2, 0, shuffle=False).history
            found.append([*map(np.array, logs.values()), *model.get_weights()])
        sharding = NamedSharding(distribution.device_mesh.backend_mesh, PartitionSpec("batch"))
        state, data = (
            model._get_jax_state(True, True, True, True),
            jax.device_put((tokens, tokens), sharding),
        )
        text = jax.jit(model.train_step).lower(state, data).compile().as_text()
    assert_near(found[1], found[0])
    assert all(kernel in text for kernel in ("AttentionGrad", "CrossEntropyGrad"))
    assert not re.search("all-gather|all-to-all|collective-permute", text)


@pytest.mark.usefixtures("exact_products")
def test_each_shard_draws_its_own_attention_dropout(distribution):
    with distribution.scope():
        run = jax.jit(as_function(kf.fuse(language_model(0.5))))
        logits = np.asarray(run(np.tile(np.arange(40, dtype="int32") % 8 + 1, (4, 1))))
    assert len({sample.tobytes() for sample in logits}) == 4


def test_memory_grows_linearly_with_the_length():
    x = keras.Input((None, 64))
    y = keras.layers.MultiHeadAttention(1, 64)(x, x, use_causal_mask=True, training=True)
    step = jax.jit(jax.grad(loss(as_function(kf.fuse(keras.Model(x, y))))))
    shapes = (jax.ShapeDtypeStruct((1, length, 64), "float32") for length in (2048, 20480))
    short, long = (step.lower(x).compile().memory_analysis().temp_size_in_bytes for x in shapes)
    assert long <= 10.5 * short


def transformer():
    x = keras.Input((6, 16))
    h = x + keras.layers.Dense(16)(x)
    y = keras.layers.Dense(32, "gelu", name="up")(keras.layers.LayerNormalization()(h))
    return keras.Model(x, h + keras.layers.Dense(16, name="down")(y))


def own_layers():
    stack = [kf.FusedConvBNReLUBlock(16, 1), kf.SwiGLU(), kf.Clip(-1, 1), kf.FusedGroupNorm(2)]
    return keras.Sequential([keras.Input((6, 6, 8)), *stack, kf.ShuffleChannel(2)])


def gradients_of(model, wrap=lambda function: function):
    """Returns a new function of the weights and the input, so that no trace is reused."""
    state = [variable.value for variable in model.non_trainable_variables]
    call = wrap(lambda weights, x: model.stateless_call(weights, state, x, training=True)[0])
    return jax.jit(jax.grad(lambda weights, x: jax.numpy.sin(call(weights, x)).sum(), (0, 1)))


def compare_on_devices(model, weights, x, wrap=lambda function: function):
    """Checks the gradients, and that nothing more is gathered. Returns the calls of kernels."""

    def run():
        compiled = gradients_of(model, wrap).lower(weights, x).compile()
        gathers = re.findall(r"(\S+) (?:all-gather|all-to-all)", compiled.as_text())
        return compiled(weights, x), gathers, compiled.as_text()

    with kf.kernels("reference"):
        stock, stock_gathers, _ = run()
    kf.fuse(model)
    ours, gathers, text = run()
    assert_near(ours, stock, 1e-3)
    assert len(gathers) <= len(stock_gathers), gathers
    return [line for line in text.splitlines() if '"KerasFused"' in line]


def placed(model, kind, spec):
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    weights = [variable.value for variable in model.trainable_variables]
    x = jax.device_put(normal((20, *model.input_shape[1:])), NamedSharding(mesh, spec))
    return mesh, jax.device_put(weights, NamedSharding(mesh, PartitionSpec())), x


MODELS = pytest.mark.parametrize("make", [mobile_network, transformer, own_layers])
ROWS = PartitionSpec("batch")


@MODELS
@pytest.mark.filterwarnings("ignore:.*nothing to fuse")
def test_a_gradient_through_shard_map(make):
    mesh, weights, x = placed(model := make(), AxisType.Auto, ROWS)
    wrap = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(PartitionSpec(), ROWS), out_specs=ROWS
    )
    assert any("[5," in line for line in compare_on_devices(model, weights, x, wrap))


@MODELS
@pytest.mark.parametrize(("spec", "rows"), [(ROWS, 5), (PartitionSpec(), 20)])
@pytest.mark.filterwarnings("ignore:.*nothing to fuse")
def test_a_gradient_on_an_explicit_mesh(make, spec, rows):
    mesh, weights, x = placed(model := make(), AxisType.Explicit, spec)
    with kf.kernels("reference"):
        stock = gradients_of(model)(*jax.device_get((weights, x)))
    with jax.set_mesh(mesh):
        compiled = gradients_of(kf.fuse(model)).lower(weights, x).compile()
        ours = compiled(weights, x)
    assert_near(ours, stock, 1e-3)
    assert "all-gather" not in compiled.as_text()
    assert re.search(rf'\[{rows},.*"KerasFused"', compiled.as_text())


@MODELS
@pytest.mark.filterwarnings("ignore:.*nothing to fuse")
def test_arrays_whose_sharding_is_unknown_while_tracing_stay_sharded(make):
    _, weights, x = placed(model := make(), AxisType.Auto, ROWS)
    assert not compare_on_devices(model, weights, x)


def test_model_parallel_gathers_nothing_that_stock_does_not():
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], jax.devices("cpu"))
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["up/kernel"], layouts["down/kernel"] = (None, "model"), ("model", None)
    with keras.distribution.ModelParallel(layout_map=layouts).scope():
        model = transformer()
        x = jax.device_put(normal((20, 6, 16)), NamedSharding(mesh.backend_mesh, ROWS))
        compare_on_devices(model, [variable.value for variable in model.trainable_variables], x)
        assert "ModelParallel" in str(kf.fusion_report(model))


def test_a_sparse_input_runs_the_stock_layers():
    x = keras.Input((8,), sparse=True)
    model = keras.Model(x, keras.layers.BatchNormalization()(keras.layers.Dense(8)(x)))
    batch = sparse.BCOO.fromdense(normal((4, 8)))
    stock = model(batch)
    assert_near(kf.fuse(model)(batch), stock)


def test_each_shard_draws_its_own_slopes(distribution):
    def slopes(x):
        return kf.ops.rrelu(x, training=True, seed=1)

    with distribution.scope():
        x = -jax.numpy.ones((4, 64))
        out, grad = jax.jit(slopes)(x), jax.jit(jax.grad(lambda x: slopes(x).sum()))(x)
    assert len(np.unique(out, axis=0)) == 4
    assert_near(grad, -out)


class Tpu:
    platform, device_kind = "tpu", "TPU v5"
    client = type("Client", (), {"platform_version": "libtpu"})


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ((calls, "ffi_version", lambda: (0, 0)), "JAX has 0.0"),
        ((calls, "ffi_version", lambda: (1, 9)), "JAX has 1.9"),
        ((jax, "local_devices", lambda: [Tpu]), "TPU v5"),
    ],
)
def test_a_jax_that_the_build_cannot_serve(patch, cause, monkeypatch):
    monkeypatch.setattr(*patch)
    monkeypatch.setattr(library, "attempt", functools.cache(library.attempt.__wrapped__))
    mode._warn_once.cache_clear()
    with kf.kernels("auto"), pytest.warns(RuntimeWarning, match=cause) as caught:
        outputs = [kf.ops.clip([-1.0, 2.0], 0) for _ in range(2)]
    assert len(caught) == 1
    assert outputs[1].tolist() == [0, 2]
