"""The examples in the docstrings, the README, the manual and the notebooks."""

import doctest
import importlib
import pkgutil
import re

import keras
import numpy as np
import pytest
from processes import ROOT, python

import keras_fused as kf


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(kf.__path__, "keras_fused.")]
    names = [name for name in names if not re.search(r"\.(jax|torch)", name)]
    scope = {"kf": kf, "keras": keras, "np": np}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=scope) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.release
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert python("-c", "\n".join([*examples, "print(model.built)"])).stdout.split()[-1] == "True"


# The language model needs KerasHub, and runs with that in test_installs.py.
NOTEBOOKS = [
    path for path in sorted(ROOT.glob("notebooks/*.ipynb")) if path.stem != "language_model"
]


@pytest.mark.release
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_manual_builds(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path)
    assert "<svg" in (tmp_path / "performance/index.html").read_text()
    reference = (tmp_path / "api/index.html").read_text()
    public = {*kf.__all__, *kf.ops.__all__} - {"layers", "ops"}
    assert not [name for name in public if f'.{name}"' not in reference]
