"""Whether a folder is fit to hold a cache or a run: its room, its write speed and its locks."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dflash_pipeline.common.console import human_size
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files

from .finding import Finding, failed

PIECE_BYTES = 32 << 20
MOST_BYTES = 1 << 30
MOST_SHARE_OF_ROOM = 0.1  # a job may be filling the same disk
WRITING_SECONDS = 3


def probe_folder(folder: Path) -> dict[str, Finding]:
    """A folder that is yet to be made is judged by the one that it would be made in. Nothing is left behind."""
    probes: dict[str, Callable[[Path], Finding]] = {"room": _room, "writing": _writing, "locks": _locks}
    findings = {}
    for name, probe in probes.items():
        try:
            findings[name] = probe(files.nearest_existing(folder))
        except (OSError, UserError) as error:
            findings[name] = failed(str(folder), error)
    return findings


def _room(folder: Path) -> Finding:
    free = files.free_bytes(folder)
    return Finding(free > 0, f"{human_size(free)} free in {folder}")


def _writing(folder: Path) -> Finding:
    most = min(MOST_BYTES, int(files.free_bytes(folder) * MOST_SHARE_OF_ROOM))
    piece = os.urandom(max(min(PIECE_BYTES, most), 1))  # which no file system can compress
    with tempfile.TemporaryFile(dir=folder) as file:  # it has no name, so even a kill leaves nothing
        began = time.perf_counter()
        seconds = 0.0
        while file.tell() < max(most, 1) and seconds < WRITING_SECONDS:
            file.write(piece)
            file.flush()
            os.fsync(file.fileno())
            seconds = time.perf_counter() - began
        written = file.tell()
    return Finding(True, f"{human_size(int(written / seconds))} a second with fsync, over {human_size(written)}")


def _locks(folder: Path) -> Finding:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".dflash-doctor-") as file:
        path = Path(file.name)
        with files.locked(path, f"{path} is locked already."):
            keeps_others_out = files.is_locked(path)
    if keeps_others_out:
        return Finding(True, "work on this machine")
    return Finding(False, "FAILED: a lock keeps nobody out. Mount the file system with flock.")
