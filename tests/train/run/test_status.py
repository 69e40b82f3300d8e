import shutil
import subprocess
import sys

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.train.run.status import run_status
from dflash_pipeline.train.run.trainer import Trainer
from support.chats import read_rows
from support.commands import train_to
from support.processes import wait_until
from support.results import files_of
from support.runs import released_run, train_and_stop


def test_a_finished_run_is_done(run):
    status = run_status(run)
    last = read_rows(run / "metrics.jsonl")[-1]
    assert (status.state, status.done, status.total, status.error) == ("done", 20, 20, None)
    assert status.validation == {
        "step": 20,
        "loss": last["val_loss"],
        "acceptance_length": last["val_acceptance_length"],
    }
    assert status.bytes == sum(map(len, files_of(run).values()))


def test_a_stopped_run_shows_where_it_resumes_and_why_it_stopped(tmp_path, cache):
    train_and_stop(tmp_path, cache, after_step=2, steps=5)
    status = run_status(tmp_path)
    assert (status.state, status.done, status.total) == ("stopped", 2, 5) and "Stopped by a signal" in status.error


def test_a_diverged_run_is_not_done(tmp_path, cache):
    with pytest.raises(UserError, match="diverged"):
        train_to(tmp_path, cache, steps=1, lr=1e4)
    assert run_status(tmp_path).state == "stopped" and "diverged" in run_status(tmp_path).error


def test_a_running_run_shows_its_progress_its_rate_and_its_ranks(tmp_path, cache, monkeypatch):
    step = Trainer.step
    seen = []

    def looked_at(trainer, *arguments):
        wait_until(lambda: run_status(tmp_path).workers and run_status(tmp_path).done == len(seen))
        seen.append(run_status(tmp_path))
        return step(trainer, *arguments)

    monkeypatch.setattr(sys.modules["dflash_pipeline.common.status.posting"], "PERIOD_SECONDS", 0.02)
    monkeypatch.setattr(Trainer, "step", looked_at)
    train_to(tmp_path, cache, steps=3)
    assert {status.state for status in seen} == {"running"}
    assert [status.rate is None for status in seen] == [True, True, False]  # the time before step 1 does not count
    assert seen[-1].seconds_left == pytest.approx(1 / seen[-1].rate)
    assert [worker.rank for worker in seen[-1].workers if worker.heard] == [0]


def test_a_run_of_format_1_has_a_status_that_needs_no_torch(tmp_path):
    run, _, _ = released_run(tmp_path)
    script = (
        f"from {run_status.__module__} import *; import sys; print(run_status(sys.argv[1]), 'torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True).stdout
    assert "state='stopped', done=2, total=4" in printed and printed.endswith("False\n")


def test_only_the_runs_own_files_are_looked_at(tmp_path, run):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "cache").symlink_to(tmp_path / "unmounted")
    assert run_status(copy).bytes == run_status(run).bytes
