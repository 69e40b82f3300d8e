"""A job's bulletin, and the status that an onlooker makes of it."""

import errno
import sys
import time
from contextlib import contextmanager

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.status import News, WorkerNews, describe, note_error, posting, reporting, retire, status_of
from dflash_pipeline.common.status.bulletin import Bulletin, write_bulletin
from dflash_pipeline.common.storage.folder import FolderStore
from support.processes import wait_until
from support.results import files_of, flip_bit

KEY = "status.json"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[posting.__module__], "PERIOD_SECONDS", 0.001)
    return FolderStore(tmp_path)


def look(store, complete=False):
    known = {"done": 5, "total": 100, "unit": "steps", "complete": complete, "bytes": 2000}
    return status_of(store, kind="run", bulletin_key=KEY, lock_key="lock", **known)


@contextmanager
def command(store):
    with store.lock("lock", "busy"), reporting(store, KEY):
        yield


def test_a_command_that_succeeds_leaves_no_bulletin(store):
    store.write(f"{KEY}.{'0' * 32}.partial", [b"left by a kill"])
    with command(store), posting(store, KEY, lambda: News(7, 100, [], time.time(), 600)):
        wait_until(lambda: look(store).done == 7)
        assert look(store).state == "running"
    assert files_of(store.root) == {"lock": b""}
    assert look(store, complete=True).state == "done"


def test_the_rate_leaves_out_warm_up_and_earlier_commands(store):
    now = time.time()
    told = [News(40, 100, [], now - 1000, 6000)]
    with command(store), posting(store, KEY, lambda: told[-1]):
        wait_until(lambda: look(store).done == 40)
        for done, age in [(41, 20), (45, 12), (51, 0)]:
            told.append(News(done, 100, [], now - age, 6000))
            wait_until(lambda: look(store).done == told[-1].done)
        status = look(store)
    assert status.rate == pytest.approx(0.5)
    assert status.seconds_left == pytest.approx(98)
    assert dict(describe(status))["Time left"] == "0:01:38"


@pytest.mark.parametrize(
    ("posted", "moved", "heard", "state"),
    [
        (1, 500, 1, "running"),  # a long compilation
        (1, 700, 1, "stalled"),  # longer than its patience
        (90, 90, 90, "stalled"),  # the whole process is frozen
        (1, 90, 90, "stalled"),  # one worker is, and the others wait for it
        (1, 2, 90, "running"),  # one worker is, and the others go on
        (None, 700, 700, "running"),  # the workers have finished, and the command exports
    ],
)
def test_a_stall_is_told_from_slow_work(store, posted, moved, heard, state):
    now = time.time()
    workers = [WorkerNews(0, "waiting", now - (posted or 0)), WorkerNews(1, "reading", now - heard)]
    news = News(7, 100, workers, now - moved, patience=600)
    write_bulletin(store, KEY, Bulletin(now - 1000, news, posted and now - posted, rate=2))
    with store.lock("lock", "busy"):
        status = look(store)
    assert status.state == state
    assert (status.seconds_left is None) == (state == "stalled")
    assert status.workers == workers


def test_the_first_error_is_kept_until_a_later_command_succeeds(store):
    with pytest.raises(RuntimeError), command(store):
        note_error(store, KEY, "The disk is full.")
        raise RuntimeError("a peer hung up")
    assert (look(store).state, look(store).error) == ("stopped", "The disk is full.")
    with pytest.raises(KeyboardInterrupt), command(store):
        assert (look(store).state, look(store).error) == ("running", "The disk is full.")
        raise KeyboardInterrupt
    assert look(store).error == "Stopped by Ctrl-C."
    with command(store):
        pass
    assert look(store).error is None


def test_a_kill_is_not_blamed_on_an_earlier_error(store):
    with pytest.raises(UserError), command(store):
        raise UserError("The disk is full.")
    with command(store):
        as_at_the_kill = files_of(store.root)[KEY]
    store.write(KEY, [as_at_the_kill])
    assert look(store).state == "stopped"
    assert "it was killed" in look(store).error


def test_a_killed_commands_silence_is_not_its_successors(store):
    retire(store, KEY)
    assert not files_of(store.root)
    write_bulletin(store, KEY, Bulletin(1, News(7, 100, [], 2, 600), posted=3, rate=2))
    with store.lock("lock", "busy"):
        retire(store, KEY)
        assert (look(store).state, look(store).rate) == ("running", None)


def test_a_damaged_bulletin_is_passed_over(store):
    write_bulletin(store, KEY, Bulletin(1, News(7, 100, [], 2, 600), posted=3))
    for place in range(0, len(files_of(store.root)[KEY]), 5):
        flip_bit(store.root / KEY, place)
        assert look(store).moved in (None, 2)
        flip_bit(store.root / KEY, place)


def test_a_bulletin_that_cannot_be_written_does_not_fail_the_job(store, monkeypatch):
    attempts = []

    def full_disk(descriptor):
        attempts.append(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with command(store), posting(store, KEY, lambda: News(7, 100, [], time.time(), 600)):
        wait_until(lambda: len(attempts) > 3)
    assert files_of(store.root) == {"lock": b""}
