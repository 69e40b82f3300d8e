"""How long extraction and training take side by side, and which waits for the other. All times are in seconds."""

from dataclasses import dataclass

from ..handover import RESTART_SECONDS, restart_pays


@dataclass(frozen=True, kw_only=True)
class Work:
    planning: float  # after which training starts
    preparing: float  # from then until extraction has calibrated
    filling: float  # of the whole cache, once
    pool_share: float  # of that, what a pack may wait for, since the samples of a whole pool are packed together
    rolling_share: float  # of that, what each further epoch takes again
    launching: float  # training's, which goes on while extraction prepares
    warming: float
    step: float  # on the devices that training starts with
    step_alone: float  # on all that it has afterwards
    exporting: float
    steps: int
    steps_per_epoch: float


@dataclass(frozen=True)
class Timeline:
    extraction: float
    training: float
    total: float
    waiting: str | None  # the stage that does
    idle: float = 0  # for so long
    hands_over: bool = False


def one_after_the_other(work: Work) -> Timeline:
    extraction = work.planning + work.preparing + work.filling
    training = work.launching + work.warming + work.steps * work.step_alone + work.exporting
    return Timeline(extraction, training, extraction + training, waiting="train", idle=extraction)


def together(work: Work, take_turns: bool) -> Timeline:
    """With `take_turns` they share their devices, and neither gains from the other's being at work."""
    if work.rolling_share:
        return _rolling(work, take_turns)
    extraction = work.planning + work.preparing + work.filling
    first_step = max(_first_step(work), work.planning + work.preparing + work.pool_share * work.filling)
    overlap = max(extraction - first_step, 0)
    if take_turns:
        total = max(first_step, extraction) + work.steps * work.step + work.exporting
        return Timeline(extraction + min(overlap, work.steps * work.step), total - work.planning, total, None)

    # No step of the first epoch comes before its shards.
    paced_step = max(work.step, overlap / work.steps_per_epoch)
    early_steps = min(overlap / paced_step, work.steps)
    idle = first_step - _first_step(work) + early_steps * (paced_step - work.step)
    left = (work.steps - early_steps) * work.step
    hands_over = restart_pays(left, 1 - work.step_alone / work.step)
    if hands_over:
        left = RESTART_SECONDS + (work.steps - early_steps) * work.step_alone
    end = first_step + early_steps * paced_step + left + work.exporting
    return Timeline(extraction, end - work.planning, max(end, extraction), "train" if idle else None, idle, hands_over)


def _rolling(work: Work, take_turns: bool) -> Timeline:
    """The window ties the two together, so every epoch goes at the pace of the slower."""
    epochs = work.steps / work.steps_per_epoch
    epoch = work.steps_per_epoch * work.step
    later_filling = work.rolling_share * work.filling
    parts = [(work.filling, min(epochs, 1)), (later_filling, max(epochs - 1, 0))]
    filling = sum(seconds * count for seconds, count in parts)
    training = work.steps * work.step
    both = filling + training if take_turns else sum(max(seconds, epoch) * count for seconds, count in parts)
    last_step = _first_step(work) + both
    total = last_step + work.exporting
    if take_turns:
        return Timeline(last_step, total - work.planning, total, None)
    waiting = "train" if filling > training else "extract"
    return Timeline(last_step, total - work.planning, total, waiting, idle=both - min(filling, training))


def _first_step(work: Work) -> float:
    return work.planning + max(work.preparing, work.launching) + work.warming
