import csv
import re
import sys
import types

import pytest
import tensorflow as tf
from fusing import model_of
from processes import python
from samples import conv_norm

from keras_fused.__main__ import main
from keras_fused.bench import networks, pointwise


def small_network(kit, x):
    return networks.classify(kit, kit.block(x, [8], [3], [1]))


def test_info(capsys):
    main(["info"])
    assert re.search(r"Kernels: +compiled", capsys.readouterr().out)


def test_bench_writes_a_table_and_a_chart(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_fused.bench.measure.ROUNDS", 1)
    monkeypatch.setitem(networks.NETWORKS, "small", small_network)
    small = ["--mib", "1", "--batch", "8", "--size", "32", "--no-jit", "--policy", "float32"]
    cases = [*pointwise.OPS, "small"]
    main(["bench", *cases, *small, "--output", str(tmp_path / "new/results")])
    with (tmp_path / "new/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["case"] for row in rows] == cases
    for row in rows:
        ratio = float(row["stock_ms"]) / float(row["fused_ms"])
        assert float(row["speedup"]) == pytest.approx(ratio, 1e-2)
        assert "float32" in row["setting"]
        assert "XLA off" in row["setting"]
    assert (tmp_path / "new/results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_bench_under_a_strategy(tmp_path):
    """In its own process, where no other strategy has run."""
    script = """
import sys, tensorflow as tf
from keras_fused.__main__ import main
from keras_fused.bench import measure, networks
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
measure.ROUNDS = 1
def network(width):
    return lambda kit, x: networks.classify(kit, kit.block(x, [width], [3], [1]))
networks.NETWORKS.update(narrow=network(8), wide=network(16))
main(["bench", "narrow", "wide", "--mirrored", "--size", "8", "--output", sys.argv[1]])
"""
    assert python("-c", script, tmp_path / "results").stdout.count("XLA off, mirrored") == 2


def test_bench_does_not_time_a_wrong_result(tmp_path, monkeypatch):
    wrong = pointwise.OPS["clip"]._replace(fused=lambda x, _: tf.tanh(x))
    monkeypatch.setitem(pointwise.OPS, "clip", wrong)
    with pytest.raises(SystemExit, match="clip differs from stock"):
        main(["bench", "clip", "--mib", "1", "--output", str(tmp_path / "results")])


def test_bench_names_an_unknown_case():
    with pytest.raises(SystemExit, match="Received: vgg"):
        main(["bench", "vgg"])


def build_model():
    return model_of(conv_norm, (None, None, 3))


def test_bench_on_a_file_and_on_a_function(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_fused.bench.measure.ROUNDS", 1)
    monkeypatch.setitem(sys.modules, "my_models", types.SimpleNamespace(build=build_model))
    build_model().save(saved := str(tmp_path / "model.keras"))
    output = ["--output", str(tmp_path / "results")]
    main(["bench", saved, "my_models:build", "--batch", "3", "--size", "8", "--no-jit", *output])
    assert capsys.readouterr().out.count("training on a batch of 3, XLA off") == 2
    with (tmp_path / "results.csv").open() as file:
        assert [row["case"] for row in csv.DictReader(file)] == [saved, "my_models:build"]
    for case, message in [
        ("missing.keras", "missing.keras"),
        ("my_models:other", "Cannot import my_models:other"),
        ("os:getpid", "must return a `keras.Model`"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["bench", case, *output])


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [("demo", "sklearn", "demo"), ("bench", "matplotlib", "bench"), ("build", "cmake", "build")],
)
def test_a_missing_package_names_its_extra(command, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=rf"{module}.*keras-fused\[{extra}\]"):
        main([command])
