import csv
import re

import pytest
import tensorflow as tf

from keras_fused.__main__ import main
from keras_fused.bench import pointwise


def test_info(capsys):
    main(["info"])
    assert re.search(r"Kernels: +compiled", capsys.readouterr().out)


def test_demo(capsys):
    main(["demo", "--epochs", "4"])
    output = capsys.readouterr().out
    accuracy = dict(re.findall(r"(\w+): test accuracy ([\d.]+)%, [\d.]+ ms a step", output))
    assert float(accuracy["fused"]) > 90
    assert float(accuracy["stock"]) > 90


def test_bench_writes_a_table_and_a_chart(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_fused.bench.measure.ROUNDS", 1)
    small = ["--mib", "1", "--batch", "8", "--size", "64", "--mirrored", "--policy", "float32"]
    cases = [*pointwise.OPS, "shufflenet", "MobileNet"]
    main(["bench", *cases, *small, "--output", str(tmp_path / "new/results")])
    with (tmp_path / "new/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["case"] for row in rows] == cases
    assert all(float(row["speedup"]) > 0 for row in rows)
    assert (tmp_path / "new/results.png").read_bytes().startswith(b"\x89PNG")


def test_bench_does_not_time_a_wrong_result(tmp_path, monkeypatch):
    wrong = pointwise.OPS["clip"]._replace(fused=lambda x, _: tf.tanh(x))
    monkeypatch.setitem(pointwise.OPS, "clip", wrong)
    with pytest.raises(SystemExit, match="clip differs from stock"):
        main(["bench", "clip", "--mib", "1", "--output", str(tmp_path / "results")])


def test_bench_names_an_unknown_case():
    with pytest.raises(SystemExit, match="Received: vgg"):
        main(["bench", "vgg"])
