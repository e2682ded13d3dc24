"""`torch.compile` takes the kernels into one graph."""

import keras
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from keras import layers, ops
from portable import assert_near, normal
from steps import compare, recomputed_nodes, twin

import keras_fused as kf

X = normal((4, 8, 8, 8))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def graph(*more):
    unit = layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(name="norm")
    return keras.Sequential([keras.Input(X.shape[1:]), *unit, layers.ReLU(), *more])


def results(model, call, x):
    torch.manual_seed(0)
    model.zero_grad()
    with torch.profiler.profile() as profile:
        (y := call(ops.array(x), training=True)).sin().sum().backward()
    launches = sum(event.name == "keras_fused::launch" for event in profile.events())
    grads = [each.value.grad for each in model.trainable_variables]
    return [y, *grads, *(each.value.clone() for each in model.variables)], launches


class Mixed(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner, self.gate, self.norm = graph(), kf.SwiGLU(), layers.LayerNormalization()

    def call(self, x):
        return self.norm(self.inner(self.gate([x, x]) + kf.ops.rms_norm(x, epsilon=0.1)))


MODELS = {
    "a graph": graph,
    "dropout and our layers": lambda: graph(layers.Dropout(0.5), kf.SwiGLU(), kf.RReLU(seed=1)),
    "a subclass": Mixed,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_run_without_a_graph_break_on_each_shape(name):
    eager, model = twin(MODELS[name], X, lambda model: model), twin(MODELS[name], X, kf.fuse)
    call = compiled(model)
    for x in (X, X[:3], X):
        found, launches = results(model, call, x)
        assert_near(found, results(eager, eager, x)[0], 1e-3)
        assert launches


def test_a_changed_setting_is_compiled_anew():
    def run(model, x, _):
        call, found = compiled(model) if kf.fusion_report(model).active else model, []
        for setting in [("epsilon", 0.5), ("epsilon", 2.0), ("epsilon", 3.0), ("trainable", False)]:
            setattr(model.get_layer("norm"), *setting)
            found.append(results(model, call, x)[0])
        return keras.tree.flatten(found)

    compare(graph, X, run=run, tolerance=1e-3)


def test_other_options_and_modes_are_compiled_anew():
    call = compiled(model := twin(graph, X, kf.fuse))
    assert results(model, call, X)[1]
    with kf.kernels("reference"):
        assert not results(model, call, X)[1]
    assert not results(kf.fuse(model, skip="norm"), call, X)[1]


def test_recomputing_gives_the_same():
    def build():
        units = [
            (layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization()) for _ in range(8)
        ]
        return graph(*(layer for unit in units for layer in unit))

    stock, model = twin(build, X, lambda m: m), twin(build, X, lambda m: kf.fuse(m, recompute=True))
    with recomputed_nodes() as nodes:
        assert_near(results(model, compiled(model), X)[0], results(stock, stock, X)[0], 1e-3)
    assert nodes


def test_a_mask_leaves_the_graph():
    def build():
        return keras.Sequential([layers.Masking(), layers.LayerNormalization()])

    x = ops.array(normal((2, 4, 8)))
    x[0, 2:] = 0
    stock, model, pool = (
        twin(build, x, lambda m: m),
        twin(build, x, kf.fuse),
        layers.GlobalAveragePooling1D(),
    )
    expected = pool(stock(x))
    # A mask breaks the graph of a stock model too.
    assert_near(torch.compile(lambda x: pool(model(x)), backend="aot_eager")(x), expected)


@pytest.mark.release
@pytest.mark.parametrize("recompute", [False, True])
def test_fit_with_jit_compile(recompute):
    def build():
        return graph(*graph().layers[:1], layers.BatchNormalization(), layers.Dropout(0.0))

    def run(model, x, _):
        model.compile("sgd", "mse", jit_compile=kf.fusion_report(model).active)
        model.fit(x, x, 2, shuffle=False, verbose=0)
        return [each.value for each in model.weights]

    assert compare(build, X, run=run, tolerance=1e-3, recompute=recompute)[2]["Norm"]


def test_the_report_says_what_dynamo_traces():
    model = twin(Mixed, X, kf.fuse)
    model.compile("sgd", "mse", jit_compile=True)
    report = kf.fusion_report(model)
    assert [entry.note for entry in report.fused] == ["convolution, batch norm, activation"]
    assert [entry.note[:13] for entry in report.left] == ["Dynamo traces"]
    seeded = graph(layers.Dropout(0.5, seed=1, name="drop"))
    seeded.compile("sgd", "mse", jit_compile=True)
    assert "`drop` draws from a seed" in str(kf.fusion_report(seeded))
