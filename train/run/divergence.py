"""When a run counts as diverged, and when it is not worth going on with.

The rules leave wide margins, since a false verdict would stop a sound job. Validation that merely gets worse is no
divergence: the best checkpoint is exported then.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from dflash_pipeline.common.errors import UserError

from .state import Health, State

SKIPPED_IN_A_ROW = 3  # the same weights failed on that many different batches, so the fault is theirs
MAX_SKIPPED_IN_A_ROW = 10
MIN_STEPS_FOR_A_SHARE = 20
BLOW_UP_FACTOR = 2  # times the usual loss, or that of a blind guess if it is higher
SMOOTHING = 0.02  # how far a step with a lower loss draws the usual loss towards it
MAX_BLOWN_UP_STEPS = 100
GUESSING_MARGIN = 0.99
COLLAPSED_SHARE = 0.1  # of the most drafts that a step has had accepted for each block
MIN_DRAFTS_TO_COLLAPSE = 0.5
MAX_USELESS_IN_A_ROW = 500
MAX_FAILED_VALIDATIONS = 2


class Signs(NamedTuple):
    """Of one step."""

    loss: float
    accepted_drafts: float  # for each block
    gradient_norm: float


def guessing_loss(vocabulary: int, l1: float) -> float:
    """The loss of a drafter that finds all tokens equally likely. Its L1 distance to the teacher is nearly 2."""
    return (1 - l1) * math.log(vocabulary) + l1 * 2


def health_after(state: State, signs: Signs, guessing: float, warms_up: bool) -> Health:
    """Takes in step `state.step`, which was not skipped. `guessing` is the `guessing_loss`."""
    health = state.health
    loss = signs.loss
    usual_loss = loss if health.usual_loss is None else health.usual_loss
    beats_guessing = loss < GUESSING_MARGIN * guessing
    # Activations that overflow are normalised to zero, which leaves the loss of a blind guess and no gradient.
    blows_up = loss > BLOW_UP_FACTOR * max(usual_loss, guessing) or signs.gradient_norm == 0
    blown_up_at = health.blown_up_at
    if beats_guessing:
        blown_up_at = None
    elif blown_up_at is None and blows_up:
        blown_up_at = state.step

    most_drafts = max(health.most_accepted_drafts, signs.accepted_drafts)
    has_collapsed = most_drafts >= MIN_DRAFTS_TO_COLLAPSE and signs.accepted_drafts < COLLAPSED_SHARE * most_drafts
    is_useless = not warms_up and (has_collapsed or not beats_guessing)
    return replace(
        health,
        usual_loss=usual_loss - SMOOTHING * max(usual_loss - loss, 0),
        blown_up_at=blown_up_at,
        most_accepted_drafts=most_drafts,
        useless_in_a_row=health.useless_in_a_row + 1 if is_useless else 0,
    )


def divergence(state: State) -> str | None:
    """Why these weights are not fit to export, if they are not. The run may still recover."""
    health = state.health
    if state.skipped_in_a_row >= SKIPPED_IN_A_ROW:
        return f"its last {state.skipped_in_a_row} steps were skipped, since they had no finite loss or gradient"
    if _skipped_most(state):
        return f"{state.skipped:,} of its {state.step:,} steps were skipped, since they had no finite loss or gradient"
    if health.blown_up_at is not None:
        return f"it blew up at step {health.blown_up_at:,}, and its loss has been no better than a blind guess's since"
    if health.useless_in_a_row >= MAX_USELESS_IN_A_ROW:
        return f"it has predicted next to nothing in its last {health.useless_in_a_row:,} steps"
    if health.failed_validations:
        return "its validation loss is not finite"
    return None


def is_hopeless(state: State) -> bool:
    """Such a state always has a `divergence`."""
    health = state.health
    return (
        state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW
        or (state.step >= MIN_STEPS_FOR_A_SHARE and _skipped_most(state))
        or (health.blown_up_at is not None and state.step - health.blown_up_at >= MAX_BLOWN_UP_STEPS)
        or health.useless_in_a_row >= MAX_USELESS_IN_A_ROW
        or health.failed_validations >= MAX_FAILED_VALIDATIONS
    )


def diverged_error(state: State, cause: str | None = None) -> UserError:
    """The `cause` is needed only if the state does not show it."""
    cause = cause or divergence(state)
    return UserError(
        f"The run has diverged by step {state.step:,}: {cause}. Start a run in a new --out with a lower --lr or "
        "--precision bf16, or check the GPUs with `dflash doctor`. `dflash export` takes the best sound checkpoint, "
        "if there is one."
    )


def _skipped_most(state: State) -> bool:
    return state.skipped > state.step / 2
