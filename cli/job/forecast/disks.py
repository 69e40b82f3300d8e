"""What a job writes, by file system."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dflash_pipeline.common.cache.codecs import BF16_BYTES
from dflash_pipeline.common.cache.status import cache_status
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.common.target.hub import commit_of, model_folder, weight_files
from dflash_pipeline.train.run.status import run_status

from ..checks import place
from ..room import disk_of
from .outline import JobOutline
from .results import DiskForecast


@dataclass(frozen=True)
class _Part:
    name: str
    path: str
    bytes: int
    written: int  # of those, by earlier commands


def disk_forecasts(outline: JobOutline) -> list[DiskForecast]:
    by_disk: dict[int | str, list[_Part]] = {}
    for part in _parts(outline):
        by_disk.setdefault(disk_of(part.path), []).append(part)
    return [_forecast(parts) for parts in by_disk.values()]


def _forecast(parts: list[_Part]) -> DiskForecast:
    sizes = {part.name: part.bytes for part in parts}
    if "://" in parts[0].path:
        return DiskForecast(path=parts[0].path, bytes=sum(sizes.values()), parts=sizes, room_bytes=None)
    room = files.free_bytes(Path(parts[0].path)) + sum(part.written for part in parts)
    shared_folder = os.path.commonpath([part.path for part in parts])
    return DiskForecast(path=shared_folder, bytes=sum(sizes.values()), parts=sizes, room_bytes=room)


def _parts(outline: JobOutline) -> list[_Part]:
    job = outline.job
    cache_written = 0
    run_written = 0
    with suppress(UserError):
        cache_written = cache_status(open_store(job.extract.cache)).bytes
    with suppress(UserError):
        run_written = run_status(Path(job.train.out)).bytes
    parts = [
        _Part("cache", place(job.extract.cache), outline.cache.plan.size, cache_written),
        _Part("run", place(job.train.out), outline.run.folder_bytes, run_written),
    ]
    if job.regenerate:
        found = files.stat_of(Path(job.regenerate.out))
        written = found.st_size if found else 0
        size = outline.answers.tally.bytes if outline.answers else written
        parts.append(_Part("answers", place(job.regenerate.out), size, written))
    target = outline.cache.request.target
    folder = model_folder(target, weights=False)
    if commit_of(target) and not weight_files(folder):
        parts.append(_Part("target", place(folder), BF16_BYTES * outline.target.weights, 0))
    return parts
