"""The bulletin: a small file in which a command says how it is going. Its times are Unix times."""

import json
from dataclasses import asdict, dataclass

from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.storage.store import Store, read_whole

PERIOD_SECONDS = 2.0  # from one bulletin to the next


@dataclass(frozen=True)
class WorkerNews:
    rank: int
    activity: str
    heard: float  # when its last heartbeat came


@dataclass(frozen=True)
class News:
    done: int  # including what earlier commands did
    total: int
    workers: list[WorkerNews]
    moved: float  # when the job last made progress
    patience: float  # for how many seconds it may stand still


@dataclass(frozen=True)
class Bulletin:
    started: float = 0  # when the latest command did
    news: News | None = None
    posted: float | None = None  # None unless more news is due
    rate: float | None = None  # in units a second
    error: str | None = None  # the last one, which may be an earlier command's
    failed: float | None = None  # when that error came

    @property
    def has_own_error(self) -> bool:
        """Whether the error is the latest command's."""
        return self.failed is not None and self.failed >= self.started


def write_bulletin(store: Store, key: str, bulletin: Bulletin) -> None:
    content = asdict(bulletin)
    store.write(key, [json.dumps(content | {"xxh3": json_checksum(content)}, indent=1).encode()])


def read_bulletin(store: Store, key: str) -> Bulletin | None:
    """None if there is none or it is damaged. No result depends on it."""
    try:
        content = json.loads(read_whole(store, key))
        if content.pop("xxh3") != json_checksum(content):
            return None
        if news := content["news"]:
            workers = [WorkerNews(**worker) for worker in news["workers"]]
            content["news"] = News(**news | {"workers": workers})
        return Bulletin(**content)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
