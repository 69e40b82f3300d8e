import shutil

import pytest

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.commands import extract_to
from support.targets import HIDDEN

SHARD = "features/c/2/0"


@pytest.mark.parametrize("value", [float("nan"), 0.0])
@pytest.mark.parametrize("when", ["calibrating", "filling"])
def test_bad_features_are_never_recorded(tmp_path, cache, target, data, monkeypatch, value, when):
    folder = tmp_path / "cache"
    if when == "filling":
        shutil.copytree(cache, folder)
        (folder / SHARD).unlink()
    run = JoinedTarget.__call__

    def with_one_tap_spoiled(*arguments):
        states = run(*arguments)
        states.features[5, :HIDDEN] = value
        return states

    monkeypatch.setattr(JoinedTarget, "__call__", with_one_tap_spoiled)
    with pytest.raises(UserError, match=r"NaN, infinite or all-zero features for .*chats.jsonl:\d+"):
        extract_to(folder, target, data)
    assert SHARD in FeatureCache.open(folder).unfinished()
