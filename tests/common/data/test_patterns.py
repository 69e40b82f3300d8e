"""Finding the files of a folder or a glob."""

import errno
import glob
import os

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.data.patterns import paths_matching
from dflash_pipeline.common.storage import retries
from support.chats import chat, write_rows
from support.rows import read

FILES = ["a.jsonl", "a/b.jsonl", "a/c/d.jsonl", "a-b/[1].jsonl", ".e/f.jsonl", "a/.g.jsonl"]


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / name, [chat(name, "b")])
    (tmp_path / "link").symlink_to("a/c")
    return tmp_path


@pytest.mark.parametrize(
    "pattern",
    ["**", "./**", "*", "**/*.jsonl", "*/b.jsonl", "a/**/d.*", "**/c/**", ".*/*", "a/../a?b/[[]1].jsonl", "none/**"],
)
def test_the_files_and_their_order_are_the_standard_librarys(folder, monkeypatch, pattern):
    monkeypatch.chdir(folder)
    for whole in (pattern, f"{folder}/{pattern}"):
        expected = sorted(filter(os.path.isfile, glob.glob(whole, recursive=True)))
        assert list(filter(os.path.isfile, paths_matching(whole))) == expected


def fail_to_list(monkeypatch, folder, code, times):
    errors = [OSError(code, os.strerror(code))] * times

    def failing(list_folder):
        def call(path="."):
            if str(path) == str(folder) and errors:
                raise errors.pop()
            return list_folder(path)

        return call

    monkeypatch.setattr(retries, "DISK_WAITS", (0,))
    monkeypatch.setattr(os, "listdir", failing(os.listdir))
    monkeypatch.setattr(os, "scandir", failing(os.scandir))


def test_a_failed_listing_is_tried_again(folder, monkeypatch):
    whole = read(folder)
    fail_to_list(monkeypatch, folder / "a", errno.ESTALE, times=1)
    assert read(folder) == whole


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(folder, monkeypatch):
    fail_to_list(monkeypatch, folder / "a", errno.EIO, times=99)
    with pytest.raises(UserError, match=f"Cannot read {folder / 'a'}: Input/output error"):
        read(folder)


def test_someone_elses_folder_is_left_out_and_named(folder, monkeypatch, capsys):
    fail_to_list(monkeypatch, folder / "a", errno.EACCES, times=99)
    assert len(read(folder)) == 3
    assert f"{folder / 'a'} is left out" in capsys.readouterr().err
