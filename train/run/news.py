"""What a run posts in its bulletin, for `dflash status` and the report."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from dflash_pipeline.common.status import News, WorkerNews, note_error, posting, reporting
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.common.workers.heartbeats import Watchdog
from dflash_pipeline.train.data.extractor import WAITING_FOR_EXTRACTION

from .folder import BULLETIN, may_write


class RunBulletin:
    """It stays silent if a user's file has the bulletin's name."""

    def __init__(self, out: Path) -> None:
        self.store = FolderStore(str(out))
        self.is_free = may_write(out / BULLETIN)

    def reporting(self) -> AbstractContextManager[None]:
        return reporting(self.store, BULLETIN) if self.is_free else nullcontext()

    def posting(self, news: Callable[[], News]) -> AbstractContextManager[None]:
        return posting(self.store, BULLETIN, news) if self.is_free else nullcontext()

    def note_error(self, text: str) -> None:
        if self.is_free:
            note_error(self.store, BULLETIN, text)


class TrainingNews:
    """The loop keeps `steps_done` up to date, and the bulletin's thread calls this."""

    def __init__(self, watchdog: Watchdog, steps_done: int, steps: int) -> None:
        self.watchdog = watchdog
        self.steps_done = steps_done
        self.steps = steps

    def __call__(self) -> News:
        view = self.watchdog.view()
        workers = [WorkerNews(rank, seen.activity, seen.heard) for rank, seen in enumerate(view.ranks)]
        return News(self.steps_done, self.steps, workers, view.moved, view.patience)


def waiting_news(patience: float) -> News:
    """Before the caches are planned, when the run has no length yet."""
    now = time.time()
    return News(0, 0, [WorkerNews(0, WAITING_FOR_EXTRACTION, now)], now, patience)
