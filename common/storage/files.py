"""Local files that survive a crash: atomic writes and locks, and advice when the disk fails."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dflash_pipeline.common.errors import UserError

PARTIAL = ".partial"
READ_BYTES = 8 << 20
Bytes = Any  # bytes, or a contiguous uint8 array, which is written without a copy


def stream(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(READ_BYTES):
            yield piece


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Tells a file that cannot be read just now, which may be sound, from one that is missing."""
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror or error}. Put that right and run the same command again."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full or read-only disk into advice."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Put that right and run the same command again."
        ) from error


def write_atomic(path: Path, parts: Iterable[Bytes]) -> None:
    """After a crash at any point, `path` is either as it was or complete."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def replace_folder(finished: Path, path: Path) -> None:
    """Puts a finished folder at `path`. A crash leaves the old folder, the new one or none, never a mixture."""
    old = path.with_name(f"{path.name}.old{PARTIAL}")
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        path.rename(old)
    finished.rename(path)
    sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Holds a lock that the system drops when the process dies. Raises the message `busy` if it is taken."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(busy) from None
        except OSError as error:
            raise UserError(f"Cannot lock {path}: {error.strerror}. Mount the file system with flock.") from error
        yield
