"""Whatever happens to an extraction, the same command finishes the job."""

import errno
import itertools
import os
import random
import shutil
import signal
from functools import partial

import psutil
import pytest

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.cache.keys import RECORDS
from dflash_pipeline.common.storage import files
from support.commands import extract_command, extract_to
from support.forks import exit_code, forked
from support.mishaps import fill_with_a_slow_worker, kill_at_sync, stall_every_worker
from support.processes import wait_until, wait_until_gone
from support.results import files_of

# Which of its fsyncs each run in turn may die at.
IN_PLANNING = (3, 30)
AROUND_CALIBRATION = (31, 46)
AMONG_THE_SHARDS = (8, 20)


def count_records(folder):
    return len(list((folder / RECORDS).glob("*.json")))


def test_kills_at_random_points_give_the_uninterrupted_cache(tmp_path, cache, target, data):
    rng = random.Random(0)
    command = [*extract_command(tmp_path, target, data), "--devices", "cpu"]
    for first, last in (IN_PLANNING, AROUND_CALIBRATION, AMONG_THE_SHARDS, AMONG_THE_SHARDS):
        with forked(command, partial(kill_at_sync, rng.randint(first, last))) as process:
            assert exit_code(process) == -signal.SIGKILL
    assert 2 < count_records(tmp_path) < count_records(cache)
    extract_to(tmp_path, target, data)
    assert files_of(tmp_path) == files_of(cache)


@pytest.mark.parametrize("victim", ["worker", "command"])
def test_no_worker_outlives_a_kill_and_a_second_command_is_kept_out(tmp_path, cache, target, data, victim):
    """Each worker has taken a shard when the kill comes, and neither has filled it."""
    folder = tmp_path / "cache"
    log = tmp_path / "stderr"
    pid_files = [tmp_path / "0", tmp_path / "1"]
    command = [*extract_command(folder, target, data), "--devices", "cpu,cpu"]
    with forked(command, partial(stall_every_worker, tmp_path), log) as process:
        wait_until(lambda: all(file.exists() for file in pid_files) or not process.is_alive())
        assert process.is_alive(), log.read_text()
        workers = [psutil.Process(int(file.read_text())) for file in pid_files]
        with pytest.raises(UserError, match="Another `dflash extract` is running"):
            extract_to(folder, target, data)

        if victim == "worker":
            workers[0].kill()
            assert exit_code(process) == 1
            assert "rank 0 was killed by SIGKILL" in log.read_text()
        else:
            process.kill()
            assert exit_code(process) == -signal.SIGKILL
        wait_until_gone(workers)

    assert not inspect(folder).complete
    extract_to(folder, target, data)
    assert files_of(folder) == files_of(cache)


def test_a_slow_worker_holds_up_no_shard_but_its_own(tmp_path, cache, target, data, monkeypatch, forked_workers):
    """Two workers resume what one began. The slow one waits until the other has filled every other shard."""
    folder = shutil.copytree(cache, tmp_path / "cache")
    begun = FeatureCache.open(folder)
    pending = begun.shards[2:]
    assert len(pending) > 4
    for shard in pending:
        begun.ledger.withdraw(shard.key)
        begun.store.delete(shard.key)

    slow_workers_last = tmp_path / "taken"
    monkeypatch.setattr("dflash_pipeline.extract.command.fill", partial(fill_with_a_slow_worker, slow_workers_last))
    extract_to(folder, target, data, devices="cpu,cpu")
    assert slow_workers_last.read_text() == pending[0].key
    assert files_of(folder) == files_of(cache)


@pytest.mark.parametrize("successful_syncs", [5, 50])
def test_a_full_disk_is_reported_and_survived(tmp_path, cache, target, data, monkeypatch, successful_syncs):
    calls = itertools.count(1)
    sync = files.sync

    def sync_until_full(path):
        if next(calls) > successful_syncs:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", sync_until_full)
        with pytest.raises(UserError, match="No space left on device"):
            extract_to(tmp_path, target, data)
    extract_to(tmp_path, target, data)
    assert files_of(tmp_path) == files_of(cache)
