"""The performance page is drawn from one table, whose every row `bench` can measure again."""

import argparse
import runpy
import shlex
import types

import keras
import pytest
from processes import ROOT

from keras_fused.bench import command, networks, zoo

figures = types.SimpleNamespace(**runpy.run_path(ROOT / "docs/figures.py"))


def test_the_page_shows_every_row():
    page, rows = figures.PAGE.read_text(), figures.read()
    assert figures.with_tables(page, rows) == page
    assert all(f"<!-- results: {row['group']} -->" in page for row in rows)


def test_bench_takes_the_arguments_of_every_row():
    command.add_arguments(parser := argparse.ArgumentParser())
    for row in figures.read():
        (case,) = parser.parse_args(shlex.split(row["arguments"])).cases
        assert case in {*zoo.MODELS, *networks.NETWORKS, *dir(keras.applications)}


@pytest.mark.parametrize(
    "name", ["resnet1d", *(pytest.param(name, marks=pytest.mark.release) for name in zoo.MODELS)]
)
def test_a_row_is_measured_again(name):
    # With fewer rows, batch norm magnifies a GPU's rounding until the two sides' losses differ.
    row = figures.measured({"arguments": f"{name} --size 32 --batch 16", "fused_ms": "0"})
    assert float(row["fused_ms"]) > 0
    assert f"keras {keras.__version__}" in row["versions"]
