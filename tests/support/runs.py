"""Steering a run from a test, and checking that it ends as the uninterrupted one does."""

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.train.run.state import Validation
from dflash_pipeline.train.run.trainer import Trainer

from .chats import read_rows
from .commands import train_to
from .results import assert_same_weights

AS_THE_FIXTURE = {"steps": 20, "save_every": 5}  # `run` in conftest.py


def assert_finishes_like(out, cache, run):
    def losses(folder):
        return [(step["step"], step["loss"]) for step in read_rows(folder / "metrics.jsonl")]

    train_to(out, cache, **AS_THE_FIXTURE)
    assert_same_weights(out, run)
    assert losses(out) == losses(run)
    assert (out / "drafter/model.safetensors").read_bytes() == (run / "drafter/model.safetensors").read_bytes()
    assert not list(out.rglob("*.partial"))


def score_validations(monkeypatch, acceptance_lengths):
    results = (Validation(1.0, length, [0.5]) for length in acceptance_lengths)
    monkeypatch.setattr(Trainer, "validate", lambda _: next(results))


def train_and_stop(out, cache, after_step, **options):
    """As if a signal had come during that step."""
    step = Trainer.step
    taken = 0

    def counted(trainer, *arguments):
        nonlocal taken
        result = step(trainer, *arguments)
        taken += 1
        if taken == after_step:
            trainer.team.stop.request()
        return result

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=f"saved at step {after_step}"):
        patch.setattr(Trainer, "step", counted)
        train_to(out, cache, **options)
