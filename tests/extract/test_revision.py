"""Extracting from a target on the Hub, whose branches move."""

import shutil

import huggingface_hub
import pytest

from dflash_pipeline.api import UserError, inspect
from support.chats import chats, write_rows
from support.commands import extract_to
from support.targets import make_target

NAME = "owner/extracting"


def test_the_commit_is_recorded_and_a_revision_pins_it(tmp_path, target, monkeypatch):
    old = shutil.copytree(target, tmp_path / ("1" * 40))
    new = make_target(tmp_path / ("2" * 40), seed=1)
    snapshots = {None: new, "v1": old, old.name: old, new.name: new}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, revision, **options: snapshots[revision])
    data = write_rows(tmp_path / "chats.jsonl", chats(8))

    extract_to(tmp_path / "latest", NAME, data)
    assert inspect(tmp_path / "latest").target_commit == new.name
    extract_to(tmp_path / "pinned", NAME, data, revision="v1")
    summary = inspect(tmp_path / "pinned")
    assert (summary.target, summary.target_commit) == (NAME, old.name)

    (tmp_path / "pinned/features/c/0/0").unlink()
    with pytest.raises(UserError, match="target"):
        extract_to(tmp_path / "pinned", NAME, data)
    assert extract_to(tmp_path / "pinned", NAME, data, revision=old.name).complete
