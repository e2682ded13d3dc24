"""What eager steps on PyTorch keep from one to the next, and what they let go of."""

import gc
import weakref
from unittest import mock

import keras
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from keras import layers, ops
from steps import Block, compare, fused_nodes, step, twin
from torch_models import X, both, gradients

import keras_fused as kf
from keras_fused import planner
from keras_fused.native.torch import recorder
from keras_fused.runtime import plan_cache
from keras_fused.runtime.lru import LruCache


@both
def test_each_shape_is_planned_once_and_few_plans_are_kept(build, monkeypatch):
    monkeypatch.setattr(plan_cache.plans, "size", 2)
    monkeypatch.setattr("keras_fused.frontend.eager.MOST_RUNS", 2)
    monkeypatch.setattr("keras_fused.frontend.trace_cache.MOST_TRACES", 2)
    model = twin(build, X, kf.fuse)
    with mock.patch.object(planner, "plan", wraps=planner.plan) as plan:
        for batch in (4, 3, 4, 3, 4):
            step(model, X[:batch])
        assert plan.call_count == 2
        for batch in (2, 1, 4):
            step(model, X[:batch])
        assert plan.call_count == 5


@both
def test_later_steps_are_neither_lowered_nor_interpreted_again(build):
    model = twin(build, X, kf.fuse)
    for _ in range(2):
        step(model, X)
    lowering = mock.patch("keras_fused.frontend.tracer.Lowering", side_effect=AssertionError)
    launch = mock.patch.object(kf.native.backend(), "call", side_effect=AssertionError)
    with lowering, launch, fused_nodes() as nodes:
        step(model, X + 1)
    assert nodes["Norm"] == 2


def test_a_replayed_function_reads_views_where_they_lie_in_each_call():
    def function(tensors):
        (x,) = tensors
        rows = x.T[1:].T.unbind()
        return [rows[1] * rows[2], (x * 2)[:, ::2].T[1], x[1:].reshape(-1).double()]

    replayed = kf.native.backend().replayed(mock.Mock(wraps=function))
    memory = torch.randn(100)
    for start in (0, 4, 8, 12, 1, 16):  # of which one is misaligned
        x = memory[start : start + 15].view(3, 5)
        torch.testing.assert_close(replayed([x]), function([x]), rtol=0, atol=0)
    assert replayed._function.call_count == 3
    x = memory[:15].view(5, 3).T
    torch.testing.assert_close(replayed([x]), function([x]), rtol=0, atol=0)


def test_a_replayed_view_shares_the_version_of_its_base():
    replayed = kf.native.backend().replayed(lambda x: [y := x[0] + 1, y[1:]])
    for _ in range(3):
        y, view = replayed([torch.ones(3)])
    view.zero_()
    assert (y.tolist(), y._version) == ([2, 0, 0], 1)


CHANGES = {
    "a number": lambda model, step: setattr(model.router, "gain", 1.0 + step % 3),
    "a setting": lambda model, step: setattr(model.norms[0], "momentum", 0.1 * step),
    "a frozen norm": lambda model, step: setattr(model.norms[1], "trainable", step < 4),
    "a frozen weight": lambda model, step: setattr(model.gamma, "trainable", step != 4),
    "the path": lambda model, step: setattr(model, "swaps", step > 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_followed(name):
    def action(self, y, x):
        first, second = (x, y) if getattr(self, "swaps", False) else (y, x)
        return self.norms[2](self.router(first) * self.gamma + 2 * second)

    def run(model, x, _):
        found = []
        for number in range(7):
            CHANGES[name](model, number)
            found += step(model, x + number)
        return found

    assert compare(lambda: Block(action), X, run=run)[2]["Norm"] == 21


@both
def test_two_forward_passes_keep_their_own_tensors(build):
    def run(model, x, _):
        for _ in range(3):
            step(model, x)
        losses = [model(x * scale, training=True).sin().sum() for scale in (1, 2)]
        (losses[0] * losses[1]).backward()
        return gradients(model)

    for recompute in (False, True):
        compare(build, X, run=run, recompute=recompute)


@both
@pytest.mark.skipif(recorder.trees_leave_cycles(), reason="this Keras leaves some itself")
@pytest.mark.parametrize("recompute", [False, True])
def test_a_step_leaves_no_tensor_to_the_collector(build, recompute, monkeypatch):
    """A new plan's second step still calls `empty`. A GPU's autograd thread may let go late."""
    monkeypatch.setattr(plan_cache, "plans", LruCache(8))
    model, made, empty = twin(build, X, lambda m: kf.fuse(m, recompute=recompute)), [], torch.empty

    def noted(*args, **kwargs):
        made.append(weakref.ref((x := empty(*args, **kwargs)).untyped_storage()))
        return x

    step(model, X)
    gc.disable()
    try:
        with (
            mock.patch.object(torch, "empty", noted),
            torch.autograd.set_multithreading_enabled(False),
        ):
            step(model, noted(X.shape, device=ops.array(X).device).copy_(ops.array(X)))
        assert len(made) > 1
        assert not [each for each in made if each() is not None]
    finally:
        gc.enable()


def test_inference_holds_few_activations_at_a_time(fused_inference):
    class Deep(keras.Model):
        def __init__(self):
            super().__init__()
            self.norms = [layers.LayerNormalization() for _ in range(20)]

        def call(self, x):
            for norm in self.norms:
                x = ops.sin(norm(x))
            return x

    model, alive, counts, empty = twin(Deep, X, kf.fuse), weakref.WeakSet(), [], torch.empty

    def noted(*args, **kwargs):
        if (x := empty(*args, **kwargs)).shape == X.shape:
            alive.add(x.untyped_storage())
            counts.append(len(alive))
        return x

    with torch.no_grad(), mock.patch.object(torch, "empty", noted):
        model(X)
    assert len(counts) == 20
    assert max(counts) <= 2
