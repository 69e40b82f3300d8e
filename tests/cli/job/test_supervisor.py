"""Stages as real child processes: what they say, how they fail, and that none is left behind."""

import os
import signal

import psutil
import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.cli.job.stage import Call
from dflash_pipeline.cli.job.supervisor import supervising
from support import ROOT
from support.processes import finish, start, wait_until, wait_until_gone

JOB = """
import sys
sys.path.append({tests!r})
from dflash_pipeline.cli.job.stage import Call
from dflash_pipeline.cli.job.supervisor import supervising
from dflash_pipeline.common.errors import Interrupted
try:
    with supervising() as supervisor:
        supervisor.finish(supervisor.start("train", Call("support.stages:save_when_stopped", ({path!r}, {seconds}))))
except Interrupted:
    sys.exit(130)
"""


def start_job(tmp_path, saving_seconds=0):
    """The command, in a process group of its own as in a terminal, and its stage."""
    path = tmp_path / "pid"
    (tmp_path / "job.py").write_text(JOB.format(tests=str(ROOT / "tests"), path=str(path), seconds=saving_seconds))
    job = start(program=tmp_path / "job.py", start_new_session=True)
    wait_until(path.exists, job)
    return job, psutil.Process(int(path.read_text()))


def test_a_stages_messages_and_last_progress_are_shown_under_its_name(capfd):
    with supervising() as supervisor:
        assert supervisor.finish(supervisor.start("eval", Call("support.stages:chatter", ()))) == "the result"
    printed = capfd.readouterr()
    assert not printed.out
    assert set(printed.err.splitlines()) == {
        "eval: A warning.",
        "eval: What a library prints.",
        "eval: Counting: 3/3 sheep",
    }


@pytest.mark.parametrize(
    ("how", "cause"), [("raise", "The disk is full"), ("kill", ".*SIGKILL"), ("abort", "Rank 0 has stalled")]
)
def test_a_failure_is_the_jobs_error_and_lets_the_other_stage_save(tmp_path, capfd, how, cause):
    with pytest.raises(UserError, match=f"^extract: {cause}"), supervising() as supervisor:
        training = supervisor.start("train", Call("support.stages:save_when_stopped", (tmp_path / "pid",)))
        supervisor.start("extract", Call("support.stages:fail_once_there_is", (tmp_path / "pid", how)))
        supervisor.finish(training)
    assert "train: The run is saved." in capfd.readouterr().err
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_waits_for_the_save(tmp_path, send, number):
    job, stage = start_job(tmp_path, saving_seconds=0.3)
    send(job.pid, number)
    assert "train: The run is saved." in finish(job, code=130)
    assert not stage.is_running()


def test_a_second_signal_does_not_wait(tmp_path):
    job, stage = start_job(tmp_path, saving_seconds=600)
    job.terminate()
    assert "Stopping train" in job.stderr.readline()
    job.terminate()
    finish(job, code=130, timeout=20)
    assert not stage.is_running()


def test_no_stage_outlives_a_kill(tmp_path):
    job, stage = start_job(tmp_path)
    job.kill()
    wait_until_gone([stage])
    finish(job, code=-signal.SIGKILL)
