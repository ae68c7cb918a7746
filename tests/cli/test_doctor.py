"""`policyeval doctor`."""

import re

import mujoco
import pytest
import torch

from pytest_policyeval.cli.doctor.command import check_warp
from pytest_policyeval.cli.main import main


def test_it_prints_versions_opengl_and_devices(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"^mujoco +{re.escape(mujoco.__version__)}$", printed, re.MULTILINE)
    assert re.search(r"^OpenGL +(egl|osmesa|glfw|cgl)$", printed, re.MULTILINE)
    assert re.search(r"^cpu +\d+ core", printed, re.MULTILINE)
    assert printed.endswith("not checked, as torch finds no GPU\n")


def test_the_engines_agree_and_both_speeds_are_printed(warp, capsys):
    assert check_warp(warp["device"], 4) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"[1-9][\d,]* steps a second", printed)) == 2
    assert "agrees with the CPU engine" in printed


@pytest.mark.parametrize(("breaks", "said"), [(False, "differ by at most"), (True, "no room")])
def test_an_engine_that_is_wrong_or_breaks_fails(breaks, said, warp, capsys, monkeypatch):
    import mujoco_warp

    def put_model(model, real=mujoco_warp.put_model):
        if breaks:
            raise RuntimeError("no room")
        warp_model = real(model)
        warp_model.opt.gravity.fill_((0, 0, -9.7))
        return warp_model

    monkeypatch.setattr(mujoco_warp, "put_model", put_model)
    assert check_warp(warp["device"], 2) == 1
    assert re.search(f"FAILED: .*{said}", capsys.readouterr().out)
