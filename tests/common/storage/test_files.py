"""A disk that fails now and then, as a network disk does."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.store import open_store, read_whole
from support.commands import extract_to
from support.results import files_of

CONTENT = bytes(range(256)) * 4
FOREVER = range(10**6)


def fail(patch, names, code, calls, path=None):
    """These calls of the functions of `os` fail. With a `path`, only calls on that path count."""
    numbers = itertools.count()

    def failing(real):
        def call(subject, *arguments, **options):
            concerned = path is None or str(subject) == str(path)
            if concerned and next(numbers) in calls:
                raise OSError(code, os.strerror(code))
            return real(subject, *arguments, **options)

        return call

    for name in names.split():
        patch.setattr(os, name, failing(getattr(os, name)))


def read_range(store):
    buffers = np.zeros((4, 100), np.uint8)
    list(store.read_into("a/file", 10, [buffers[:2], buffers[2:]]))
    return buffers.tobytes()


OPERATIONS = {
    "listing": ("listdir scandir", lambda store: store.sizes() == {"a/file": len(CONTENT)}),
    "names": ("listdir", lambda store: store.names("a") == {"file"}),
    "sizes": ("stat", lambda store: store.sizes() == {"a/file": len(CONTENT)}),
    "exists": ("stat", lambda store: store.exists("a/file")),
    "open": ("open", lambda store: read_range(store) == CONTENT[10:410]),
    "read_into": ("preadv", lambda store: read_range(store) == CONTENT[10:410]),
    "stream": ("preadv", lambda store: read_whole(store, "a/file") == CONTENT),
    "fsync": ("fsync", lambda store: store.write("b", iter([b"x", b"y"])) or read_whole(store, "b") == b"xy"),
    "rename": ("replace", lambda store: store.write("b", [b"xy"]) or store.sizes() == {"a/file": len(CONTENT), "b": 2}),
    "delete": ("unlink", lambda store: store.delete("a/file") or not store.sizes()),
}


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path)
    store.write("a/file", [CONTENT])
    return store


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN], ids=errno.errorcode.get)
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_error_that_passes_is_not_noticed(store, waits, name, code):
    calls, works = OPERATIONS[name]
    with pytest.MonkeyPatch.context() as patch:
        fail(patch, calls, code, range(4))
        assert works(store)
    assert waits


@pytest.mark.parametrize(("code", "is_retried"), [(errno.EIO, True), (errno.EACCES, False), (errno.ENOSPC, False)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_error_that_lasts_is_named_and_changes_nothing(store, waits, name, code, is_retried):
    calls, works = OPERATIONS[name]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=os.strerror(code)):
        fail(patch, calls, code, FOREVER)
        works(store)
    assert files_of(store.root) == {"a/file": CONTENT}
    assert bool(waits) == is_retried


@pytest.mark.parametrize("calls", [[0], [1], [2], FOREVER], ids=["first", "second", "third", "every"])
def test_a_failed_listing_costs_no_shard(tmp_path, cache, target, data, waits, calls):
    copy = shutil.copytree(cache, tmp_path / "cache")
    before = {path: path.stat().st_mtime_ns for path in copy.glob("features/c/*/0")}
    with pytest.MonkeyPatch.context() as patch:
        fail(patch, "listdir scandir", errno.EIO, calls, path=copy / "features")
        try:
            assert extract_to(copy, target, data).complete
        except UserError as error:
            assert calls is FOREVER and "Input/output error" in str(error)
    assert {path: path.stat().st_mtime_ns for path in copy.glob("features/c/*/0")} == before
    assert inspect(copy).complete


def test_a_short_read_is_continued(cache, monkeypatch):
    expected = FeatureCache.open(cache)[7].features
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, [memoryview(buffers[0])[:999]], at))
    assert FeatureCache.open(cache)[7].features.equal(expected)


def test_a_stream_goes_on_where_it_failed_but_not_in_another_file(store, waits, monkeypatch):
    monkeypatch.setattr(files, "READ_BYTES", 100)
    fail(monkeypatch, "preadv", errno.ESTALE, [3, 6])
    pieces = store.stream("a/file")
    assert b"".join(itertools.islice(pieces, 4)) == CONTENT[:400]
    store.write("a/file", [CONTENT[::-1]])
    with pytest.raises(UserError, match="changed while it was being read"):
        list(pieces)


def test_a_replaced_file_has_another_version(store):
    def version():
        return next(store.read_into("a/file", 0, [[bytearray(1)]]))

    before = version()
    assert version() == before
    store.write("a/file", [CONTENT[::-1]])
    assert version().size == before.size and version().tag != before.tag


def test_data_whose_fsync_failed_is_written_again(store, waits, monkeypatch):
    fsync = os.fsync

    def lose_the_data(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        os.truncate(next(store.root.glob("*.partial")), 0)
        raise OSError(errno.EIO, "lost")

    monkeypatch.setattr(os, "fsync", lose_the_data)
    store.write("b", [CONTENT])
    assert read_whole(store, "b") == CONTENT


def test_a_spent_iterator_is_not_written_as_an_empty_file(store, waits, monkeypatch):
    fail(monkeypatch, "fsync", errno.EIO, [0])
    with pytest.raises(UserError, match="Input/output error"):
        files.write_atomic(store.root / "a/file", iter([b"new"]))
    assert files_of(store.root) == {"a/file": CONTENT}


def test_a_folder_that_cannot_be_replaced_stays(store, waits, monkeypatch):
    store.write("new/file", [b"new"])
    fail(monkeypatch, "replace", errno.EIO, FOREVER, path=store.root / "new")
    with pytest.raises(UserError, match="Input/output error"):
        files.replace_folder(store.root / "new", store.root / "a")
    assert files_of(store.root) == {"a/file": CONTENT, "new/file": b"new"}


def test_a_rename_that_was_carried_out_despite_its_error_counts(store, monkeypatch):
    replace = os.replace

    def lose_the_reply(source, path):
        replace(source, path)
        raise OSError(errno.ETIMEDOUT, "no reply")

    store.write("new/file", [b"new"])
    monkeypatch.setattr(os, "replace", lose_the_reply)
    files.replace_folder(store.root / "new", store.root / "a")
    assert files_of(store.root) == {"a/file": b"new"}


def test_a_link_to_an_unmounted_disk_is_not_an_empty_folder(store):
    (store.root / "features").symlink_to(store.root / "unmounted")
    for folder in ("", "features"):
        with pytest.raises(UserError, match=r"features is a link to .*unmounted"):
            store.sizes(folder)


def test_the_systems_closed_folder_at_the_top_of_a_disk_is_passed_over(store, monkeypatch):
    (store.root / "lost+found").mkdir()
    fail(monkeypatch, "listdir", errno.EACCES, FOREVER, path=store.root / "lost+found")
    assert list(store.sizes()) == ["a/file"]


def test_a_lock_is_seen_from_outside_and_looking_changes_nothing(store):
    assert not store.is_locked("lock") and not store.exists("lock")
    with store.lock("lock", "busy"):
        assert store.is_locked("lock")
        with pytest.raises(UserError, match="busy"), store.lock("lock", "busy"):
            pass
    assert not store.is_locked("lock")


def test_a_look_at_the_lock_turns_no_command_away(store, monkeypatch):
    store.write("lock", [])
    with (store.root / "lock").open() as looking:
        files.fcntl.flock(looking, files.fcntl.LOCK_SH)
        monkeypatch.setattr("time.sleep", lambda _: looking.close())
        with store.lock("lock", "busy"):
            assert store.is_locked("lock")
