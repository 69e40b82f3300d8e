"""Whatever happens to an extraction or its cache, the same command finishes the job."""

import errno
import os
import random
import shutil
import signal

import pytest
import safetensors.torch
import torch

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.common.storage import files
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.commands import dflash, extract_command, extract_to
from support.processes import finish, start, wait_until, wait_until_gone, workers_of
from support.results import files_of, flip_bit, relative_error
from support.targets import HIDDEN

SHARD = "features/c/2/0"
DAMAGES = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "wrong checksum": flip_bit,
}
KILL_AT_SYNC = """
import os, itertools
calls, fsync = itertools.count(1), os.fsync
os.fsync = lambda descriptor: os.kill(os.getpid(), 9) if next(calls) == {} else fsync(descriptor)
"""


@pytest.fixture
def copy(tmp_path, cache):
    return shutil.copytree(cache, tmp_path / "copy")


def records(folder):
    return len(list((folder / "meta" / "done").glob("*.json")))


@pytest.mark.parametrize("fault", DAMAGES)
def test_damage_is_named_and_only_that_shard_is_rebuilt(copy, cache, target, data, fault):
    DAMAGES[fault](copy / SHARD)
    result = dflash("inspect", copy, "--verify")
    assert result.exit_code == 1 and f"{SHARD}: {fault}" in result.stderr
    with pytest.raises(UserError, match=f"{SHARD}: {fault}"):
        list(FeatureCache.open(copy))
    others = {path: path.stat().st_mtime_ns for path in copy.glob("features/c/*/0") if path != copy / SHARD}
    extract_to(copy, target, data, verify=fault == "wrong checksum")
    assert files_of(copy) == files_of(cache) and others == {path: path.stat().st_mtime_ns for path in others}


@pytest.mark.parametrize(
    "key",
    [
        "zarr.json",
        "index/c/0/0",
        "input_ids/c/0",
        "features/zarr.json",
        "validation/c/0/0",
        "meta/frozen.safetensors",
        "meta/calibration.safetensors",
        "meta/done/features.c.1.0.json",
    ],
)
@pytest.mark.parametrize("fault", ["missing", "wrong checksum"])
def test_every_other_file_is_checked_and_rebuilt_too(copy, cache, target, data, key, fault):
    DAMAGES[fault](copy / key)
    result = dflash("inspect", copy, "--verify")
    assert result.exit_code == 1 or "unfinished" in result.stdout
    extract_to(copy, target, data, verify=True)
    assert files_of(copy) == files_of(cache)


def test_a_calibration_that_cannot_be_reproduced_comes_only_from_its_copy(copy, cache, target, data, monkeypatch):
    monkeypatch.setattr("dflash_pipeline.extract.fill.common_files.calibration_tokens", lambda *_, available: 500)
    for key in ("calibration.safetensors", "calibration-copy.safetensors", "done/meta.calibration.safetensors.json"):
        flip_bit(copy / "meta" / key)
        extract_to(copy, target, data, verify=True)
        assert files_of(copy) == files_of(cache)
    for path in copy.glob("meta/calibration*"):
        path.unlink()
    with pytest.raises(UserError, match="does not reproduce it"):
        extract_to(copy, target, data)
    assert not inspect(copy).complete


@pytest.mark.parametrize("value", [float("nan"), 0.0])
@pytest.mark.parametrize("when", ["calibrating", "filling"])
def test_bad_features_are_never_recorded(tmp_path, copy, target, data, monkeypatch, value, when):
    folder, run = tmp_path / "new" if when == "calibrating" else copy, JoinedTarget.__call__

    def spoiled(*arguments):
        states = run(*arguments)
        states.features[5, :HIDDEN] = value
        return states

    (copy / SHARD).unlink()
    monkeypatch.setattr(JoinedTarget, "__call__", spoiled)
    with pytest.raises(UserError, match=r"NaN, infinite or all-zero features for .*chats.jsonl:\d+"):
        extract_to(folder, target, data)
    assert SHARD in FeatureCache.open(folder).unfinished()


