"""A sample for which the target gives NaN is set aside. A device that gives NaN for everything is not believed."""

import json
import shutil

import pytest
import torch

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.commands import dflash, extract_to, train_to
from support.results import files_of, flip_bit, relative_error
from support.targets import HIDDEN

SHARD = "features/c/2/0"
RUN = JoinedTarget.__call__


def spoil(monkeypatch, is_spoiled, value=float("nan")):
    """One tap of a whole batch gets `value` if any of its samples `is_spoiled`, as NaN spreads in real kernels."""

    def run(target, input_ids, lengths):
        states = RUN(target, input_ids, lengths)
        if any(is_spoiled(ids.tolist()) for ids in input_ids.split(list(lengths))):
            states.features[:, :HIDDEN] = value
        return states

    monkeypatch.setattr(JoinedTarget, "__call__", run)


def spoil_samples(monkeypatch, cache, samples, value=float("nan")):
    spoiled = [FeatureCache.open(cache)[sample].input_ids.tolist() for sample in samples]
    spoil(monkeypatch, lambda ids: ids in spoiled, value)


@pytest.fixture
def unfinished(tmp_path, cache):
    folder = shutil.copytree(cache, tmp_path / "cache")
    (folder / SHARD).unlink()
    return folder


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_one_bad_sample_is_set_aside_and_listed(tmp_path, cache, target, data, monkeypatch, capsys, value):
    """It is among those that calibrate the codec, too."""
    clean = FeatureCache.open(cache)
    bad = clean.training_samples[1]
    spoil_samples(monkeypatch, cache, [bad], value)
    summary = extract_to(tmp_path, target, data)
    assert summary.complete
    assert summary.set_aside == [bad]

    origin = clean.origin(bad)
    assert f"Setting aside {origin.source}:{origin.line}" in capsys.readouterr().err
    (listed,) = tmp_path.glob("meta/set-aside/*")
    assert json.loads(listed.read_text()) == {"sample": bad, "file": origin.source, "line": origin.line}
    for number, (found, expected) in enumerate(zip(FeatureCache.open(tmp_path), clean, strict=True)):
        assert found.input_ids.equal(expected.input_ids)
        if number == bad:
            assert not found.loss_mask.any()
            assert found.features.isfinite().all()
        else:
            assert found.loss_mask.equal(expected.loss_mask)
            assert relative_error(found.features, expected.features) < 0.02


def test_a_cache_with_a_sample_set_aside_trains_verifies_and_mends(tmp_path, cache, target, data, monkeypatch):
    folder = tmp_path / "cache"
    spoil_samples(monkeypatch, cache, [0, 20])  # one is held out
    assert extract_to(folder, target, data, max_set_aside=0.05).set_aside == [0, 20]
    assert train_to(tmp_path / "run", folder, epochs=1).exported.acceptance_length >= 1
    assert json.loads(dflash("inspect", folder, "--verify", "--json").stdout)["set_aside"] == [0, 20]

    whole = files_of(folder)
    first, second = folder.glob("meta/set-aside/*")
    flip_bit(first)
    second.unlink()
    assert len(inspect(folder, verify=True).damaged) == 2
    extract_to(folder, target, data, verify=True)
    assert files_of(folder) == whole


@pytest.mark.parametrize(("share", "count"), [(0.0, 1), (0.01, 2)])
def test_more_than_the_stated_share_is_an_error(tmp_path, cache, target, data, monkeypatch, share, count):
    bad = [10, 40][:count]
    spoil_samples(monkeypatch, cache, bad)
    with pytest.raises(UserError, match=rf"features for .*chats.jsonl:\d+\. That makes {count} of 60 samples"):
        extract_to(tmp_path, target, data, max_set_aside=share)
    assert extract_to(tmp_path, target, data, max_set_aside=0.05).set_aside == bad


def test_a_device_that_spoils_everything_gets_no_sample_blamed(unfinished, cache, target, data, monkeypatch):
    with monkeypatch.context() as patch:
        spoil(patch, lambda _: True)
        with pytest.raises(UserError, match="for every other sample that was tried"):
            extract_to(unfinished, target, data, max_set_aside=1.0)
    assert SHARD in FeatureCache.open(unfinished).unfinished()
    extract_to(unfinished, target, data)
    assert files_of(unfinished) == files_of(cache)


def test_a_passing_nan_is_computed_again_and_reported(unfinished, cache, target, data, monkeypatch, capsys):
    once = iter([True])
    spoil(monkeypatch, lambda _: next(once, False))
    assert extract_to(unfinished, target, data).set_aside == []
    assert "It may be failing" in capsys.readouterr().err
    found, expected = (torch.cat([s.features for s in FeatureCache.open(folder)]) for folder in (unfinished, cache))
    assert relative_error(found, expected) < 1e-3
