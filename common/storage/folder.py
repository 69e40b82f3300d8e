"""A store in a folder, on a local or a network disk."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from dflash_pipeline.common.errors import UserError

from . import files
from .files import Bytes


class FolderStore:
    def __init__(self, path: str) -> None:
        self.root = Path(path).expanduser().absolute()
        self.url = str(self.root)
        if self.root.is_file():
            raise UserError(f"{path} is a file, and a cache is a folder.")

    def stream(self, key: str) -> Iterator[bytes]:
        return files.stream(self.root / key)

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[Bytes]]) -> Iterator[int]:
        descriptor = os.open(f"{self.url}/{key}", os.O_RDONLY)
        try:
            size = os.fstat(descriptor).st_size
            for group in groups:
                offset += os.preadv(descriptor, group, offset)
                yield size
        finally:
            os.close(descriptor)

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        files.write_atomic(self.root / key, parts)

    def exists(self, key: str) -> bool:
        with files.reading(self.root / key):
            return (self.root / key).is_file()

    def delete(self, key: str) -> None:
        with files.writing(self.root / key):
            (self.root / key).unlink(missing_ok=True)

    def sizes(self, folder: str = "") -> dict[str, int]:
        found = {}
        for parent, _, names in os.walk(self.root / folder, followlinks=True):
            for name in names:
                path = f"{parent}/{name}"
                key = path.removeprefix(f"{self.url}/")
                with suppress(FileNotFoundError):  # a running extraction has just renamed it
                    found[key] = os.stat(path).st_size
        return found

    def free_bytes(self) -> int:
        nearest_existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        return shutil.disk_usage(nearest_existing).free

    def lock(self, key: str, busy: str) -> AbstractContextManager[None]:
        return files.locked(self.root / key, busy)
