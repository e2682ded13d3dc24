"""A fused model under PyTorch's own habits, and the bad input that only PyTorch allows."""

import collections
import concurrent.futures
import contextlib
import inspect
from unittest import mock

import keras
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from keras import layers, ops
from portable import assert_near, normal, with_gradients
from steps import Block, compare, fused_nodes, step, twin
from torch.utils.checkpoint import checkpoint
from torch_models import X, both, gradients, norm_of

import keras_fused as kf
from keras_fused.check import worker
from keras_fused.frontend.converters import NotUnderstood
from keras_fused.frontend.multi_head import MultiHeadCall
from keras_fused.native import library, mode
from keras_fused.native.torch import recorder


@both
def test_a_loop_with_pytorchs_optimizer(build):
    def run(model, x, _):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            for half in (x[:2], x[2:]):
                model(half, training=True).sin().mean().backward()
            optimizer.step()
        return [each.value for each in model.variables]

    assert compare(build, X, run=run)[2]["Norm"] == 12


@both
@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_without_gradients(build, scope):
    def run(model, x, _):
        with scope():
            found = [model(x, training=training) for training in (True, False)]
        assert not any(y.requires_grad for y in found)
        return [*found, *step(model, x)]

    assert compare(build, X, run=run)[2]["Norm"] == 6


@both
def test_a_gradient_penalty(build):
    def run(model, x, _):
        x = ops.array(x).requires_grad_()
        (grad,) = torch.autograd.grad(model(x, training=True).sin().sum(), x, create_graph=True)
        grad.square().sum().backward()
        return [grad, x.grad, *gradients(model)]

    assert compare(build, X, run=run, tolerance=1e-3)[2]["Norm"] == 2


def test_check_runs_the_backward_kernels():
    error, kernels = worker.compare("concatenation, pool and gate", "float32")
    assert error < 1e-4
    assert "Accumulate" in kernels


@both
def test_a_graph_that_is_retained_gives_its_gradients_again(build):
    loss = twin(build, X, kf.fuse)(x := ops.array(X).requires_grad_(), training=True).sin().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@both
def test_an_output_that_the_loss_does_not_reach_gives_no_gradient(build):
    def run(model, x, _):
        model(x, training=True)
        model.trainable_weights[0].value.sum().backward()
        return gradients(model)

    compare(build, X, run=run)


HOOKS = {
    "forward": lambda m, seen: m.register_forward_hook(lambda _, x, y: seen.append(y) or 2 * y),
    "before": lambda m, seen: m.register_forward_pre_hook(lambda _, x: seen.extend(x)),
    "backward": lambda m, seen: m.register_full_backward_hook(lambda _, a, b: seen.extend(a + b)),
    "on a tensor": lambda m, seen: m.register_forward_hook(
        lambda _, x, y: y.register_hook(seen.append) and None
    ),
    "global": lambda m, seen: torch.nn.modules.module.register_module_forward_hook(
        lambda _, x, y: seen.append(y)
    ),
}


@both
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_comes_later_sees_what_it_does_in_stock(build, name):
    def run(model, x, _):
        step(model, x)
        with HOOKS[name](norm_of(model), seen := []):
            found = step(model, x)
        assert seen
        return [*found, *seen]

    assert compare(build, X, run=run)[2]["Norm"] >= 2


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def through_a_view(self, y, x):
    y = y * 1
    y[:, ::2].mul_(3)
    return y


def changed_after_its_use(self, y, x):
    gain = ops.ones((8,))
    y = y + gain
    gain.mul_(3)
    return y * gain


def with_numpy(self, y, x):
    gain = torch.from_numpy(numbers := normal((8,))).to(y.device)
    y = y + gain
    numbers[:] = 0
    return y


def in_place(self, y, x):
    y = y * 2
    y += x
    return torch.nn.functional.relu(y, inplace=True).clone().sub_(1)


def without_grad(self, y, x):
    with torch.no_grad():
        target = self.norms[2](y)
    return y * target


def autocast(self, y, x):
    with torch.autocast(y.device.type, torch.bfloat16):
        scores = y @ torch.eye(8, device=y.device)
    assert scores.dtype == torch.bfloat16
    return y + 1e-3 * scores


