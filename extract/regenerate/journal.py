"""A JSON Lines file of numbered rows that several processes append to, and that a kill cannot spoil."""

import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.files import write_atomic, writing


@dataclass(frozen=True)
class _Scan:
    offsets: dict[int, int]  # where each whole row starts, by its number
    tidy: bool  # whether the rows are in order, and none is torn or doubled


def append(path: Path, number: int, row: dict[str, Any]) -> None:
    unwritten = memoryview((json.dumps({"row": number} | row) + "\n").encode())
    with writing(path), path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size_before = os.fstat(file.fileno()).st_size
        try:
            while unwritten:
                written = os.write(file.fileno(), unwritten)
                unwritten = unwritten[written:]
        except OSError:
            file.truncate(size_before)
            raise


def recover(path: Path) -> set[int]:
    """The numbers of the finished rows. Leaves the file in order and without the traces of a kill."""
    scan = _scan(path)
    if not scan.tidy:
        write_atomic(path, _lines_in_order(path, scan.offsets))
    return set(scan.offsets)


def _lines_in_order(path: Path, offsets: dict[int, int]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for number in sorted(offsets):
            file.seek(offsets[number])
            yield file.readline()


def _scan(path: Path) -> _Scan:
    offsets: dict[int, int] = {}
    offset = 0
    intact = True
    with path.open("rb") as file:
        for line in file:
            number = _row_number(line, path)
            if number is None or number in offsets:
                intact = False
            else:
                offsets[number] = offset
            offset += len(line)
    return _Scan(offsets, tidy=intact and list(offsets) == sorted(offsets))


def _row_number(line: bytes, path: Path) -> int | None:
    """None for a line that a kill has torn."""
    if not line.endswith(b"\n"):
        return None
    try:
        return json.loads(line)["row"]
    except ValueError:
        return None
    except (KeyError, TypeError):
        raise UserError(f"{path} has rows that `dflash regenerate` did not write. Choose a new --out.") from None
