"""Nothing that happens to a run loses it or changes it."""

import os
import shutil
import signal
import threading
import time

import psutil
import pytest

from dflash_pipeline.api import UserError, export
from dflash_pipeline.train.distributed import team
from dflash_pipeline.train.run.status import run_status
from support.chats import read_rows
from support.commands import dflash, extract_to, train_command, train_to
from support.processes import finish, rank_environments, start_forked, wait_until, wait_until_gone, workers_of
from support.results import assert_same_weights, flip_bit, saved_steps, steps_logged
from support.runs import AS_THE_FIXTURE, assert_finishes_like

AFTER_STEP = """
import os, resource, time
from dflash_pipeline.train.run.metrics import MetricsLog
add_step = MetricsLog.add_step
def add_step_and_act(log, metrics, validation):
    add_step(log, metrics, validation)
    if metrics.step == {step}:
        {action}
MetricsLog.add_step = add_step_and_act
"""
KILL_IN_SECOND_SAVE = """
import os
from dflash_pipeline.common.storage import files
files.sync = lambda path: "0010" in str(path) and (os.truncate(path, 999), os.kill(os.getpid(), 9))
"""


def start_with(action, after_step, out, cache, **options):
    """`action` is Python, which runs in the command's process once that step is logged."""
    script = AFTER_STEP.format(step=after_step, action=action)
    return start_forked(*train_command(out, cache, **AS_THE_FIXTURE | options), script=script)


def signalling(number):
    return f"os.kill(os.getpid(), {int(number)})"


def test_ten_steps_a_kill_and_ten_more_equal_twenty_on_any_number_of_processes(tmp_path, cache, run, forked_workers):
    one = tmp_path / "one"
    three = tmp_path / "three"
    finish(start_with(signalling(signal.SIGKILL), 12, one, cache), -signal.SIGKILL)
    assert saved_steps(one)[-1] == 10
    shutil.copytree(one, three)
    assert_finishes_like(one, cache, run)
    train_to(three, cache, devices="cpu,cpu,cpu", **AS_THE_FIXTURE)
    assert_same_weights(three, run, 1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_saves_and_exits(tmp_path, cache, run, number):
    output = finish(start_with(signalling(number), 7, tmp_path, cache), 130)
    assert "saved at step 7" in output and "Traceback" not in output and saved_steps(tmp_path)[-1] == 7
    assert_finishes_like(tmp_path, cache, run)


def test_a_kill_during_a_save_leaves_the_checkpoint_before(tmp_path, cache, run):
    finish(start_forked(*train_command(tmp_path, cache, **AS_THE_FIXTURE), script=KILL_IN_SECOND_SAVE), -signal.SIGKILL)
    assert saved_steps(tmp_path) == [5] and list(tmp_path.glob("checkpoints/*.partial"))
    assert_finishes_like(tmp_path, cache, run)


def test_a_full_disk_ends_the_run_cleanly(tmp_path, cache, run):
    """From step 6 on, the system refuses to write files as large as a checkpoint."""
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))"
    output = finish(start_with(limit, 6, tmp_path, cache), 1)
    assert "Cannot write" in output and "Traceback" not in output and saved_steps(tmp_path) == [5]
    assert_finishes_like(tmp_path, cache, run)


