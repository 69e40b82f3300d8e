"""Nothing that happens to a run loses it or changes it."""

import errno
import itertools
import resource
import shutil
import signal
import time

import psutil
import pytest
import torch

from dflash_pipeline.api import UserError, export
from dflash_pipeline.train.compute.forward import PackStep
from dflash_pipeline.train.run import checkpoints
from dflash_pipeline.train.run.checkpoints import list_checkpoints
from dflash_pipeline.train.run.loop import Loop
from support import (
    assert_same_weights,
    extract_to,
    finish,
    flip_bit,
    last_tensors,
    read_rows,
    start,
    steps_logged,
    train_command,
    train_to,
    wait_until,
    wait_until_gone,
    workers_of,
)

SAME = {"steps": 20, "save_every": 5}  # as the `run` fixture
SIGNAL_AFTER_STEP = """
import os
from dflash_pipeline.train.run.metrics import MetricsLog
write = MetricsLog.write
MetricsLog.write = lambda log, row: (write(log, row), row["step"] == {} and os.kill(os.getpid(), {}))
"""
KILL_IN_SECOND_SAVE = """
import os
from dflash_pipeline.train.run import checkpoints
checkpoints.sync = lambda path: "0010" in str(path) and (os.truncate(path, 999), os.kill(os.getpid(), 9))
"""


def saved_steps(run):
    return [checkpoint.state.step for checkpoint in list_checkpoints(run)]


def assert_finishes_like(out, cache, run):
    train_to(out, cache, **SAME)
    assert_same_weights(out, run)
    losses = ([(row["step"], row["loss"]) for row in read_rows(r / "metrics.jsonl")] for r in (out, run))
    assert next(losses) == next(losses)
    assert (out / "drafter/model.safetensors").read_bytes() == (run / "drafter/model.safetensors").read_bytes()
    assert not list(out.rglob("*.partial"))


def test_ten_steps_a_kill_and_ten_more_equal_twenty_on_any_number_of_processes(tmp_path, cache, run):
    one, three = tmp_path / "one", tmp_path / "three"
    finish(start(*train_command(one, cache, **SAME), script=SIGNAL_AFTER_STEP.format(12, 9)), -signal.SIGKILL)
    assert saved_steps(one)[-1] == 10
    shutil.copytree(one, three)
    assert_finishes_like(one, cache, run)
    train_to(three, cache, devices="cpu,cpu,cpu", **SAME)
    assert_same_weights(three, run, 1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_saves_and_exits(tmp_path, cache, run, number):
    output = finish(
        start(*train_command(tmp_path, cache, **SAME), script=SIGNAL_AFTER_STEP.format(7, int(number))), 130
    )
    assert "saved at step 7" in output and "Traceback" not in output and saved_steps(tmp_path)[-1] == 7
    assert_finishes_like(tmp_path, cache, run)


def test_a_kill_during_a_save_leaves_the_checkpoint_before(tmp_path, cache, run):
    finish(start(*train_command(tmp_path, cache, **SAME), script=KILL_IN_SECOND_SAVE), -signal.SIGKILL)
    assert saved_steps(tmp_path) == [5] and list(tmp_path.glob("checkpoints/*.partial"))
    assert_finishes_like(tmp_path, cache, run)


def test_a_full_disk_ends_the_run_cleanly(tmp_path, cache, run):
    """From step 6 on, the system refuses to write files as large as a checkpoint."""
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, {resource.RLIM_INFINITY}))"
    script = "import resource" + SIGNAL_AFTER_STEP.replace("os.kill(os.getpid(), {})", limit).format(6)
    output = finish(start(*train_command(tmp_path, cache, **SAME), script=script), 1)
    assert "Cannot write" in output and "Traceback" not in output and saved_steps(tmp_path) == [5]
    assert_finishes_like(tmp_path, cache, run)


