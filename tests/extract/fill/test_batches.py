"""Extraction on a GPU that is too small."""

import pytest
import torch

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.commands import extract_to
from support.results import relative_error


def run_out_of_memory_above(most_tokens, monkeypatch):
    run = JoinedTarget.__call__

    def run_if_it_fits(self, input_ids, lengths):
        if len(input_ids) > most_tokens:
            raise torch.OutOfMemoryError
        return run(self, input_ids, lengths)

    monkeypatch.setattr(JoinedTarget, "__call__", run_if_it_fits)


def test_out_of_memory_halves_the_batch(tmp_path, caches, target, data, monkeypatch, capsys):
    unhindered = FeatureCache.open(caches("bf16"))
    run_out_of_memory_above(120, monkeypatch)
    extract_to(tmp_path, target, data, codec="bf16")
    assert "Out of GPU memory: going on" in capsys.readouterr().err
    for found, expected in zip(FeatureCache.open(tmp_path), unhindered, strict=True):
        assert relative_error(found.features, expected.features) < 1e-3


def test_a_single_sample_that_does_not_fit_is_reported(tmp_path, target, data, monkeypatch):
    run_out_of_memory_above(10, monkeypatch)
    with pytest.raises(UserError, match="single sample"):
        extract_to(tmp_path, target, data)