def retained(self, y, x):
    if y.requires_grad:
        y.retain_grad()
    self.seen.append(y)
    return ops.relu(y)


def caught(self, y, x):
    with contextlib.suppress(RuntimeError):
        return torch.linalg.cholesky(-y[:, :, :6].abs())
    return y


ACTIONS = {
    "a custom function": lambda self, y, x: Reversal.apply(y),
    "a bound custom function": lambda self, y, x, apply=Reversal.apply: apply(ops.silu(y)),
    "a write through a view": through_a_view,
    "a tensor that changes": changed_after_its_use,
    "an array that changes": with_numpy,
    "ops in place": in_place,
    "no_grad": without_grad,
    "autocast": autocast,
    "retain_grad": retained,
    "an error that is caught": caught,
    "a named tuple": lambda self, y, x: torch.stack(collections.namedtuple("P", "a b")(y, x))[0],
    "a number": lambda self, y, x: y * y.abs().max().item(),
    "a printed tensor": lambda self, y, x: y * len(str(y.shape) + repr(y)[:6]),
    "several results": lambda self, y, x: y * y.max(1, keepdim=True).values + y.sort(1)[0],
    "a mask as an index": lambda self, y, x: y * y[x > 0].mean(),
    "noise": lambda self, y, x: y + torch.randn(y.shape, device=y.device) * torch.rand(()).item(),
    "vmap": lambda self, y, x: torch.vmap(lambda z: z * y[0])(y),
    "a checkpoint": lambda self, y, x: checkpoint(self.convs[0], y, use_reentrant=False),
    "a reentrant checkpoint": lambda self, y, x: checkpoint(self.convs[0], y, use_reentrant=True),
    "a compiled function": lambda self, y, x: torch.compile(lambda z: z.sin(), backend="eager")(y),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_pytorchs_code_runs_as_written(name):
    def run(model, x, _):
        torch.manual_seed(0)
        model.seen.clear()
        (y := model(x, training=True)).sin().sum().backward()
        return [y, *gradients(model), *(each.grad for each in model.seen), *model.weights]

    stock, fused, nodes = compare(lambda: Block(ACTIONS[name]), X, run=run)
    assert fused.runs == stock.runs
    assert nodes["Norm"] >= 2


def test_a_gradient_that_would_be_lost_is_an_error(monkeypatch):
    monkeypatch.setattr(recorder._guards, "applied", contextlib.nullcontext)
    model = twin(lambda: Block(ACTIONS["a custom function"]), X, kf.fuse)
    with pytest.raises(ValueError, match=f"{model.norms[0].name}.*cannot follow"):
        model(X, training=True)


def test_a_tensor_in_another_thread_is_an_error_with_the_cure():
    def action(self, y, x):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.sin, y).result()

    model = twin(lambda: Block(action), X, kf.fuse)
    with pytest.raises(ValueError, match=r"in another thread.*`skip`"):
        model(X, training=True)


@both
@pytest.mark.parametrize("transform", ["jacobian", "jvp", "vmap", "grad"])
def test_transforms_around_a_model(build, transform):
    def run(model, x, _):
        x = ops.array(x[:1])
        if transform == "jacobian":
            return [torch.autograd.functional.jacobian(model, x, vectorize=True)]
        if transform == "vmap":
            model(x)
            return [torch.func.vmap(model)(torch.stack([x, 2 * x]))]
        if transform == "jvp":
            return list(torch.func.jvp(model, (x,), (x,)))
        return [torch.func.grad(lambda x: model(x).sin().sum())(x)]

    compare(build, X, run=run)