@pytest.mark.parametrize("name", ["rank-0.safetensors", "state.json"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, cache, run, name, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    flip_bit(list_checkpoints(copy)[-1].folder / name)
    assert export(copy, tmp_path / "served", pick="last").step == 16
    assert_finishes_like(copy, cache, run)
    assert "step-0000020-of-20 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("event", ["rank killed", "rank stalled", "command killed", "command stopped"])
def test_trouble_among_processes_ends_the_run_with_its_cause_and_leaves_none(tmp_path, cache, event):
    options = {"steps": 150, "save_every": 5, "batch_packs": 2, "draft_layers": 1}
    process = start(*train_command(tmp_path / "run", cache, devices="cpu,cpu", stall_timeout=20, **options))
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
    output = finish(process, code)
    assert cause in output and "Traceback" not in output
    wait_until_gone(workers)
    assert train_to(tmp_path / "run", cache, **options | {"save_every": 100}).exported
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == list(range(1, 151))


def test_a_first_collective_that_hangs_becomes_advice(tmp_path, cache):
    script = "import time, torch.distributed as dist; dist.all_reduce = lambda *_: time.sleep(600)"
    command = train_command(tmp_path, cache, steps=1, fsdp=True, stall_timeout=3)
    assert "NCCL_P2P_DISABLE=1" in finish(start(*command, script=script), 1)


def test_a_damaged_shard_is_named_and_the_run_saved(tmp_path, cache, run, target, data):
    copy = shutil.copytree(cache, tmp_path / "cache")
    flip_bit(copy / "features/c/9/0", at=100)
    with pytest.raises(UserError, match=r"(?s)features/c/9/0: wrong checksum.*saved at step [1-9]"):
        train_to(tmp_path / "run", copy, **SAME)
    (copy / "features/c/3/0").unlink()
    with pytest.raises(UserError, match="features/c/3/0: missing"):
        train_to(tmp_path / "run", copy, **SAME)
    extract_to(copy, target, data, verify=True)
    assert_finishes_like(tmp_path / "run", copy, run)


def test_changes_are_refused_by_name_and_a_finished_run_is_left_alone(tmp_path, caches, cache, run):
    copy = shutil.copytree(run, tmp_path / "copy")
    for name, value in {
        "lr": 0.5,
        "block_size": 8,
        "seed": 1,
        "batch_packs": 6,
        "steps": 10,
        "cache": caches("q4"),
    }.items():
        with pytest.raises(UserError, match=f"changed:\n  {name.replace('_', '-')}: was"):
            train_to(copy, **{"cache": cache} | SAME | {name: value})
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    assert train_to(copy, cache, **SAME).steps == 20
    assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


def test_a_lengthened_run_equals_one_that_was_long_from_the_start(tmp_path, cache, run):
    train_to(tmp_path, cache, steps=10, save_every=5)
    train_to(tmp_path, cache, **SAME)
    assert_same_weights(tmp_path, run)
    assert [row["step"] for row in read_rows(tmp_path / "metrics.jsonl")] == list(range(1, 21))


def test_a_run_keeps_its_length_unless_asked_and_may_be_shortened_before_the_new_decay(tmp_path, cache, run):
    finish(start(*train_command(tmp_path, cache, steps=39), script=SIGNAL_AFTER_STEP.format(7, 15)), 130)
    assert_finishes_like(tmp_path, cache, run)
    assert train_to(tmp_path, cache).steps == 20


def test_a_run_stopped_in_its_last_validation_validates_when_resumed(tmp_path, cache, run, monkeypatch):
    validate = Loop._validate

    def stopped_at_the_end(loop):
        if loop.state.step == 20:
            loop.team.stop.request()
        return validate(loop)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="saved at step 20"):
        patch.setattr(Loop, "_validate", stopped_at_the_end)
        train_to(tmp_path, cache, **SAME)
    assert_finishes_like(tmp_path, cache, run)
    assert len({read_rows(folder / "metrics.jsonl")[-1]["val_loss"] for folder in (tmp_path, run)}) == 1


def test_a_passing_read_error_condemns_no_checkpoint(tmp_path, cache, run, monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    copy = shutil.copytree(run, tmp_path / "copy")
    monkeypatch.setattr(checkpoints, "stream", stale)
    with pytest.raises(UserError, match=r"Cannot read .* Stale file handle"):
        train_to(copy, cache, **SAME)
    assert saved_steps(copy) == saved_steps(run)


def test_a_suspended_job_has_not_stalled(tmp_path, cache):
    script = "import time" + SIGNAL_AFTER_STEP.format(3, int(signal.SIGSTOP)).replace("))\n", "), time.sleep(1))\n")
    process = start(*train_command(tmp_path, cache, steps=4, stall_timeout=10), script=script)
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, process)
    time.sleep(11)
    process.send_signal(signal.SIGCONT)
    finish(process)


def test_non_finite_steps_are_skipped_and_a_run_of_them_stops_the_job(tmp_path, cache, monkeypatch):
    hidden, calls = PackStep.hidden, itertools.count(1)
    monkeypatch.setattr(
        PackStep, "hidden", lambda *arguments: hidden(*arguments) * (torch.nan if bad(next(calls)) else 1)
    )
    options = {"batch_packs": 1, "steps": 30}

    def bad(call):
        return call == 7  # the fourth step, after the warm-up's three packs

    train_to(tmp_path / "once", cache, **options)
    rows = read_rows(tmp_path / "once/metrics.jsonl")
    assert [row["step"] for row in rows if row["loss"] is None] == [4] and rows[-1]["skipped"] == 1
    assert all(tensor.isfinite().all() for tensor in last_tensors(tmp_path / "once").values())
    calls = itertools.chain([0] * 3, itertools.repeat(7))
    with pytest.raises(UserError, match="last 10 steps"):
        train_to(tmp_path / "always", cache, **options)


def test_running_out_of_memory_names_the_options_to_lower(tmp_path, cache, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"--anchors.*--pack-tokens"):
        patch.setattr(PackStep, "hidden", too_large)
        train_to(tmp_path, cache, steps=2)
    assert train_to(tmp_path, cache, steps=2, anchors=8).exported  # and lowering one is then no refused change
