import pytest

from dflash_pipeline.api import UserError
from support.chats import chats, write_rows
from support.commands import extract_to, train_to
from support.targets import make_target


def test_caches_of_different_codecs_train_together(tmp_path, cache, target):
    extract_to(tmp_path / "more", target, write_rows(tmp_path / "more.jsonl", chats(20, seed=1)), codec="q4", top_k=4)
    one = train_to(tmp_path / "one", cache, epochs=1)
    both = train_to(tmp_path / "both", [cache, tmp_path / "more"], epochs=1)
    assert both.steps > one.steps


def test_caches_that_do_not_match_are_refused(tmp_path, cache, target, data):
    extract_to(tmp_path / "taps", target, data, layers="0,1,2", limit=5)
    extract_to(tmp_path / "target", make_target(tmp_path / "other", seed=1), data, limit=5)
    others = {"taps": tmp_path / "taps", "target": tmp_path / "target"}
    for difference, other in others.items():
        with pytest.raises(UserError, match=f"differ in their {difference}"):
            train_to(tmp_path / "refused", [cache, other])
    with pytest.raises(UserError, match="same cache twice"):
        train_to(tmp_path / "refused", [cache, cache])
