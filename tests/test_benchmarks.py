"""The benchmarks reach into the source, and are seldom run. This at least notices a name that has gone."""

import runpy

import pytest

from support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_a_benchmark_loads_and_says_what_it_is(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    assert runpy.run_path(str(path))["__doc__"]
