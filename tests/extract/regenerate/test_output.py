"""`regenerate` takes nothing out of a file but what it left unfinished itself."""

import errno
import io
import json
from pathlib import Path

import pytest

from dflash_pipeline.api import UserError
from support.chats import read_rows
from support.regenerating import regenerate_to
from support.results import files_of


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


REWRITES = {
    "pretty": lambda text: "".join(json.dumps(row, indent=2) + "\n" for row in rows_of(text)).encode(),
    "pretty array": lambda text: json.dumps(rows_of(text), indent=2).encode(),
    "array on one line": lambda text: json.dumps(rows_of(text)).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.replace("\\u00e9", "é").encode("cp1252"),
    "lines joined": lambda text: text.replace("\n", "", 1).encode(),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "a typo": lambda text: text.replace("caf", 'c"af', 1).encode(),
    "a typo in an unended line": lambda text: text.replace('"2"', '"2').strip().encode(),
    "a note at the end": lambda text: (text + "checked up to here").encode(),
    "another output appended": lambda text: (text + text.replace("caf", "th")).encode(),
    "other text": lambda _: b"prompt,completion\na,b\n",
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewritten_output_is_refused_and_untouched(tmp_path, out, target, prompts, server, rewrite):
    regenerate_to(out, target, prompts, server=server, limit=3)
    out.write_bytes(REWRITES[rewrite](out.read_text()))
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=r"not as `dflash regenerate` left it: line \d"):
        regenerate_to(out, target, prompts, server=server)
    assert files_of(tmp_path) == before


EDITS = {
    "compact": lambda text: "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows_of(text)),
    "from Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
    "no last newline": str.strip,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_rows_that_are_still_rows_are_kept(out, target, prompts, server, edit):
    regenerate_to(out, target, prompts, server=server, limit=3)
    out.write_text(EDITS[edit](out.read_text().replace("caf\\u00e9", "edited")))
    assert regenerate_to(out, target, prompts, server=server).rows == 5
    rows = rows_of(out.read_text("utf-8-sig"))
    assert [row["messages"][1]["content"] for row in rows] == ["edited 0", "edited 1", "edited 2", "café 3", "café 4"]


@pytest.mark.parametrize("kept", [1, 9, 30, -2])
@pytest.mark.parametrize("follows", ["nothing", "zeros", "another worker's row"])
def test_a_row_that_a_kill_tore_is_answered_again(out, target, prompts, server, kept, follows):
    regenerate_to(out, target, prompts, server=server)
    whole = out.read_bytes()
    first, second, third, *_ = whole.splitlines(keepends=True)
    tail = {"nothing": b"", "zeros": bytes(500), "another worker's row": third}[follows]
    out.write_bytes(first + second[:kept] + tail)
    regenerate_to(out, target, prompts, server=server)
    assert out.read_bytes() == whole


@pytest.mark.parametrize("suffix", [".state.json", ".rejected.jsonl"])
@pytest.mark.parametrize("text", ['{"mine": 1}\n', "notes"])
def test_a_users_file_in_the_place_of_a_side_file_is_untouched(tmp_path, out, target, prompts, server, suffix, text):
    Path(f"{out}{suffix}").write_text(text)
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=f"{suffix} .* did not write"):
        regenerate_to(out, target, prompts, server=server)
    assert files_of(tmp_path) == before


def test_a_truncated_state_is_named(out, target, prompts, server):
    regenerate_to(out, target, prompts, server=server, limit=3)
    state = Path(f"{out}.state.json")
    state.write_bytes(state.read_bytes()[:40])
    with pytest.raises(UserError, match=r"state\.json is damaged"):
        regenerate_to(out, target, prompts, server=server)
    assert len(read_rows(out)) == 3


def test_deleting_the_output_starts_anew(out, target, prompts, server):
    prompts.write_text(prompts.read_text() + "no JSON\n")
    regenerate_to(out, target, prompts, server=server)
    out.unlink()
    result = regenerate_to(out, target, prompts, server=server, temperature=0)
    assert (result.rows, result.rejected) == (5, 1)


class FaultyFile(io.FileIO):
    """Its first read gives a row and a half. Then it fails, or seems to end."""

    def __init__(self, path, fault):
        super().__init__(path)
        self.fault = fault

    def readinto(self, buffer):
        if self.tell() == 0:
            return super().readinto(memoryview(buffer)[:300])
        if self.fault == "error":
            raise OSError(errno.EIO, "Input/output error")
        return 0


@pytest.mark.parametrize("fault", ["error", "early end"])
def test_a_passing_read_error_costs_no_row(out, target, prompts, server, monkeypatch, fault):
    regenerate_to(out, target, prompts, server=server)
    out.write_text(out.read_text().replace("caf", "edited"))
    whole = out.read_bytes()
    faults = [fault]
    open_path = Path.open

    def open_faultily(path, mode="r", *arguments, **options):
        if path == out and mode == "rb" and faults:
            return io.BufferedReader(FaultyFile(path, faults.pop()))
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_faultily)
    if fault == "early end":
        with pytest.raises(UserError, match="untouched"):
            regenerate_to(out, target, prompts, server=server)
    assert regenerate_to(out, target, prompts, server=server).rows == 5
    assert not faults
    assert out.read_bytes() == whole
