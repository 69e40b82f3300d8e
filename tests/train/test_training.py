"""Whole runs: what they write, and that the way they are spread over processes does not matter."""

import html
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dflash_pipeline.api import UserError, export
from dflash_pipeline.train.run.checkpoints import list_checkpoints
from dflash_pipeline.train.run.trainer import Trainer
from support import (
    TINY_RUN,
    assert_same_weights,
    chats,
    dflash,
    extract_to,
    finish,
    last_tensors,
    make_target,
    read_rows,
    relative_error,
    start,
    steps_logged,
    train_command,
    train_to,
    two_nodes,
    wait_until,
    write_rows,
)


def test_three_runs_share_a_read_only_cache_after_the_target_and_data_are_gone(tmp_path):
    target, data, cache = (
        make_target(tmp_path / "target"),
        write_rows(tmp_path / "d.jsonl", chats(30)),
        tmp_path / "cache",
    )
    extract_to(cache, target, data)
    shutil.rmtree(target)
    data.unlink()
    paths = [cache, *cache.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in paths}  # root may write anyway, so look
    recipes = [{"optimizer": "adamw"}, {"block_size": 8, "draft_layers": 1}, {"arch": "dflash2", "seed": 1}]
    for process in [start(*train_command(tmp_path / f"run{n}", cache, steps=5, **r)) for n, r in enumerate(recipes)]:
        assert "vllm serve" in finish(process)
    assert len({(tmp_path / f"run{n}/drafter/model.safetensors").read_bytes() for n in range(3)}) == 3
    assert before == {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]}


@pytest.mark.parametrize(
    "options",
    [{"batch_packs": 5}, {"batch_packs": 2, "arch": "dspark"}, {"batch_packs": 4, "fsdp": True, "arch": "dflash2"}],
    ids=str,
)
def test_three_processes_compute_the_gradient_that_one_does(tmp_path, cache, options):
    """Momentum is a sum of the gradients. With two packs a step, one rank has nothing to do."""
    options |= {"steps": 3, "save_every": 1, "lr": 1e-4}
    train_to(tmp_path / "one", cache, **options | {"fsdp": False})
    train_to(tmp_path / "three", cache, devices="cpu,cpu,cpu", **options)
    one, three = last_tensors(tmp_path / "one"), last_tensors(tmp_path / "three")
    assert one.keys() == three.keys()
    for key in (key for key in one if key.startswith("momentum/")):
        assert relative_error(three[key], one[key]) < 1e-3, key
    for ours, theirs in zip(*(read_rows(tmp_path / name / "metrics.jsonl") for name in ("one", "three")), strict=True):
        for name in ("loss", "grad_norm", "val_loss", "padding"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)


def test_two_machines_train_the_same_drafter(tmp_path, cache, run):
    outputs = two_nodes(*train_command(tmp_path, cache, steps=20, save_every=5))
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


def test_a_run_writes_what_people_watch(run):
    rows = read_rows(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 21)) and rows[-1]["loss"] < rows[0]["loss"]
    assert {"data_wait", "gpu_memory", "tokens_per_second", "acceptance_length", "val_by_slot"} <= rows[-1].keys()
    assert rows[-1]["val_acceptance_length"] == pytest.approx(1 + sum(rows[-1]["val_by_slot"]))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in rows])


def test_the_saved_config_repeats_the_run(tmp_path, run):
    assert tomllib.loads((run / "config.toml").read_text())["train"]["block-size"] == 4
    result = dflash("train", "--config", run / "config.toml", "--out", tmp_path)
    assert "20/20 steps, loss" in result.stderr and "\x1b" not in result.stderr  # plain lines without a terminal
    assert_same_weights(tmp_path, run)


def test_the_report_is_self_contained_and_keeps_users_text_as_text(tmp_path, cache):
    name = "<img src=x onerror=alert(1)>"
    train_to(tmp_path / name, cache, steps=3)
    page = (tmp_path / name / "report.html").read_text()
    assert name not in page and html.escape(name) in page
    assert page.count("<svg") == 4 and "vllm serve" in page and "<script" not in page and "href" not in page


