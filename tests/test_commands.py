import csv
import re

import pytest
import tensorflow as tf
from processes import python

from keras_fused.__main__ import main
from keras_fused.bench import pointwise


def test_info(capsys):
    main(["info"])
    assert re.search(r"Kernels: +compiled", capsys.readouterr().out)


def test_bench_writes_a_table_and_a_chart(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_fused.bench.measure.ROUNDS", 1)
    small = ["--mib", "1", "--batch", "8", "--size", "64", "--no-jit", "--policy", "float32"]
    cases = [*pointwise.OPS, "shufflenet", "MobileNet"]
    main(["bench", *cases, *small, "--output", str(tmp_path / "new/results")])
    with (tmp_path / "new/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["case"] for row in rows] == cases
    assert all(float(row["speedup"]) > 0 for row in rows)
    assert (tmp_path / "new/results.png").read_bytes().startswith(b"\x89PNG")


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
