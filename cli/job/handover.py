"""Whether to restart training on more devices, once extraction has freed its own."""

import math

from dflash_pipeline.common.status import News

from .layout import Layout

RESTART_SECONDS = 120.0  # at the 27B shape: a save, the imports, loading, a warm-up and reading the checkpoint
TIMED_STEPS = 3


def saved_share(layout: Layout, batch_packs: int) -> float:
    """Of a step's time. A step lasts as long as its busiest device's packs."""
    now = math.ceil(batch_packs / len(layout.train))
    then = math.ceil(batch_packs / len(layout.train_alone))
    return 1 - then / now


def restart_pays(seconds_left: float, share: float) -> bool:
    return seconds_left * share > RESTART_SECONDS


class Pace:
    """Training's pace from now on. The bulletin's own rate includes the waits for extraction, which are over."""

    def __init__(self) -> None:
        self._first: News | None = None
        self._done: int | None = None

    def seconds_left(self, news: News | None) -> float | None:
        """None until it has seen a few steps. The clock starts at the first progress, so warm-up does not count."""
        if news is None or not news.total:
            return None
        has_advanced = self._done is not None and news.done > self._done
        self._done = news.done
        if not has_advanced:
            return None
        self._first = self._first or news
        steps = news.done - self._first.done
        if steps < TIMED_STEPS:
            return None
        return (news.moved - self._first.moved) / steps * (news.total - news.done)
