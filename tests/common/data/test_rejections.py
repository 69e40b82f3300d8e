"""What a command does about rows that it cannot use."""

import json

import pytest

from dflash_pipeline.api import FeatureCache, UserError
from support.chats import chat, chats, read_rows, write_rows
from support.commands import dflash, extract_command, extract_to


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.delattr("dflash_pipeline.extract.fill.joined.load_model")


def test_rejected_rows_are_listed_and_kept_with_the_cache(tmp_path, target):
    too_long = chat("the " * 300, "never reached")
    not_utf8 = b'{"prompt": "caf\xe9", "output": "x"}\n'
    torn = b'{"messages": [{"ro'
    data = write_rows(tmp_path / "rows.jsonl", [*chats(20), {"prompt": "no answer"}, too_long])
    data.write_bytes(data.read_bytes() + not_utf8 + torn)

    result = dflash(*extract_command(tmp_path / "cache", target, data), "--json")
    summary = json.loads(result.stdout)
    assert summary["samples"] == 20
    assert summary["rejected"] == 3
    assert summary["counts"]["dropped"] == 1
    assert f"{data}:24: invalid JSON" in result.stderr
    listed = read_rows(tmp_path / "cache/meta/rejected.jsonl")
    assert [(row["file"], row["line"]) for row in listed] == [(str(data), line) for line in (21, 23, 24)]
    assert "UTF-8" in listed[1]["reason"]
    assert len(FeatureCache.open(tmp_path / "cache")) == 20


def test_too_many_rejected_rows_stop_before_the_weights_load(tmp_path, target, no_weights):
    data = write_rows(tmp_path / "rows.jsonl", [*chats(3), {"prompt": "why"}, {"prompt": "how"}])
    with pytest.raises(UserError, match=r"(?s)2 of 5 rows.*2 × no answer.*regenerate.*--max-rejected"):
        extract_to(tmp_path / "cache", target, data)


def test_an_empty_file_stops_before_the_weights_load(tmp_path, target, no_weights):
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(UserError, match="no rows"):
        extract_to(tmp_path / "cache", target, tmp_path / "empty.jsonl")
