"""`python -m keras_fused check`."""

import re

import pytest
from processes import python

from keras_fused import native
from keras_fused.__main__ import main
from keras_fused.check import command, worker
from keras_fused.check.families import FAMILIES


@pytest.mark.parametrize("dtype", command.TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.implicit_gemm
def test_each_family_launches_its_kernel_and_has_room_to_pass(family, dtype, generation, pretend):
    pretend(onednn=False)
    error, kernels = worker.compare(family, dtype)
    assert FAMILIES[family].kernel in kernels
    assert error < 0.6 * command.TOLERANCES[dtype]


def test_a_gradient_that_is_a_little_off_fails(monkeypatch):
    backend, stock = native.backend(), native.backend().call

    def call(name, *arguments):
        found = stock(name, *arguments)
        return found._replace(grad_x=1.01 * found.grad_x) if name == "GroupNormGrad" else found

    monkeypatch.setattr(backend, "call", call)
    error, _ = worker.compare("layer, RMS and group norm", "float32")
    assert error > command.TOLERANCES["float32"]


WORKER = """
import os, signal, time
from keras_fused.check.worker import Outcome

def compare(family, dtype):
    if (family, dtype) == ("MLP", "float16"):
        os.kill(os.getpid(), signal.SIGKILL)
    if (family, dtype) == ("MLP", "bfloat16"):
        time.sleep(600)
    errors = {"pointwise ops": float("nan"), "depthwise convolutions": 0.5}
    return Outcome(errors.get(family, 1e-4), frozenset({"FeedForwardGateGrad"}))
"""


def test_it_survives_a_kernel_that_kills_or_hangs_its_process(monkeypatch, tmp_path, capsys):
    (tmp_path / "failing_worker.py").write_text(WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker, "compare", __import__("failing_worker").compare)
    monkeypatch.setattr(command, "PATIENCE", 3)
    monkeypatch.setattr(command, "find_devices", lambda: ("The facts", {"CPU": ""}))
    with pytest.raises(SystemExit, match="1"):
        main(["check"])
    said = capsys.readouterr().out
    assert re.search(r"MLP +CRASHED +HUNG +ok 1e-04\n", said)
    assert re.search(r"pointwise ops +WRONG nan", said)
    assert re.search(r"depthwise convolutions +WRONG 5e-01", said)
    assert re.search(r"larger convolutions +not used", said)
    assert said.endswith("8 failed.\n")


@pytest.mark.release
def test_the_command():
    said = python("-m", "keras_fused", "check").stdout
    assert len(re.findall(r"^  MLP +ok", said, re.MULTILINE)) == 1 + len(native.load().gpus)
    assert "All passed." in said
