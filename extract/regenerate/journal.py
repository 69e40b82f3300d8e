"""The output of `regenerate`: a JSON Lines file that several processes append to, and that a kill cannot spoil."""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.files import write_atomic, writing


def append(path: Path, number: int, row: dict[str, Any]) -> None:
    with writing(path), path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        try:
            data = memoryview((json.dumps({"row": number} | row) + "\n").encode())
            while data:
                data = data[os.write(file.fileno(), data) :]
        except OSError:
            file.truncate(size)
            raise


def recover(path: Path) -> dict[int, int]:
    """Where each finished row starts, by its number. Leaves the file in order and without the traces of a kill."""
    offsets, intact = _scan(path)
    if intact and list(offsets) == sorted(offsets):
        return offsets

    def lines() -> Iterator[bytes]:
        with path.open("rb") as file:
            for number in sorted(offsets):
                file.seek(offsets[number])
                yield file.readline()

    write_atomic(path, lines())
    return _scan(path)[0]


def _scan(path: Path) -> tuple[dict[int, int], bool]:
    offsets, at, intact = dict[int, int](), 0, True
    with path.open("rb") as file:
        for line in file:
            try:
                number = json.loads(line)["row"] if line.endswith(b"\n") else None
            except ValueError:
                number = None
            except (KeyError, TypeError):
                raise UserError(
                    f"{path} has rows that `dflash regenerate` did not write. Choose a new --out."
                ) from None
            if number is None or number in offsets:
                intact = False
            else:
                offsets[number] = at
            at += len(line)
    return offsets, intact
