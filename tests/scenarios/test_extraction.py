"""Extraction by many workers, on several machines, and in several parts."""

import pytest

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.common.cache.keys import CALIBRATION
from support.commands import extract_command, extract_to
from support.features import assert_equals_solo_passes
from support.processes import two_nodes
from support.results import files_of
from support.targets import make_target


@pytest.mark.parametrize(("kind", "workers", "forks"), [("dense", 5, True), ("hybrid", 2, False)])
def test_several_workers_give_the_same_features(tmp_path, targets, data, request, kind, workers, forks):
    if forks:
        request.getfixturevalue("forked_workers")
    extract_to(tmp_path, targets(kind), data, codec="bf16", devices=",".join(["cpu"] * workers))
    assert_equals_solo_passes(tmp_path, targets(kind))


def test_two_machines_fill_one_cache(tmp_path, cache, target, data):
    two_nodes(*extract_command(tmp_path, target, data), "--devices", "cpu")
    assert files_of(tmp_path) == files_of(cache)


def test_skip_continues_a_limit_and_like_lends_the_calibration(tmp_path, target, data):
    extract_to(tmp_path / "pilot", target, data, limit=50, codec="pca", layers="0,4")
    extract_to(tmp_path / "rest", target, data, skip=50, like=tmp_path / "pilot")
    pilot = FeatureCache.open(tmp_path / "pilot")
    rest = FeatureCache.open(tmp_path / "rest")
    assert sorted([*pilot.index.lines, *rest.index.lines]) == list(range(1, 61))
    assert rest.manifest.codec == "pca"
    assert rest.manifest.layers == [0, 4]
    assert rest.read(CALIBRATION) == pilot.read(CALIBRATION)

    other_target = make_target(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="another target"):
        extract_to(tmp_path / "odd", other_target, data, like=tmp_path / "pilot")
