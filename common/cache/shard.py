"""Shard files of a zarr v3 byte array, read and written directly because zarr's own reader is too slow.

A file is its chunks in order, each followed by its CRC-32C, then a stamp that says whose shard it is, and then a table
of the chunks with its own CRC-32C. Chunks past the last entry are left out, so a shard that is not full takes no extra
room. zarr finds the chunks through the table, and never sees the stamp.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import google_crc32c
import numpy as np

from dflash_pipeline.common.storage.files import Bytes
from dflash_pipeline.common.storage.open_file import FileVersion
from dflash_pipeline.common.storage.store import Store

from .damage import DamagedCache, damage_error, wrong_size

CHUNK_ENTRIES = 32
CRC_BYTES = 4
STAMP_BYTES = 64
CHUNK_PLACE = np.dtype([("offset", "<u8"), ("size", "<u8")])  # a line of the table
ABSENT = 2**64 - 1  # as both, for a chunk that is not stored


def in_whole_chunks(entries: int) -> int:
    return math.ceil(entries / CHUNK_ENTRIES) * CHUNK_ENTRIES


class _Landing(NamedTuple):
    """Where a chunk is read to."""

    start: int  # in the caller's buffer. It is negative if the chunk begins before what the caller wants.
    memory: np.ndarray
    is_scratch: bool  # a chunk that sticks out of that buffer has memory of its own


@dataclass(frozen=True)
class Shard:
    array: str
    number: int
    samples: range  # places in the cache's index
    tokens: int
    capacity: int  # in tokens
    entry_bytes: int
    stamp_bytes: int = STAMP_BYTES  # 0 in format 1

    @property
    def key(self) -> str:
        return f"{self.array}/c/{self.number}/0"

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_ENTRIES * self.entry_bytes

    @property
    def stride(self) -> int:
        """From one chunk to the next in the file."""
        return self.chunk_bytes + CRC_BYTES

    @property
    def stored_entries(self) -> int:
        """With the zeros that fill up the last chunk."""
        return in_whole_chunks(self.tokens)

    @property
    def trailer_start(self) -> int:
        """Where the chunks end."""
        return self.stored_entries // CHUNK_ENTRIES * self.stride

    @property
    def size(self) -> int:
        table_bytes = self.capacity // CHUNK_ENTRIES * CHUNK_PLACE.itemsize
        return self.trailer_start + self.stamp_bytes + table_bytes + CRC_BYTES

    def file_parts(self, entries: np.ndarray, stamp: bytes) -> list[Bytes]:
        """The file's content, mostly as views of `entries`, which is uint8 [stored_entries, entry_bytes]."""
        parts: list[Bytes] = []
        for chunk in entries.reshape(-1, self.chunk_bytes):
            parts.append(chunk)
            parts.append(_crc(chunk))
        return [*parts, self.trailer(stamp)]

    def trailer(self, stamp: bytes) -> bytes:
        """All that follows the chunks."""
        chunks = self.stored_entries // CHUNK_ENTRIES
        table = np.full(self.capacity // CHUNK_ENTRIES, ABSENT, CHUNK_PLACE)
        table["offset"][:chunks] = np.arange(chunks) * self.stride
        table["size"][:chunks] = self.stride
        return stamp + table.tobytes() + _crc(table.tobytes())

    def read_trailer(self, store: Store, count: int) -> tuple[bytes, FileVersion]:
        """Its first `count` bytes."""
        found = np.zeros(count, np.uint8)
        (version,) = self._read_into(store, self.trailer_start, [[found]])
        return found.tobytes(), version

    def read(self, store: Store, first_entry: int, out: np.ndarray) -> FileVersion:
        """Reads entries straight into `out`, which is uint8 [entries, entry_bytes]."""
        try:
            return self._read_checked(store, first_entry, out.reshape(-1))
        except DamagedCache:  # bits may have flipped on their way here, and not on the disk
            return self._read_checked(store, first_entry, out.reshape(-1))

    def _read_checked(self, store: Store, first_entry: int, out: np.ndarray) -> FileVersion:
        """Each chunk is checked while it is still in the processor's cache, and the disk reads ahead meanwhile."""
        first_chunk, unwanted_entries = divmod(first_entry, CHUNK_ENTRIES)
        starts = range(-unwanted_entries * self.entry_bytes, len(out), self.chunk_bytes)
        landings = [self._landing(start, out) for start in starts]
        crcs = np.empty((len(landings), CRC_BYTES), np.uint8)
        buffers = [(landing.memory, crc) for landing, crc in zip(landings, crcs)]
        versions = self._read_into(store, first_chunk * self.stride, buffers)
        for landing, crc in zip(landings, crcs):
            version = next(versions)  # which fills the two
            if _crc(landing.memory) != crc.tobytes():
                raise damage_error(store.url, {self.key: "wrong checksum"})
            if landing.is_scratch:
                begin = max(landing.start, 0)
                end = min(landing.start + self.chunk_bytes, len(out))
                out[begin:end] = landing.memory[begin - landing.start : end - landing.start]
        return version

    def _read_into(self, store: Store, offset: int, groups: Sequence[Sequence[Bytes]]) -> Iterator[FileVersion]:
        """As the store's, from a file that is there and has the right size."""
        expected_size = self.size
        try:
            for version in store.read_into(self.key, offset, groups):
                if version.size != expected_size:
                    raise damage_error(store.url, {self.key: wrong_size(version.size, expected_size)})
                yield version
        except FileNotFoundError:
            raise damage_error(store.url, {self.key: "missing"}) from None

    def _landing(self, start: int, out: np.ndarray) -> _Landing:
        if start >= 0 and start + self.chunk_bytes <= len(out):
            return _Landing(start, out[start : start + self.chunk_bytes], is_scratch=False)
        return _Landing(start, np.empty(self.chunk_bytes, np.uint8), is_scratch=True)


def _crc(data: Bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(CRC_BYTES, "little")
