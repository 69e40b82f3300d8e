import tomllib

from support.commands import dflash, train_to
from support.results import assert_same_weights
from support.runs import train_and_stop


def test_the_saved_config_repeats_the_run(tmp_path, run):
    assert tomllib.loads((run / "config.toml").read_text())["train"]["block-size"] == 4
    result = dflash("train", "--config", run / "config.toml", "--out", tmp_path)
    assert "20/20 steps, loss" in result.stderr and "\x1b" not in result.stderr  # plain lines without a terminal
    assert_same_weights(tmp_path, run)


def test_the_saved_config_holds_any_path(tmp_path, cache):
    out = tmp_path / 'a "run" \\ é \x7f 🙂'
    train_to(out, cache, steps=1)
    assert tomllib.loads((out / "config.toml").read_text())["train"]["out"] == str(out)


def test_it_repeats_a_run_that_was_lengthened_and_then_resumed_without_a_length(tmp_path, cache):
    options = {"batch_packs": 1, "draft_layers": 1}
    train_and_stop(tmp_path / "run", cache, after_step=1, steps=4, warmup_steps=3, **options)
    train_and_stop(tmp_path / "run", cache, after_step=1, steps=6, **options)
    train_to(tmp_path / "run", cache, **options)
    dflash("train", "--config", tmp_path / "run/config.toml", "--out", tmp_path / "again")
    assert_same_weights(tmp_path / "again", tmp_path / "run")