def test_a_dropout_without_a_seed_has_stocks_mask():
    def build():
        stack = [layers.Dense(8), layers.Dropout(0.5), layers.LayerNormalization()]
        inner = keras.Sequential([*stack, layers.Dropout(0.2), layers.LayerNormalization()])
        return keras.Sequential(
            [inner, Block(lambda self, y, x: layers.Dropout(0.3)(x, training=True) + y)]
        )

    *_, nodes = compare(build, X)
    assert (nodes["LayerNorm"], nodes["Dropout"]) == (2, 0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_multi_head_attention_in_one_call_equals_its_ops(is_causal, recompute, exact_products):
    def build():
        x = inputs = keras.Input((40, 8))
        for seed in (1, 2, 3):
            attention = layers.MultiHeadAttention(2, 12, 8, dropout=0.25, seed=seed)
            x = x + attention(layers.LayerNormalization()(x), x[:, :36], use_causal_mask=is_causal)
        return kf.fuse(keras.Model(inputs, x), recompute=recompute)

    def steps():
        model = twin(build, x := normal((2, 40, 8)), lambda model: model)
        return keras.tree.flatten([step(model, x + i) for i in range(3)])

    with mock.patch.object(
        MultiHeadCall, "draw", autospec=True, side_effect=MultiHeadCall.draw
    ) as draw:
        found = steps()
    with mock.patch.object(MultiHeadCall, "__init__", side_effect=NotUnderstood):
        assert_near(found, steps())
    taken = inspect.signature(layers.MultiHeadAttention._compute_attention).parameters
    has_mask = is_causal and "use_causal_mask" not in taken  # as in Keras 3.13
    assert draw.call_count == (0 if has_mask else 9)


@pytest.mark.parametrize("view", ["strided", "misaligned", "expanded", "negated"])
@pytest.mark.parametrize("op", [kf.ops.swiglu, kf.ops.rms_norm, lambda x: kf.ops.clip(x, 0, 1)])
def test_views_give_what_their_copies_do(op, view):
    x = ops.array(normal((4, 34)))
    x = {
        "strided": x.T[:32:2],
        "misaligned": x.reshape(-1)[1:129].view(4, 32),
        "expanded": x[:1].expand(4, -1),
        "negated": x._neg_view(),
    }[view]
    with kf.kernels("reference"):
        expected = with_gradients(op, x + 0)
    assert_near(with_gradients(op, x), expected)


@both
def test_a_kept_tensor_that_changes_gets_pytorchs_error(build):
    y = twin(build, X, kf.fuse)(x := ops.array(X) * 1, training=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_tensors_on_two_devices_are_named():
    x = kf.ops.clip(X, 0, 1)
    with pytest.raises(ValueError, match=f"`x` on {x.device}, and `low` on meta"):
        kf.native.call("Clip", x=x, low=x.to("meta"))


@pytest.mark.parametrize(("kind", "hip", "name"), [("mps", None, "MPS"), ("cuda", "6.2", "ROCm")])
def test_another_accelerator_gets_one_warning_and_the_reference(kind, hip, name, monkeypatch):
    expected = kf.ops.swiglu(X)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(library, "attempt", library.attempt.__wrapped__)
    with kf.kernels("auto"), pytest.warns(RuntimeWarning, match=f"runs on {name}") as caught:
        found = [kf.ops.swiglu(X) for _ in range(2)]
    assert len(caught) == 1
    assert_near(found, [expected] * 2)
    assert mode.current_mode() == "native"


@both
def test_a_step_works_after_memory_ran_out(build):
    def run(model, x, _):
        if kf.fusion_report(model).active:
            full = mock.patch.object(torch, "empty", side_effect=torch.OutOfMemoryError)
            with full, pytest.raises(torch.OutOfMemoryError):
                model(x, training=True)
        return step(model, x)

    compare(build, X, run=run)
    assert torch.overrides._get_current_function_mode() is None


def test_the_switches_reach_the_planner():
    backend = kf.native.backend()
    assert not backend.allows_tf32()
    torch.backends.cudnn.allow_tf32 = True
    assert not backend.allows_tf32()
    torch.set_float32_matmul_precision("high")
    assert backend.allows_tf32()
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert backend.deterministic()


@both
@pytest.mark.parametrize("exporter", ["export", "trace"])
def test_an_exported_model_holds_no_kernel(build, exporter, fused_inference):
    model, x = twin(build, X, kf.fuse), ops.array(X)
    with fused_nodes() as nodes:
        found = (
            torch.export.export(model, (x,)).module()
            if exporter == "export"
            else torch.jit.trace(model, x, check_trace=False)
        )
    assert not nodes
    assert_near(found(2 * x), model(2 * x))
