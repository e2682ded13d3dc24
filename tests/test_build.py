"""`python -m keras_fused build`."""

import concurrent.futures
import shutil

import pytest

from keras_fused.__main__ import main
from keras_fused.native import build, library


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for the compiler with a copy of the installed build."""
    installed = library.load().folder
    monkeypatch.setattr(
        build, "_compile", lambda to: shutil.copytree(installed, to, dirs_exist_ok=True)
    )


def test_several_builds_at_once(compiler):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: build.rebuild(), range(4)))
    assert library._check_facts(folder) == library.load().facts


def test_an_interrupted_build_leaves_the_earlier_one(compiler, monkeypatch):
    def interrupted(destination):
        (destination / "build.json").write_text("{")
        raise KeyboardInterrupt

    folder = build.rebuild()
    monkeypatch.setattr(build, "_compile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        build.rebuild()
    assert library._check_facts(folder) == library.load().facts


def test_a_cache_that_cannot_be_written_is_named(compiler):
    library.cache_folder().write_text("a file in the folder's place")
    with pytest.raises(SystemExit, match=str(library.cache_folder())):
        main(["build"])
