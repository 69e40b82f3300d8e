"""A store in a folder, on a local or a network disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

from dflash_pipeline.common.errors import UserError

from . import files
from .files import Bytes
from .open_file import FileVersion, OpenFile


class FolderStore:
    def __init__(self, path: str | Path) -> None:
        self.root = Path(path).expanduser().absolute()
        self.url = str(self.root)
        if files.is_file(self.root):
            raise UserError(f"{path} is a file, and a cache is a folder.")

    def stream(self, key: str) -> Iterator[Bytes]:
        return files.stream(self.root / key)

    def read_into(self, key: str, offset: int, groups: Sequence[Sequence[Bytes]]) -> Iterator[FileVersion]:
        path = f"{self.url}/{key}"
        with files.reading(path), closing(OpenFile(path)) as file:
            for group in groups:
                offset += file.fill(group, offset)
                yield file.version

    def write(self, key: str, parts: Iterable[Bytes]) -> None:
        files.write_atomic(self.root / key, list(parts))

    def exists(self, key: str) -> bool:
        return files.is_file(self.root / key)

    def delete(self, key: str) -> None:
        files.delete(self.root / key)

    def discard(self, key: str) -> None:
        path = self.root / key
        files.delete(path)
        files.delete_partials(path)
        with suppress(OSError):
            path.parent.rmdir()

    def sizes(self, folder: str = "") -> dict[str, int]:
        prefix = f"{folder}/" if folder else ""
        return {prefix + name: size for name, size in files.sizes_below(self.root / folder).items()}

    def names(self, folder: str) -> set[str]:
        return set(files.names_in(self.root / folder))

    def free_bytes(self) -> int:
        return files.free_bytes(self.root)

    def lock(self, key: str, busy: str) -> AbstractContextManager[None]:
        return files.locked(self.root / key, busy)

    def is_locked(self, key: str) -> bool:
        return files.is_locked(self.root / key)
