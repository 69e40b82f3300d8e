"""Which files of a cache count. A file counts once it has a record, which is written after it.

The records of the plan's files are in the manifest. Each file that a worker fills in gets a small file of its own.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import checksum
from dflash_pipeline.common.storage.files import Bytes
from dflash_pipeline.common.storage.store import Store, read_whole

from .damage import damage_error
from .keys import RECORDS, record_key


@dataclass(frozen=True)
class Record:
    size: int
    xxh3: str

    @classmethod
    def of(cls, parts: Sequence[Bytes]) -> "Record":
        return cls(sum(len(part) for part in parts), checksum(parts))


@dataclass(frozen=True)
class ShardNotes:
    """What a shard's record says besides its size and checksum."""

    supervised: int  # tokens
    agreed: int  # those of them that are the target's first choice
    calibration: str  # the checksum of the one that encoded it


class Ledger:
    def __init__(self, store: Store, planned: Mapping[str, Record]) -> None:
        self.store = store
        self.planned = planned
        self._seen_done = set(planned)

    def is_done(self, key: str) -> bool:
        if key not in self._seen_done and self.store.exists(record_key(key)):
            self._seen_done.add(key)
        return key in self._seen_done

    def require_done(self, key: str) -> None:
        if not self.is_done(key):
            raise UserError(
                f"The cache {self.store.url} is unfinished: {key} is not filled. Run its `dflash extract` again."
            )

    def unfinished(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that the workers have yet to record, from one listing."""
        present = self.store.sizes(RECORDS)
        return [key for key in keys if record_key(key) not in present]

    def record(self, key: str) -> Record:
        if key in self.planned:
            return self.planned[key]
        return Record(*self._read(key, "size", "xxh3"))

    def shard_notes(self, key: str) -> ShardNotes:
        return ShardNotes(*self._read(key, "supervised", "agreed", "calibration"))

    def add(self, key: str, record: Record, notes: ShardNotes | None = None) -> None:
        content = asdict(record)
        if notes:
            content |= asdict(notes)
        self.store.write(record_key(key), [json.dumps(content).encode()])

    def withdraw(self, key: str) -> None:
        """Makes a damaged file count as unfinished, so that a worker writes it again."""
        self.store.delete(record_key(key))
        self._seen_done.discard(key)

    def _read(self, key: str, *names: str) -> list:
        self.require_done(key)
        try:
            content = json.loads(read_whole(self.store, record_key(key)))
            return [content[name] for name in names]
        except (ValueError, TypeError, KeyError):
            raise damage_error(self.store.url, {record_key(key): "unreadable"}) from None
