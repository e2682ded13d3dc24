"""On TensorFlow, a plan is made for the batch that runs, although the trace leaves it unknown."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fusing import model_of
from samples import conv_norm

import keras_fused as kf
from keras_fused import planner

X, Y = np.zeros((14, 6, 6, 8), "float32"), np.zeros((14, 6, 6, 8), "float32")


class Batches(keras.utils.PyDataset):
    batch_size = 5

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[:5], Y[:5]


def own_loop(model):
    spec = tf.TensorSpec((None, *X.shape[1:]))
    tf.function(lambda x: model(x, training=True), input_signature=[spec])(tf.constant(X[:5]))


LOOPS = {
    "arrays": lambda model: model.fit(X, Y, 5, verbose=0),
    "a dataset": lambda model: model.fit(
        tf.data.Dataset.from_tensor_slices((X, Y)).batch(5).prefetch(1), shuffle=False, verbose=0
    ),
    "a generator": lambda model: model.fit(
        ((X[:5], Y[:5]) for _ in range(3)), shuffle=False, verbose=0
    ),
    "a PyDataset": lambda model: model.fit(Batches(), verbose=0),
    "evaluate": lambda model: model.evaluate(X, Y, 5, verbose=0),
    "a loop of the user's": own_loop,
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_plan_is_for_the_running_batch(name, monkeypatch):
    def noted(graph, target, budget=None):
        batches.append(graph.nodes[0].input.shape[0] or target.batch)
        return plan(graph, target, budget)

    model, batches, plan = kf.fuse(model_of(conv_norm)), [], planner.plan
    model.compile("sgd", "mse", jit_compile=False)
    monkeypatch.setattr(planner, "plan", noted)
    LOOPS[name](model)
    assert set(batches) - {4} == {5}
