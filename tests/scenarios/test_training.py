"""Whole runs: side by side, on two machines, behind an extraction, and on very long samples."""

import itertools
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.common.cache.keys import BULLETIN, record_key
from dflash_pipeline.common.status import reporting
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.extract.fill.filler import Filler
from dflash_pipeline.train.data import extractor
from dflash_pipeline.train.run.status import run_status
from support.chats import chats, read_rows, write_rows
from support.commands import TINY_RUN, dflash, extract_to, train_command, train_to
from support.fork_server import Fork
from support.processes import finish, start_forked, two_nodes, wait_until
from support.results import assert_same_weights, steps_logged
from support.runs import AS_THE_FIXTURE
from support.targets import make_target


def test_three_runs_share_a_read_only_cache_after_the_target_and_data_are_gone(tmp_path):
    target = make_target(tmp_path / "target")
    data = write_rows(tmp_path / "chats.jsonl", chats(30))
    cache = tmp_path / "cache"
    extract_to(cache, target, data)
    shutil.rmtree(target)
    data.unlink()
    paths = [cache, *cache.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in paths}  # root may write anyway, so look
    recipes = [{"optimizer": "adamw"}, {"block_size": 8, "draft_layers": 1}, {"arch": "dflash2", "seed": 1}]
    commands = [train_command(tmp_path / f"run{n}", cache, steps=5, **recipe) for n, recipe in enumerate(recipes)]
    for process in [start_forked(*command) for command in commands]:
        assert "vllm serve" in finish(process)
    assert len({(tmp_path / f"run{n}/drafter/model.safetensors").read_bytes() for n in range(3)}) == 3
    assert before == {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]}


def test_two_machines_train_the_same_drafter(tmp_path, cache, run):
    outputs = two_nodes(*train_command(tmp_path, cache, **AS_THE_FIXTURE))
    assert ["vllm serve" in output for output in outputs] == [True, False]
    assert_same_weights(tmp_path, run, 1e-3)


def test_under_torchrun_a_program_can_share_large_values_and_train_twice(tmp_path, cache):
    (tmp_path / "twice.py").write_text(f"""
from dflash_pipeline.api import TrainSettings, train
from dflash_pipeline.common.workers.ranks import from_leader
assert from_leader(lambda: bytes(range(250)) * 50_000) == bytes(range(250)) * 50_000
for steps in (1, 2):
    assert train(TrainSettings(cache="{cache}", out=f"{tmp_path}/{{steps}}", steps=steps, **{TINY_RUN})).steps == steps
""")
    two_nodes(program=tmp_path / "twice.py")
    assert [steps_logged(tmp_path / name) for name in "12"] == [1, 2]


def test_following_an_extraction_gives_the_same_drafter(tmp_path, target, data, run, monkeypatch):
    cache = tmp_path / "cache"
    log = tmp_path / "log"
    write = Filler._write
    with log.open("w") as file:
        command = train_command(tmp_path / "run", cache, follow=True, **AS_THE_FIXTURE)
        follower = Fork([sys.executable, "-m", "dflash_pipeline", *command], stderr=file)
    wait_until(lambda: "to plan and calibrate" in log.read_text(), follower)

    def held_back(self, shard, *arguments):
        if shard.number == 5:
            with pytest.raises(UserError, match=r"unfinished.*--follow"):
                train_to(tmp_path / "impatient", cache)
            wait_until(lambda: "fill more shards" in log.read_text(), follower)
        write(self, shard, *arguments)

    monkeypatch.setattr(Filler, "_write", held_back)
    try:
        extract_to(cache, target, data)
        assert follower.wait(240) == 0
    finally:
        follower.kill()
    assert_same_weights(tmp_path / "run", run)


@pytest.mark.parametrize("unfilled", ["meta/calibration.safetensors", "features/c/5/0"])
def test_following_a_dead_extraction_ends_with_its_error(tmp_path, cache, unfilled, monkeypatch):
    copy = shutil.copytree(cache, tmp_path / "cache")
    (copy / record_key(unfilled)).unlink()
    with pytest.raises(UserError), reporting(FolderStore(copy), BULLETIN):
        raise UserError("The GPU fell off the bus.")
    monkeypatch.setattr(extractor, "LOOK_SECONDS", 0)
    monkeypatch.setattr(extractor, "time", SimpleNamespace(monotonic=itertools.count(step=400).__next__))
    result = dflash(*train_command(tmp_path / "run", copy, follow=True, epochs=1))
    assert "Training waits 600 s" in result.stderr
    assert result.exit_code == 1 and re.search("Error: The extraction .* has died.* fell off the bus", result.stderr)
    assert "has died" in run_status(tmp_path / "run").error


def test_samples_that_extraction_set_aside_do_no_harm(tmp_path, cache, monkeypatch):
    """Here whole packs and steps consist of them."""
    read_entries = FeatureCache.read_entries

    def mostly_set_aside(self, sample, entries):
        read_entries(self, sample, entries)
        if sample % 4:
            entries[:, 3] &= 0x7F  # the bit that marks a token as supervised
            entries[:, 4:] = 0

    monkeypatch.setattr(FeatureCache, "read_entries", mostly_set_aside)
    assert train_to(tmp_path, cache, steps=12, batch_packs=1).exported.acceptance_length is not None
    steps = read_rows(tmp_path / "metrics.jsonl")
    assert steps[-1]["skipped"] == 0 and any(step["dead_slots"] == 1 for step in steps)


def test_a_sample_of_32k_tokens_trains_with_sliding_layers(tmp_path, target):
    ids = torch.randint(300, (33000,), generator=torch.Generator().manual_seed(0)).tolist()
    data = write_rows(tmp_path / "long.jsonl", [{"input_ids": ids, "loss_mask": [0] * 9 + [1] * 32991}])
    small = make_target(tmp_path / "target", num_hidden_layers=2, num_attention_heads=1, num_key_value_heads=1)
    assert extract_to(tmp_path / "cache", small, data, max_length=40000, shard_tokens=None).tokens == 33000
    train_to(tmp_path / "run", tmp_path / "cache", steps=2, batch_packs=1, sliding_window=512)
    assert all(step["padding"] == 0 and step["loss"] > 0 for step in read_rows(tmp_path / "run/metrics.jsonl"))