def test_weights_and_biases_gets_the_metrics(tmp_path, cache):
    home = {name: str(tmp_path) for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")}
    finish(start(*train_command(tmp_path / "run", cache, steps=2, wandb="tests"), env=os.environ | home))
    (log,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert b"val_acceptance_length" in log.read_bytes()


def test_checkpoints_are_pruned_to_the_recent_the_best_and_the_one_before_the_decay(tmp_path, cache, monkeypatch):
    scores = iter([1, 9, *[2] * 13])
    result = {"loss": 1.0, "by_slot": [0.5]}
    monkeypatch.setattr(Trainer, "validate", lambda *_: result | {"acceptance_length": next(scores)})
    assert train_to(tmp_path, cache, steps=15, save_every=1, keep=2).exported.step == 2
    assert [checkpoint.state.step for checkpoint in list_checkpoints(tmp_path)] == [2, 12, 14, 15]
    assert {path.suffix for path in (tmp_path / "checkpoints").glob("*/*")} == {".json", ".safetensors"}
    assert export(tmp_path, tmp_path / "drafter", pick="last").step == 15


def test_a_dry_run_forecasts_and_writes_nothing(tmp_path, cache, run):
    forecast = train_to(tmp_path / "run", cache, steps=3600, dry_run=True).forecast
    real = sum(path.stat().st_size for path in list_checkpoints(run)[-1].folder.iterdir())
    assert forecast.checkpoint_bytes == pytest.approx(real, rel=0.02) and not (tmp_path / "run").exists()
    assert forecast.hours == pytest.approx(forecast.seconds_per_step) and forecast.peak_memory_bytes > 10**8


def test_several_caches_train_together_if_they_match(tmp_path, caches, cache, target, data):
    extract_to(tmp_path / "more", target, write_rows(tmp_path / "more.jsonl", chats(20, seed=1)), codec="q4", top_k=8)
    steps = [train_to(tmp_path / f"run{len(c)}", c, epochs=1).steps for c in ([cache], [cache, tmp_path / "more"])]
    assert steps[1] > steps[0]
    extract_to(tmp_path / "taps", target, data, layers="0,1,2", limit=5)
    extract_to(tmp_path / "target", make_target(tmp_path / "other", seed=1), data, limit=5)
    for other, name in ((tmp_path / "taps", "taps"), (tmp_path / "target", "target"), (caches("pca"), "pca basis")):
        with pytest.raises(UserError, match=f"differ in their {name}"):
            train_to(tmp_path / "refused", [cache, other])


def test_following_an_extraction_gives_the_same_drafter(tmp_path, target, data, run, monkeypatch):
    from dflash_pipeline.extract.fill.filler import Filler

    cache, log, write = tmp_path / "cache", tmp_path / "log", Filler._write
    with log.open("w") as file:
        command = train_command(tmp_path / "run", cache, steps=20, save_every=5, follow=True)
        follower = subprocess.Popen([sys.executable, "-m", "dflash_pipeline", *map(str, command)], stderr=file)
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


def test_a_sample_of_32k_tokens_trains_with_sliding_layers(tmp_path, target):
    ids = torch.randint(300, (33000,), generator=torch.Generator().manual_seed(0)).tolist()
    data = write_rows(tmp_path / "long.jsonl", [{"input_ids": ids, "loss_mask": [0] * 9 + [1] * 32991}])
    small = make_target(tmp_path / "target", num_hidden_layers=2, num_attention_heads=1, num_key_value_heads=1)
    assert extract_to(tmp_path / "cache", small, data, max_length=40000, shard_tokens=None).tokens == 33000
    train_to(tmp_path / "run", tmp_path / "cache", steps=2, batch_packs=1, sliding_window=512)
    assert all(row["padding"] == 0 and row["loss"] > 0 for row in read_rows(tmp_path / "run/metrics.jsonl"))