def test_kills_at_random_points_give_the_uninterrupted_cache(tmp_path, cache, target, data):
    rng = random.Random(0)
    for low, high in ((1, 28), (29, 40), (1, 20), (1, 20)):  # in planning, around calibration, and among the shards
        script = KILL_AT_SYNC.format(rng.randint(low, high))
        finish(start(*extract_command(tmp_path, target, data), "--devices", "cpu", script=script), -signal.SIGKILL)
    assert 2 < records(tmp_path) < records(cache)
    extract_to(tmp_path, target, data, devices="cpu,cpu")
    assert files_of(tmp_path) == files_of(cache)


def start_two_workers(cache, target, data):
    process = start(*extract_command(cache, target, data), "--devices", "cpu,cpu")
    wait_until(lambda: len(workers_of(process)) == 2, process)
    return process, workers_of(process)


@pytest.mark.parametrize("victim", ["worker", "command"])
def test_no_worker_outlives_a_kill_and_a_second_command_is_kept_out(tmp_path, cache, target, data, victim):
    process, workers = start_two_workers(tmp_path, target, data)
    workers[0].suspend()  # it is the one that calibrates, so the cache stays unfinished
    with pytest.raises(UserError, match="Another `dflash extract` is running"):
        extract_to(tmp_path, target, data)
    if victim == "worker":
        workers[0].kill()
        assert "rank 0 was killed by SIGKILL" in finish(process, 1)
    else:
        process.kill()
        workers[0].resume()
        finish(process, -signal.SIGKILL)
    wait_until_gone(workers)
    assert not inspect(tmp_path).complete
    extract_to(tmp_path, target, data)
    assert files_of(tmp_path) == files_of(cache)


def test_a_slow_worker_holds_up_no_shard(tmp_path, cache, target, data):
    process, workers = start_two_workers(tmp_path, target, data)
    workers[1].suspend()
    wait_until(lambda: records(tmp_path) == records(cache), process)
    workers[1].resume()
    finish(process)
    assert files_of(tmp_path) == files_of(cache)


@pytest.mark.parametrize("writes", [5, 50])
def test_a_full_disk_is_reported_and_survived(tmp_path, cache, target, data, monkeypatch, writes):
    room, sync = iter(range(writes)), files.sync

    def filling(path):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(path)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left on device"):
        patch.setattr(files, "sync", filling)
        extract_to(tmp_path, target, data)
    extract_to(tmp_path, target, data)
    assert files_of(tmp_path) == files_of(cache)


def test_out_of_memory_halves_the_batch(tmp_path, caches, target, data, monkeypatch, capsys):
    run, most = JoinedTarget.__call__, 120

    def small_gpu(self, input_ids, lengths):
        if len(input_ids) > most:
            raise torch.OutOfMemoryError
        return run(self, input_ids, lengths)

    expected = FeatureCache.open(caches("bf16"))
    monkeypatch.setattr(JoinedTarget, "__call__", small_gpu)
    extract_to(tmp_path / "a", target, data, codec="bf16")
    assert "Out of GPU memory: going on" in capsys.readouterr().err
    assert all(
        relative_error(a.features, b.features) < 1e-3 for a, b in zip(FeatureCache.open(tmp_path / "a"), expected)
    )
    most = 10
    with pytest.raises(UserError, match="single sample"):
        extract_to(tmp_path / "b", target, data)


def test_like_cannot_be_added_to_a_cache_with_its_own_calibration(copy, cache, target, data):
    with pytest.raises(UserError, match="calibration: was 'its own'"):
        extract_to(copy, target, data, like=cache)


def test_a_path_through_a_file_is_explained(data):
    with pytest.raises(UserError, match="Not a directory"):
        inspect(data / "cache")


def test_a_target_that_lacks_tensors_is_refused(tmp_path, target, data):
    broken = shutil.copytree(target, tmp_path / "broken")
    shard = sorted(broken.glob("*.safetensors"))[-1]
    safetensors.torch.save_file(dict(list(safetensors.torch.load_file(shard).items())[1:]), shard, {"format": "pt"})
    with pytest.raises(UserError, match="lacks 1 of its tensors"):
        extract_to(tmp_path / "cache", broken, data)
