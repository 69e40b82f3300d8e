"""A worker that stalls holds an extraction up for --stall-timeout, and no longer."""

import os
import signal
from functools import partial

import psutil
import pytest

from dflash_pipeline.common.cache.status import cache_status
from dflash_pipeline.common.storage.store import open_store
from support.commands import extract_command, extract_to
from support.forks import exit_code, forked
from support.mishaps import freeze_rank_one, stall_one_worker
from support.processes import rank_environments, wait_until, wait_until_gone
from support.results import files_of

TIMEOUT = ["--stall-timeout", 6]  # a worker that shares its core with other tests must still get through a batch


def stalled_worker(signs, command):
    wait_until(lambda: ((signs / "pid").exists() and (signs / "pid").read_text()) or not command.is_alive())
    return psutil.Process(int((signs / "pid").read_text()))


@pytest.mark.parametrize(("how", "when"), [("frozen", "filling"), ("hung", "calibrating")])
def test_the_other_workers_take_over(tmp_path, cache, target, data, how, when):
    folder = tmp_path / "cache"
    log = tmp_path / "stderr"
    command = [*extract_command(folder, target, data), "--devices", "cpu,cpu", *TIMEOUT]
    with forked(command, partial(stall_one_worker, tmp_path, how, when), log) as process:
        worker = stalled_worker(tmp_path, process)
        assert exit_code(process) == 0, log.read_text()
    wait_until_gone([worker])
    assert "The other workers take over its shards." in log.read_text()
    assert files_of(folder) == files_of(cache)


def test_a_lone_worker_that_hangs_ends_the_command_with_the_cause(tmp_path, cache, target, data):
    folder = tmp_path / "cache"
    log = tmp_path / "stderr"
    command = [*extract_command(folder, target, data), "--devices", "cpu", *TIMEOUT]
    with forked(command, partial(stall_one_worker, tmp_path, "hung", "filling"), log) as process:
        stalled_worker(tmp_path, process)
        assert cache_status(open_store(folder)).state in ("running", "stalled")
        assert exit_code(process) == 1
    assert "Rank 0 has stalled for 6 s (filling validation/c/0/0)" in log.read_text()
    status = cache_status(open_store(folder))
    assert status.state == "stopped"
    assert "Rank 0 has stalled" in status.error

    extract_to(folder, target, data)
    assert files_of(folder) == files_of(cache)


def test_a_frozen_worker_on_another_machine_is_left_behind(tmp_path, cache, target, data):
    """Nobody can kill it there. When it wakes, it changes nothing."""
    folder = tmp_path / "cache"
    log = tmp_path / "stderr"
    command = [*extract_command(folder, target, data), "--devices", "cpu", *TIMEOUT]
    first, second = rank_environments(2)
    with (
        forked(command, partial(freeze_rank_one, first, tmp_path), log) as leader,
        forked(command, partial(freeze_rank_one, second, tmp_path)) as other,
    ):
        assert exit_code(leader) == 1
        assert "The extraction is done, but rank 1 is still frozen" in log.read_text()
        os.kill(other.pid, signal.SIGCONT)
        assert exit_code(other) is not None
    extract_to(folder, target, data)
    assert files_of(folder) == files_of(cache)
