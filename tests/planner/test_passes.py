"""Each pass by itself, on a graph of a few nodes and for a GPU that need not be here."""

import dataclasses
import itertools
import sys

import numpy as np
import pytest

from keras_fused import native, planner
from keras_fused.ir import nodes
from keras_fused.ir.builder import Builder
from keras_fused.ir.nodes import Value
from keras_fused.ir.settings import RELU, SILU, Window
from keras_fused.planner import kernels
from keras_fused.planner.kernels.declaration import Stage, Store
from keras_fused.planner.passes import partition
from keras_fused.planner.passes.differentiate import differentiate, lower
from keras_fused.planner.passes.fuse import fuse_backward, fuse_forward
from keras_fused.planner.passes.match import match
from keras_fused.planner.passes.recompute import recompute
from keras_fused.planner.passes.rewrite import rewrite

H100 = planner.Target(gpu=True, generations=frozenset({90}), xla=True)
CPU = planner.Target()


def image(width=64, batch=128, side=28):
    return Value((batch, side, side, width), "bfloat16")


def weight(*shape):
    return Value(shape, "float32", "weight")


def conv(b, x, filters, size):
    return b.conv(x, 3, weight(size, size, x.width, filters), Window.of([size] * 2, 1, "same"))


def norm(b, x, function=RELU):
    y = b.norm(x, 3, "batch", weight(x.width), beta=weight(x.width), epsilon=1e-3).output
    return b.pointwise(nodes.Activation, y, function=function)


def concat(b, *parts):
    y = b.resized(parts[0], {3: sum(part.width for part in parts)})
    return b.node(nodes.Concat, parts, [y], axis=3).output


def graph_of(network, x=None):
    b = Builder()
    return b.graph_of([network(b, x or image())])


def joint(network, target=H100):
    (found,), _ = match(graph_of(network), target)
    return differentiate(lower(found, target), found, target)


def names(ops):
    small = ("moments", "reshape", "columns", "side_by_side", "rescaled")
    return [op.name for op in ops if op.name not in small]


def two_blocks(b, x):
    return norm(b, conv(b, norm(b, conv(b, x, 64, 3)), 64, 3))


def test_match_gives_a_reason_for_what_it_leaves():
    matches, left = match(graph_of(lambda b, x: conv(b, x, 512, 3), image(512)), H100)
    assert (matches, [each.reason for each in left]) == ([], ["no batch norm follows it"])


def test_differentiate_adds_a_gradient_for_each_op():
    graph = joint(lambda b, x: norm(b, conv(b, x, 64, 3)))
    assert names(graph.forward) == ["fprop", "statistics", "normalize"]
    backward = ["activation_grad", "norm_sums", "norm_grad", "conv_dgrad", "conv_wgrad"]
    assert names(graph.backward) == backward
    assert len(graph.gradients) == 4


def test_rewrite_gives_nested_concatenations_one_tensor():
    def dense(b, x):
        x = norm(b, conv(b, x, 64, 1))
        for _ in range(3):
            x = concat(b, x, conv(b, norm(b, x), 32, 3))
        return norm(b, x)

    graph = rewrite(joint(dense), H100)
    inserts = [op for op in graph.forward if op.name == "insert"]
    assert [op.settings["into_channels"].start for op in inserts] == [0, 64, 96, 128]
    assert all(b.operands["into"] is a.output for a, b in itertools.pairwise(inserts))
    assert sum("into" in op.operands for op in graph.backward if op.name == "accumulate") == 2


def test_fuse_gives_a_convolution_its_prologue_and_epilogue():
    graph = fuse_backward(rewrite(joint(two_blocks), H100), H100)
    (call,) = (op for op in graph.backward if op.name == "ConvDgradSums")
    assert names(call.members) == ["norm_grad", "conv_dgrad", "activation_grad", "norm_sums"]


def test_fuse_writes_what_the_backward_pass_keeps_until_recompute_lets_it_go():
    graph = fuse_backward(rewrite(joint(two_blocks), H100), H100)
    assert names(fuse_forward(graph, H100).forward).count("Normalize") == 2
    assert names(fuse_forward(recompute(graph, H100), H100).forward).count("Normalize") == 1


