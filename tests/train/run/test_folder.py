"""Which commands may go on with a run."""

import shutil
import tomllib

import pytest

from dflash_pipeline.api import UserError
from support.chats import read_rows
from support.commands import dflash, train_to
from support.results import assert_same_weights
from support.runs import AS_THE_FIXTURE, assert_finishes_like, train_and_stop


def test_the_saved_config_repeats_the_run(tmp_path, run):
    assert tomllib.loads((run / "config.toml").read_text())["train"]["block-size"] == 4
    result = dflash("train", "--config", run / "config.toml", "--out", tmp_path)
    assert "20/20 steps, loss" in result.stderr and "\x1b" not in result.stderr  # plain lines without a terminal
    assert_same_weights(tmp_path, run)


def test_the_saved_config_holds_any_path(tmp_path, cache):
    out = tmp_path / 'a "run" \\ é \x7f 🙂'
    train_to(out, cache, steps=1)
    assert tomllib.loads((out / "config.toml").read_text())["train"]["out"] == str(out)


def test_changes_are_refused_by_name_and_a_finished_run_is_left_alone(tmp_path, caches, cache, run):
    copy = shutil.copytree(run, tmp_path / "copy")
    changes = {"lr": 0.5, "block_size": 8, "seed": 1, "batch_packs": 6, "steps": 10, "cache": caches("q4")}
    for name, value in changes.items():
        with pytest.raises(UserError, match=f"changed:\n  {name.replace('_', '-')}: was"):
            train_to(copy, **{"cache": cache} | AS_THE_FIXTURE | {name: value})
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    assert train_to(copy, cache, **AS_THE_FIXTURE).steps == 20
    assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


def test_a_lengthened_run_equals_one_that_was_long_from_the_start(tmp_path, cache, run):
    train_to(tmp_path, cache, steps=10, save_every=5)
    train_to(tmp_path, cache, **AS_THE_FIXTURE)
    assert_same_weights(tmp_path, run)
    assert [step["step"] for step in read_rows(tmp_path / "metrics.jsonl")] == list(range(1, 21))


def test_a_run_keeps_its_length_unless_asked_and_may_be_shortened_before_the_new_decay(tmp_path, cache, run):
    train_and_stop(tmp_path, cache, after_step=7, steps=39)
    assert_finishes_like(tmp_path, cache, run)
    assert train_to(tmp_path, cache).steps == 20
