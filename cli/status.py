"""`dflash status`: how caches and runs are going. Nothing on the way imports torch, so that a look is quick."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from dflash_pipeline.common.cache import keys
from dflash_pipeline.common.cache.status import cache_status
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.status import Status
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.common.storage.retries import impatient
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.train.run.checkpoints import CHECKPOINTS
from dflash_pipeline.train.run.folder import LOCK
from dflash_pipeline.train.run.run_file import RUN_FILE
from dflash_pipeline.train.run.status import run_status


@dataclass(frozen=True)
class Overview:
    statuses: list[Status]  # in the order of the paths
    unreadable: dict[str, str]  # for each path that has no status, the reason


def status(paths: Location | Sequence[Location]) -> Overview:
    """Looks at caches and runs, and changes nothing. A path that is neither does not hide the others."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    statuses = []
    unreadable = {}
    for location in paths:
        path = os.fspath(location)
        try:
            with impatient():
                statuses.append(_status_at(path))
        except UserError as error:
            unreadable[path] = str(error)
    return Overview(statuses, unreadable)


def _status_at(path: str) -> Status:
    if "://" not in path and files.is_file(os.path.expanduser(path)):
        raise UserError(f"{path} is a file. Give the folder of a cache or a run.")
    store = open_store(path)
    if store.exists(keys.LOCK) or store.exists(keys.ROOT_COPY):
        return cache_status(store)
    if not isinstance(store, FolderStore):
        raise UserError(f"There is no cache at {path}. Check the bucket's name and the prefix.")
    if any(files.exists(store.root / name) for name in (RUN_FILE, LOCK, CHECKPOINTS)):
        return run_status(store.root)
    if not files.exists(store.root):
        raise UserError(f"{path} does not exist.")
    raise UserError(f"{path} is neither a cache nor a run. Give the --cache of `extract`, or the --out of `train`.")
