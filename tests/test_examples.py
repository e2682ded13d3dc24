"""The examples in the docstrings, the README and the notebooks."""

import doctest
import importlib
import pkgutil
import re

import keras
import numpy as np
import pytest
from helpers import ROOT

import keras_fused as kf


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(kf.__path__, "keras_fused.")]
    scope = {"kf": kf, "keras": keras, "np": np}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=scope) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0


def test_readme():
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(example, scope)
    assert scope["model"].built


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
