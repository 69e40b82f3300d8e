"""Local files: reads that never take an error for absence, writes that survive a crash, and locks.

Errors that may pass are retried, and then raised as `Unreachable`. Only FileNotFoundError means that a file is absent.
"""

import fcntl
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import tenacity

from dflash_pipeline.common.errors import Unreachable, UserError

from .open_file import OpenFile
from .retries import retried

PARTIAL = ".partial"
READ_BYTES = 8 << 20
LOCK_ATTEMPTS = 10  # `is_locked` holds a lock for an instant, which must not turn a command away
LOCK_WAIT_SECONDS = 0.02
SYSTEM_FOLDER = "lost+found"  # at the top of a disk, and closed to all but root
Bytes = Any  # bytes, or a contiguous uint8 array, which is written without a copy


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Tells a file that cannot be read just now, which may be sound, from one that is missing."""
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise _unreachable("read", path, error) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full or read-only disk into advice."""
    try:
        yield
    except OSError as error:
        raise _unreachable("write", path, error) from error


def _unreachable(verb: str, path: Path | str, error: OSError) -> Unreachable:
    return Unreachable(
        f"Cannot {verb} {path}: {error.strerror or error}. Put that right and run the same command again."
    )


# Looking and reading


def stat_of(path: Path | str) -> os.stat_result | None:
    """None if nothing is there. A link that leads nowhere is an error, since its disk may only be unmounted."""
    try:
        return retried(lambda: os.stat(path))
    except FileNotFoundError:
        _refuse_broken_link(path)
        return None
    except OSError as error:
        raise _unreachable("read", path, error) from error


def _refuse_broken_link(path: Path | str) -> None:
    if os.path.islink(path):
        raise Unreachable(
            f"{path} is a link to {os.readlink(path)}, which is not there. Restore that, or delete the link."
        )


def exists(path: Path | str) -> bool:
    return stat_of(path) is not None


def is_file(path: Path | str) -> bool:
    found = stat_of(path)
    return found is not None and stat.S_ISREG(found.st_mode)


def is_folder(path: Path | str) -> bool:
    found = stat_of(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def names_in(folder: Path | str) -> list[str]:
    """In order. A folder that is not there has none."""
    with suppress(FileNotFoundError), reading(folder):
        return sorted(retried(lambda: os.listdir(folder)))
    _refuse_broken_link(folder)
    return []


def sizes_below(folder: Path | str) -> dict[str, int]:
    """The size of every file at any depth, by its path from `folder`."""
    sizes: dict[str, int] = {}
    for name in names_in(folder):
        path = f"{folder}/{name}"
        found = stat_of(path)
        if found is None or name == SYSTEM_FOLDER:  # a running command may have just renamed it
            continue
        if stat.S_ISDIR(found.st_mode):
            sizes |= {f"{name}/{inner}": size for inner, size in sizes_below(path).items()}
        else:
            sizes[name] = found.st_size
    return sizes


def nearest_existing(path: Path) -> Path:
    """The path itself, or the folder below which it would be made."""
    path = path.absolute()
    return next(place for place in (path, *path.parents) if exists(place))


def free_bytes(path: Path) -> int:
    nearest = nearest_existing(path)
    with reading(nearest):
        return retried(lambda: shutil.disk_usage(nearest).free)


def read_file(path: Path) -> bytes:
    with reading(path):
        return retried(path.read_bytes)


def stream(path: Path) -> Iterator[Bytes]:
    """The file's bytes in pieces. After an error it goes on from where it was."""
    with reading(path), closing(OpenFile(path)) as file:
        opened = file.version
        for offset in range(0, opened.size, READ_BYTES):
            # A bytearray would be zeroed under the GIL, and so slow training while a checkpoint is checksummed.
            piece = np.empty(min(READ_BYTES, opened.size - offset), np.uint8).data
            file.fill([piece], offset)
            if file.version != opened:
                raise Unreachable(f"{path} changed while it was being read. Run the same command again.")
            yield piece


# Writing


def sync(path: Path) -> None:
    """This is never retried alone. After a failure the system drops the unwritten data, and a second call succeeds."""
    descriptor = retried(lambda: os.open(path, os.O_RDONLY))
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, parts: Iterable[Bytes]) -> None:
    """After a crash at any point, `path` is either as it was or complete.

    A retry writes the whole file anew, so only a list or tuple of parts is retried. An iterator would be spent.
    """
    with writing(path):
        retried(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        if isinstance(parts, Sequence):
            retried(lambda: _write_once(path, parts))
        else:
            _write_once(path, parts)


def _write_once(path: Path, parts: Iterable[Bytes]) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        sync(partial)
        partial.replace(path)
    except BaseException:
        with suppress(Unreachable):  # the first error is the one to tell
            delete(partial)
        raise
    sync(path.parent)


def delete(path: Path) -> None:
    """Of a file, which need not be there."""
    with writing(path):
        retried(lambda: path.unlink(missing_ok=True))


def delete_folder(path: Path) -> None:
    """With all that it holds. It need not be there."""

    def delete_what_is_left() -> None:
        if exists(path):
            shutil.rmtree(path)

    with writing(path):
        retried(delete_what_is_left)


def delete_partials(path: Path) -> None:
    """Deletes what killed writes of this one file have left beside it."""
    for name in names_in(path.parent):
        if re.fullmatch(rf"{re.escape(path.name)}\.[0-9a-f]{{32}}{re.escape(PARTIAL)}", name):
            delete(path.with_name(name))


def rename(source: Path, path: Path) -> None:
    """A network disk may report an error for a rename that it has carried out, so a retry looks first."""

    def rename_unless_done() -> None:
        if exists(source) or not exists(path):
            source.replace(path)

    with writing(path):
        retried(rename_unless_done)


def replace_folder(finished: Path, path: Path) -> None:
    """Puts a finished folder at `path`. A crash leaves the old folder, the new one or none, never a mixture."""
    old = path.with_name(f"{path.name}.old{PARTIAL}")
    if exists(path):
        delete_folder(old)
        rename(path, old)
    try:
        rename(finished, path)
    except Unreachable:
        with suppress(Unreachable):
            rename(old, path)
        raise
    with writing(path):
        sync(path.parent)
    with suppress(Unreachable):  # it only takes room
        delete_folder(old)


# Locks


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Holds a lock that the system drops when the process dies. Raises the message `busy` if it is taken."""
    with writing(path):
        retried(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        file = retried(lambda: path.open("a"))
    until_taken = tenacity.Retrying(
        retry=tenacity.retry_if_not_result(bool),
        wait=tenacity.wait_fixed(LOCK_WAIT_SECONDS),
        stop=tenacity.stop_after_attempt(LOCK_ATTEMPTS),
        retry_error_callback=lambda _: False,
    )
    with file:
        if not until_taken(_try_lock, file, fcntl.LOCK_EX):
            raise UserError(busy)
        yield


def is_locked(path: Path) -> bool:
    """Whether a live process holds the lock. It changes nothing, and needs no right to write."""
    with suppress(FileNotFoundError), reading(path), retried(lambda: path.open("rb")) as file:
        return not _try_lock(file, fcntl.LOCK_SH)
    return False


def _try_lock(file: IO, kind: int) -> bool:
    def attempt() -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return True
        return False

    try:
        return retried(attempt)
    except OSError as error:
        raise Unreachable(f"Cannot lock {file.name}: {error.strerror}. Mount the file system with flock.") from error