def test_recompute_has_a_kernel_write_what_the_backend_reads():
    graph = fuse_backward(rewrite(joint(two_blocks, CPU), CPU), CPU)
    lean = recompute(graph, CPU)
    (copy,) = (op.results["activated"] for op in lean.backward if "activated" in op.results)
    assert [op.name for op in lean.backward if copy in op.operands.values()] == ["conv_kernel_grad"]
    assert len(lean.kept) == len(graph.kept) - 1


def test_no_pass_changes_its_input():
    graph = joint(two_blocks)
    for each in (rewrite, fuse_backward, recompute, fuse_forward):
        before = [(op, op.arguments, dict(op.results)) for op in (*graph.forward, *graph.backward)]
        changed = each(graph, H100)
        assert before == [
            (op, op.arguments, op.results) for op in (*graph.forward, *graph.backward)
        ]
        graph = changed


@pytest.mark.parametrize(
    ("function", "filters", "fuses"), [(RELU, 256, True), (SILU, 256, False), (SILU, 128, True)]
)
def test_a_gemm_takes_a_prologue_only_where_the_cost_falls(function, filters, fuses):
    def network(b, x):
        return norm(b, conv(b, norm(b, conv(b, x, 512, 3), function), filters, 1))

    (region,) = planner.plan(graph_of(network), H100).regions
    assert any("x_norm" in op.operands for op in region.calls.forward) == fuses


@pytest.mark.parametrize(("batch", "folds"), [(8, False), (32, False), (256, True)])
def test_an_unknown_batch_is_planned_as_the_one_that_runs(batch, folds):
    def calls(x, target):
        graph = graph_of(lambda b, x: norm(b, conv(b, x, 1024, 1)), x)
        return names(planner.plan(graph, target).regions[0].calls.forward)

    known = calls(image(256, batch, 14), H100)
    assert calls(image(256, None, 14), dataclasses.replace(H100, batch=batch)) == known
    assert ("FoldStatistics" in known) == folds


def test_each_declaration_names_only_what_its_kernel_has():
    declared = native.load().module.kernels()
    typed = ("function", "window", "cells", "_channels", "like")  # which become other attributes
    for kernel in kernels.KERNELS:
        own = declared[kernel.name]
        stages = [*kernel.stages, *itertools.chain(*kernel.prologues.values())]
        ops = [stage for stage in stages if isinstance(stage, Stage)]
        arguments = {kernel.input, *(x for op in ops for x in (*op.takes.values(), *op.sets))}
        arguments = {name for name in arguments if name and not name.endswith(typed)}
        assert arguments <= {*(each.name for each in own.inputs), *own.attributes}, kernel.name
        results = {x for op in ops for x in op.gives.values()}
        results |= {stage.result for stage in stages if isinstance(stage, Store)}
        assert results <= {each.name for each in own.outputs}, kernel.name


def test_partition_finds_the_square_root_schedule_and_recomputes_the_cheapest():
    def costs(seconds):
        sizes = np.eye(37, k=1)
        return partition.Costs(np.full(36, 4.0), seconds, np.zeros(36), sizes, 0.0)

    segments, is_least = partition.fastest(costs(np.ones(36)), 0)
    peaks = [count + 4 * (stop - start) for count, (start, stop) in enumerate(segments)]
    assert is_least
    assert max(*peaks, len(segments) + 4 * (36 - segments[-1][1])) <= 2 * (36 * 4) ** 0.5
    seconds = np.r_[np.full(12, 9.0), np.ones(12), np.full(12, 9.0)]
    segments, is_least = partition.fastest(costs(seconds), 120)
    assert not is_least
    assert all(start >= 12 and stop <= 24 for start, stop in segments)


@pytest.mark.parametrize("share", [1, 0])
def test_planning_is_linear(share):
    def calls(depth):
        b, x, count = Builder(), image(), itertools.count()
        for _ in range(depth):
            x = b.pointwise(nodes.Add, x, two_blocks(b, x))
        graph = b.graph_of([x])
        reads = {node: node.inputs for node in graph.nodes}
        budget = None if share else planner.Budget(share, reads, [x])
        sys.setprofile(lambda *_: next(count))
        try:
            planner.plan(graph, H100, budget)
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(80) < 4.4 * calls(20)
