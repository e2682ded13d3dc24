"""Random graphs of convolutions and memory-bound ops. The seed is in each test's name."""

import random

import pytest
from fusing import assert_as_accurate, assert_same, batch_for, kernels_of, model_of, results
from portable import seeds
from random_networks import SHAPE, Drawing

import keras_fused as kf

pytestmark = pytest.mark.usefixtures("free_terms")


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("seed", seeds(24, 300))
def test_equals_stock(seed, pretend):
    rng, model = random.Random(seed), model_of(Drawing(seed), SHAPE)
    x, training = batch_for(model), rng.random() < 0.75
    stock = results(model, x, training)
    pretend(xla=training and rng.random() < 0.5, onednn=False, lean=not training and seed % 2 == 0)
    assert_same(results(kf.fuse(model), x, training, rng.choice([None, False])), stock, 1e-7)
    assert kernels_of(model, x)
    kf.fuse(model, recompute=True)
    assert_same(results(model, x, training, rng.choice([None, False])), stock, 1e-7)


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_on_the_matrix_kernels(seed, generation, pretend, request):
    training = seed % 4 > 0
    pretend(xla=training, onednn=False, lean=seed % 8 == 0)
    policy = ["mixed_float16", "mixed_bfloat16", "float32"][seed % 3]
    # Among all the results of a release's many seeds, five batches would let some fail by chance.
    count = 20 if request.node.get_closest_marker("release") else 5
    assert_as_accurate(lambda: model_of(Drawing(seed), SHAPE), policy, training, count)


def test_the_graphs_have_every_memory_bound_op():
    notes = set()
    for seed in range(24):
        model = model_of(Drawing(seed), SHAPE)
        model.compile(jit_compile=False)
        notes |= {entry.note for entry in kf.fusion_report(model).fused}
    kinds = ["concatenation", "split", "sum", "max-pool", "average pool", "global pool", "dropout"]
    kinds += ["subsampling", "upsampling", "squeeze-and-excite", "overlapping max-pool", "scale"]
    assert [kind for kind in kinds if not any(kind in note for note in notes)] == []
