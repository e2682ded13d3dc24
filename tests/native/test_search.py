"""`exhaustive_search` and its cache."""

import concurrent.futures
import dataclasses
import errno
import json
import pathlib
import types

import pytest
import tensorflow as tf
from helpers import graph_ops, kernels_in, needs_gpu, normal
from twin import compare_with_stock, make_block

from keras_fused.native import builds, library, search
from keras_fused.runtime import autotune

CANDIDATES = [{"hopper": 0, "tile": 64}, {"hopper": 0, "tile": 128}]


@pytest.fixture
def timings(monkeypatch):
    """Stands in for a GPU on which the second candidate wins, and lists what was timed."""
    timed = []
    loaded = dataclasses.replace(library.load(), gpus=[types.SimpleNamespace(name="GPU")])
    monkeypatch.setattr(library, "attempt", lambda: loaded)
    monkeypatch.setattr(search, "time_candidates", lambda *problem: timed.append(problem) or [2, 1])
    yield timed
    search.machine.cache_clear()


def fastest(shape=(4, 3, 3, 8), dtype="float16"):
    """Searches as a new process would."""
    search._winners.clear()
    search.machine.cache_clear()
    x = tf.TensorSpec(shape, dtype)
    return search.fastest("GemmWgrad", {"x": x, "grad": x})


def test_the_winner_is_kept_by_gpu_dtype_and_shape(timings):
    assert fastest() == fastest() == CANDIDATES[1]
    assert len(timings) == 1
    fastest(dtype="bfloat16"), fastest((None, 3, 3, 8))
    library.load().gpus[0].name = "another GPU"
    fastest()
    assert len(timings) == 4
    assert fastest((4, None, None, 8)) == {}


@pytest.mark.parametrize("damage", [b"", b"{", b"\xff\xfe", b"[1]", b'{"hopper": 0, "tile": 3}'])
def test_a_damaged_entry_is_rewritten(damage, timings):
    fastest()
    (entry,) = (builds.cache_folder() / "search").iterdir()
    entry.write_bytes(damage)
    assert fastest() == json.loads(entry.read_text()) == CANDIDATES[1]


def test_a_cache_that_cannot_be_written(timings):
    builds.cache_folder().write_text("a file in the folder's place")
    assert fastest() == CANDIDATES[1]


def test_a_full_disk_leaves_no_entry_half_written(timings, monkeypatch):
    def full(path, text):
        path.write_bytes(text[:3].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_text", full)
    assert fastest() == CANDIDATES[1]
    assert not list((builds.cache_folder() / "search").iterdir())


def test_several_threads_share_the_cache(timings):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: fastest(), range(32))) == [CANDIDATES[1]] * 32
    assert len(list((builds.cache_folder() / "search").iterdir())) == 1


@needs_gpu
def test_a_searched_block_is_right(lowering):
    shape = (7, 9, 10, 24)
    block = make_block(
        "bfloat16", shape, [16, 136], 1, shortcut=True, repeats=2, exhaustive_search=True
    )
    x = normal(shape, "bfloat16")
    tf.function(block).get_concrete_function(tf.TensorSpec((None, *shape[1:]), "bfloat16"))
    assert list((builds.cache_folder() / "search").iterdir())
    compare_with_stock(block, x, "bfloat16")


@pytest.mark.parametrize("searches", [False, True])
def test_only_the_matrix_kernels_of_a_layer_that_asks_are_timed(searches, generation, monkeypatch):
    timed = []
    monkeypatch.setattr(search, "fastest", lambda kernel, _: timed.append(kernel) or {"tile": 64})
    monkeypatch.setattr(search, "is_possible", lambda: False)
    block = make_block("bfloat16", (2, 6, 6, 16), [16, 16], [1, 3], exhaustive_search=searches)
    compare_with_stock(block, normal((2, 6, 6, 16), "bfloat16"), "bfloat16")
    kernels = {
        "Statistics",
        "GemmWgrad",
        "RectifierGrad",
        "ConvFprop",
        "ConvDgradSums",
        "ConvWgrad",
    }
    assert set(timed) == (kernels if searches else set())


@pytest.mark.parametrize("ours_win", [False, True])
def test_the_backend_competes_for_a_convolution(ours_win, generation, monkeypatch):
    time_plan, timed = autotune.seconds, []

    def rigged(regions, lean):
        timed.append(time_plan(regions, lean))
        return any(call.name == "ConvFprop" for call in regions[0].calls.forward) != ours_win

    monkeypatch.setattr(autotune, "seconds", rigged)
    monkeypatch.setattr(search, "is_possible", lambda: True)
    monkeypatch.setattr(search, "machine", lambda: "a GPU")
    monkeypatch.setattr(search, "fastest", lambda *_: {})
    block = make_block("bfloat16", (2, 6, 6, 16), [16, 16], exhaustive_search=True)
    x = normal((2, 6, 6, 16), "bfloat16")
    kernels = kernels_in(graph_ops(tf.function(lambda x: block(x, training=True)), x))
    assert ("ConvFprop" in kernels) == ours_win
    compare_with_stock(block, x, "bfloat16")
    assert len(timed) == 2
    assert min(timed) > 0
