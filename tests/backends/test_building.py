"""Models that are fused before they are built, or that were built in a `RematScope`."""

import keras
import pytest
from keras import layers
from portable import normal
from processes import python
from steps import IS_JAX, compare, fused_nodes, step

import keras_fused as kf

X = normal((4, 6, 8))
only_jax = pytest.mark.skipif(not IS_JAX, reason="it is JAX's")
pytestmark = pytest.mark.usefixtures("as_on_a_cpu")


@pytest.mark.parametrize("kind", ["subclass", "sequential"])
def test_a_model_that_is_not_built(kind):
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = layers.BatchNormalization()
            self.first.build(X.shape)

        def build(self, shape):
            self.second = layers.BatchNormalization(name="second")

        def call(self, x):
            return self.second(self.first(x))

    def stack():
        return keras.Sequential([layers.BatchNormalization(name=name) for name in ("a", "second")])

    model = kf.fuse(Late() if kind == "subclass" else stack(), skip="second")
    assert "once it is called" in str(kf.fusion_report(model))
    model.compile("sgd", "mse")
    with fused_nodes() as nodes:
        model.fit(X, X, verbose=0)
    assert set(nodes) == {"Norm"}
    report = kf.fusion_report(model)
    assert (len(report.fused), report.left) == (1, [(("second",), "it is in `skip`")])


def test_a_bad_skip_is_named_once_the_model_is_built():
    model = kf.fuse(keras.Sequential([layers.BatchNormalization()]), skip="nothing")
    with pytest.raises(ValueError, match="Received: 'nothing'"):
        model(X)


class Normed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = layers.Dense(8), layers.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.dense(x))


@pytest.mark.parametrize("mode", [pytest.param("full", marks=only_jax), "activations"])
def test_layers_that_were_built_in_a_remat_scope(mode):
    def build():
        with keras.RematScope(mode):
            model = Normed()
            model(X)
            return model

    def run(model, x, after):
        first = step(model, x)
        model.set_weights([2 * each for each in model.get_weights()])
        return [*first, *step(model, x)]

    assert compare(build, X, run=run)[2]["LayerNorm"] >= 2


def test_the_first_fuse_may_be_in_a_remat_scope_and_imports_no_other_backend():
    script = """
import sys, keras, numpy as np, keras_fused as kf
def model():
    return keras.Sequential([keras.Input((4, 8)), keras.layers.BatchNormalization()])
first, loaded = model(), set(sys.modules)
with keras.RematScope("full"):
    kf.fusion_report(kf.fuse(first))
later = kf.fuse(model())
later(np.ones((2, 4, 8)), training=True)
assert kf.fusion_report(later).fused
assert not {"tensorflow", "jax", "torch"} & set(sys.modules) - loaded
"""
    python("-c", script)
