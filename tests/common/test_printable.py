"""No control character in users' text reaches the terminal."""

import json
import sys

import pytest

from dflash_pipeline.api import UserError, inspect
from dflash_pipeline.common import console
from support.chats import chat, chats, write_rows
from support.commands import dflash, extract_command

RAW = "\x1b]0;title\x07\r\x08\x9b2J\u202e"
SPELLED = r"\x1b]0;title\x07\r\x08\x9b2J\u202e"


def assert_spelled_out(text):
    assert not set("\x1b\x07\r\x08\x9b\u202e") & set(text)
    assert SPELLED in text


def test_samples_and_file_names_in_a_preview(tmp_path, target):
    data = write_rows(tmp_path / f"{RAW}.jsonl", [chat(f"the {RAW}\tcat", f"a {RAW}\ndog"), *chats(3)])
    arguments = [*extract_command(tmp_path / "cache", target, data), "--dry-run", "--preview", 4]
    shown = dflash(*arguments)
    assert_spelled_out(shown.output)
    assert f"the {SPELLED}\tcat" in shown.stdout
    assert f"a {SPELLED}\ndog" in shown.stdout
    assert any(RAW in sample["source"] for sample in json.loads(dflash(*arguments, "--json").stdout)["shown"])


def test_tables(tmp_path, cache):
    (tmp_path / RAW).symlink_to(cache)
    assert_spelled_out(dflash("inspect", tmp_path / RAW).stdout)


def test_errors(tmp_path):
    assert_spelled_out(dflash("inspect", tmp_path / RAW).stderr)
    assert_spelled_out(dflash("inspect", tmp_path, RAW).stderr)
    with pytest.raises(UserError) as raised:
        inspect(tmp_path / RAW)
    assert_spelled_out(str(raised.value))


@pytest.mark.parametrize("before", [["inspect"], ["inspect", "cache"]], ids=["as a cache", "as a stray argument"])
def test_a_key_in_a_misplaced_url_is_not_shown(before):
    message = dflash(*before, "http://127.0.0.1/v1?api_key=dummy-secret").stderr
    assert "http://127.0.0.1/v1?..." in message
    assert "dummy-secret" not in message


def test_tracebacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    dflash("inspect", tmp_path)
    sys.excepthook(KeyError, ValueError(RAW), None)
    assert_spelled_out(capsys.readouterr().err)


def test_messages_and_progress(capsys):
    console.say(f"{RAW} \udcff 猫 שלום")
    said = capsys.readouterr().err
    assert_spelled_out(said)
    assert said.endswith("\\udcff 猫 שלום\n")
    with console.show_progress(f"{RAW} {{x}} [/b]", 2, "rows") as progress:
        progress.update(1, RAW)
    assert_spelled_out(capsys.readouterr().err)
    with progress.bar.console.capture() as drawn:
        progress.bar.console.print(progress.bar, width=200)
    assert_spelled_out(drawn.get())
