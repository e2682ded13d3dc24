"""Two processes under `DistributedDataParallel` match one."""

import os
import sys

import keras
import numpy as np
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from portable import assert_near, normal, to_numpy
from processes import python

import keras_fused as kf

X = normal((6, 8, 8, 8))
FAR = 1000 + normal((6, 8))  # whose variance float32 loses beside the square of the mean


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.block = kf.FusedConvBNReLUBlock([8, 8], shortcut=True, synchronized=True)
        self.norm, self.dense = keras.layers.LayerNormalization(), keras.layers.Dense(8)

    def call(self, x):
        return self.norm(x + self.dense(self.block(x)))


def train(x, wrap):
    """Returns the weights after steps of a loop, and then of `fit`."""
    keras.utils.set_random_seed(0)
    model = kf.fuse(Network())
    model(x)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(keras.ops.array(x), training=True).sin().mean().backward()
        optimizer.step()
    del wrapped
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.train_on_batch(x, x)
    return list(map(to_numpy, model.weights))


def variance_of(x):
    (layer := kf.FusedBatchNormReLU(momentum=0.0, synchronized=True))(x, training=True)
    return to_numpy(layer.weights[-1])


def work(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    weights = train(X[rank::2], torch.nn.parallel.DistributedDataParallel)
    slopes = to_numpy(kf.RReLU(seed=1)(-np.ones((1, 16), "float32"), training=True))
    np.savez(f"{folder}/{rank}.npz", *weights, variance_of(FAR[rank::2]), slopes)
    torch.distributed.destroy_process_group()


def test_two_processes_match_one_and_draw_apart(tmp_path):
    python(__file__, tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    first, second = (list(np.load(tmp_path / f"{rank}.npz").values()) for rank in range(2))
    expected = [*train(X, lambda model: model), FAR.var(0)]
    assert_near([first[:-1], second[:-1]], [expected, expected], 1e-3)
    assert not np.allclose(first[-1], second[-1])


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), 2)