@pytest.mark.parametrize("event", ["rank killed", "rank stalled", "command killed", "command stopped"])
def test_trouble_among_processes_ends_the_run_with_its_cause_and_leaves_none(tmp_path, cache, event):
    options = {"steps": 50, "save_every": 5, "batch_packs": 2, "draft_layers": 1}
    timeout = 10 if event == "rank stalled" else 60
    process = start_forked(*train_command(tmp_path / "run", cache, devices="cpu,cpu", stall_timeout=timeout, **options))
    wait_until(lambda: steps_logged(tmp_path / "run") > 6, process)
    workers = workers_of(process)
    workers[1].suspend()  # which holds the run still meanwhile
    with pytest.raises(UserError, match="Another `dflash train` is running"):
        train_to(tmp_path / "run", cache, **options)
    assert export(tmp_path / "run", tmp_path / "early").step >= 5
    actions, code, cause = {
        "rank killed": ([workers[1].kill], 1, "rank 1 was killed by SIGKILL"),
        "rank stalled": ([], 1, "rank 1: not responding"),
        "command killed": ([process.kill, workers[1].resume], -signal.SIGKILL, ""),
        "command stopped": ([process.terminate, workers[1].resume], 130, "The run is saved at step"),
    }[event]
    for action in actions:
        action()
    finish(process, code)
    wait_until_gone(workers)
    output = finish(process, code)  # with whatever they printed after the command had ended
    assert cause in output and "Traceback" not in output
    status = run_status(tmp_path / "run")
    assert status.state == "stopped" and cause in status.error and len(status.workers) == 2
    assert train_to(tmp_path / "run", cache, **options | {"save_every": 100}).exported
    assert [step["step"] for step in read_rows(tmp_path / "run/metrics.jsonl")] == list(range(1, 51))


def test_a_rank_that_dies_on_another_machine_is_named(tmp_path, cache):
    command = train_command(tmp_path, cache, steps=150, batch_packs=2, draft_layers=1, stall_timeout=30)
    leader, victim = (start_forked(*command, env=os.environ | environment) for environment in rank_environments(2))
    wait_until(lambda: steps_logged(tmp_path) > 1, leader)
    victim.kill()
    finish(victim, -signal.SIGKILL)
    output = finish(leader, 1)
    assert "Lost contact with rank 1," in output and "Traceback" not in output
    assert "Lost contact with rank 1," in run_status(tmp_path).error


def test_a_first_collective_that_hangs_becomes_advice(tmp_path, cache):
    script = "import time, torch.distributed as dist; dist.all_reduce = lambda *_: time.sleep(600)"
    command = train_command(tmp_path, cache, steps=1, fsdp=True, stall_timeout=3)
    assert "NCCL_P2P_DISABLE=1" in finish(start_forked(*command, script=script), 1)
    assert "rank 0: the first collective" in run_status(tmp_path).error
    assert "rank 0: the first collective" in (tmp_path / "report.html").read_text()


def test_a_teardown_that_hangs_does_not_cost_the_finished_run(tmp_path, cache, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(team, "TEARDOWN_SECONDS", 0.1)
    monkeypatch.setattr(team.atexit, "register", lambda *_: None)
    monkeypatch.setattr(team.dist, "destroy_process_group", released.wait)
    result = dflash(*train_command(tmp_path, cache, steps=1, fsdp=True))
    released.set()
    monkeypatch.undo()
    team.dist.destroy_process_group()
    assert "could not close its process group" in result.stderr
    assert result.exit_code == 0 and "vllm serve" in result.stdout


def test_a_damaged_shard_is_named_and_the_run_saved(tmp_path, cache, run, target, data):
    copy = shutil.copytree(cache, tmp_path / "cache")
    flip_bit(copy / "features/c/9/0", at=100)
    with pytest.raises(UserError, match=r"(?s)features/c/9/0: wrong checksum.*saved at step [1-9]"):
        train_to(tmp_path / "run", copy, **AS_THE_FIXTURE)
    (copy / "features/c/3/0").unlink()
    with pytest.raises(UserError, match="features/c/3/0: missing"):
        train_to(tmp_path / "run", copy, **AS_THE_FIXTURE)
    extract_to(copy, target, data, verify=True)
    assert_finishes_like(tmp_path / "run", copy, run)


def test_a_suspended_job_has_not_stalled(tmp_path, cache):
    process = start_with(signalling(signal.SIGSTOP) + "; time.sleep(1)", 3, tmp_path, cache, steps=4, stall_timeout=5)
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, process)
    time.sleep(6)
    process.send_signal(signal.SIGCONT)
    finish(process)
