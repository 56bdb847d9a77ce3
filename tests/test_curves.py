"""The command that compares training curves, on a tiny model."""

import functools
import json

import numpy as np
import pytest

from benchmarks import curves
from model import Config


@pytest.mark.usefixtures("quick_compiles")
def test_both_kinds_learn_alike_and_are_saved_and_plotted(tmp_path, monkeypatch):
    tiny = functools.partial(Config, context=8, width=16, heads=1, layers=1)
    monkeypatch.setattr(curves, "Config", tiny)
    monkeypatch.setattr(curves, "CHARTS", tmp_path)
    monkeypatch.setattr(curves, "VALIDATION_WINDOWS", 16)
    curves.main(["--steps=40", "--seeds=2", f"--out={tmp_path}"])
    curves.main(["--report", f"--out={tmp_path}"])

    (path,) = tmp_path.glob("curves-*.json")
    record = json.loads(path.read_text())
    stock, ours = (np.array(record["curves"][name]) for name in ("Flax", "jaxops"))
    assert record["steps"] == list(range(2, 41, 2)) and ours.shape == (2, 20)
    assert (ours[:, -1] < ours[:, 0] - 0.5).all()
    # The masks differ, and matter less than the weights and batches, which a seed's runs share.
    assert 0 < np.abs(ours - stock).max() < np.abs(ours[0] - ours[1]).max() / 2
    assert "jaxops, 2 seeds" in path.with_suffix(".svg").read_text()
