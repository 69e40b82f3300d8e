import random
from dataclasses import replace

import pytest

from dflash_pipeline.api import UserError, export
from dflash_pipeline.train.compute.schedule import Schedule
from dflash_pipeline.train.model.provenance import TargetId
from dflash_pipeline.train.run.divergence import Signs, divergence, guessing_loss, health_after, is_hopeless
from dflash_pipeline.train.run.state import State, Validation
from dflash_pipeline.train.run.trainer import Trainer
from support.commands import dflash, train_command, train_to
from support.results import saved_steps, steps_logged
from support.runs import train_and_stop

SCHEDULE = Schedule(1e-3, warmup=200, steps=100_000)
GUESSING = guessing_loss(150_000, l1=0)


def states_after(steps):
    """Each step is a loss and the accepted drafts for each block, or None if it is skipped."""
    state = State(0, {}, TargetId("", ""), {})
    for figures in steps:
        state = state.after_step(SCHEDULE, skipped=figures is None)
        if figures:
            state = replace(
                state, health=health_after(state, Signs(*figures, 1), GUESSING, state.step <= SCHEDULE.warmup)
            )
        yield state


SOUND = [(100, 0)] * 150 + [(6, 0.3)] * 500 + [(2, 3)] * 350
NOISE = random.Random(0)


@pytest.mark.parametrize(
    "steps",
    [
        SOUND,
        [(100, 0), (150, 0), (9, 0), (60, 0)],
        [(2, 3), (11, 0), (9, 0.1)],
        [*SOUND, None, None],
        [(NOISE.uniform(0.001, 5), NOISE.uniform(0, 9)) for _ in range(5000)],
    ],
    ids=["usual", "a bumpy start", "a fine-tuning that did harm", "two bad packs", "noisy"],
)
def test_no_step_of_a_sound_run_counts_as_diverged(steps):
    assert not any(divergence(state) or is_hopeless(state) for state in states_after(steps))


def test_a_spike_counts_only_while_it_lasts():
    *_, during, after = states_after([*SOUND, (99, 0), (20, 0), (5, 1)])
    assert "blew up at step 1,001" in divergence(during) and divergence(after) is None


@pytest.mark.parametrize(
    ("steps", "stopped_at"),
    [
        (SOUND + [None] * 999, 1010),
        (SOUND + [(40, 0)] * 999, 1101),
        (SOUND + [(7, 0.05)] * 999, 1500),
        ([(GUESSING, 0)] * 999, 700),
        ([(5, 1), None, None] * 99, 20),
    ],
    ids=["not finite", "blown up", "collapsed", "never learns", "mostly skipped"],
)
def test_a_hopeless_run_is_stopped_early(steps, stopped_at):
    state = next(state for state in states_after(steps) if is_hopeless(state))
    assert state.step == stopped_at and divergence(state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr": 1e4, "steps": 8}, "blew up at step 2"),
        ({"lr": 1e30, "steps": 8, "head_gradient": "sparse"}, "steps were skipped"),
        ({"lr": 1e4, "steps": 1}, "has blown up"),
        ({"lr": 30, "steps": 3}, "blew up at step 2"),
    ],
    ids=str,
)
def test_a_diverged_run_fails_and_none_of_it_is_exported(tmp_path, cache, options, cause):
    for _ in range(2):  # running it again changes nothing
        result = dflash(*train_command(tmp_path, cache, **options))
        assert result.exit_code == 1 and "has diverged" in result.stderr and cause in result.stderr
    for pick in ("best", "last"):
        with pytest.raises(UserError, match="diverged"):
            export(tmp_path, tmp_path / "drafter", pick=pick)
    assert not (tmp_path / "drafter").exists()


def test_the_last_sound_checkpoint_outlives_a_divergence_and_can_be_exported(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(Schedule, "rate", lambda _, steps_done: 1e-3 if steps_done < 2 else 30)
    monkeypatch.setattr(Trainer, "validate", lambda _: None)
    with pytest.raises(UserError, match="blew up at step 4"):
        train_to(tmp_path, cache, steps=6, save_every=2, keep=1, batch_packs=1)
    assert saved_steps(tmp_path) == [2, 4, 6]
    assert export(tmp_path, tmp_path / "drafter").step == 2


def test_validations_that_are_not_finite_stop_the_run(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(Trainer, "validate", lambda _: Validation(float("nan"), 1, [0]))
    with pytest.raises(UserError, match="validation loss is not finite"):
        train_to(tmp_path, cache, steps=50, save_every=1, batch_packs=1)
    assert steps_logged(tmp_path) == 2


def test_a_last_validation_that_was_interrupted_counts_too(tmp_path, cache, monkeypatch):
    train_and_stop(tmp_path, cache, after_step=1, steps=1)
    monkeypatch.setattr(Trainer, "validate", lambda _: Validation(float("nan"), 1, [0]))
    with pytest.raises(UserError, match="validation loss is not finite"):
        train_to(tmp_path, cache, steps=1)
