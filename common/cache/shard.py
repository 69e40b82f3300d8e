"""Shard files of a zarr v3 byte array, read and written directly because zarr's own reader is too slow.

A file is its chunks in order, each followed by its CRC-32C, and then a table of the chunks with its own CRC-32C. Chunks
past the last entry are left out, so a shard that is not full takes no extra room.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import google_crc32c
import numpy as np

from dflash_pipeline.common.storage.files import Bytes
from dflash_pipeline.common.storage.store import Store

from .damage import damage_error, wrong_size

CHUNK_ENTRIES = 32
CRC_BYTES = 4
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
    def size(self) -> int:
        table_bytes = self.capacity // CHUNK_ENTRIES * CHUNK_PLACE.itemsize
        return self.stored_entries // CHUNK_ENTRIES * self.stride + table_bytes + CRC_BYTES

    def file_parts(self, entries: np.ndarray) -> list[Bytes]:
        """The file's content, mostly as views of `entries`, which is uint8 [stored_entries, entry_bytes]."""
        chunks = entries.reshape(-1, self.chunk_bytes)
        table = np.full(self.capacity // CHUNK_ENTRIES, ABSENT, CHUNK_PLACE)
        table["offset"][: len(chunks)] = np.arange(len(chunks)) * self.stride
        table["size"][: len(chunks)] = self.stride
        parts: list[Bytes] = []
        for piece in (*chunks, table.view(np.uint8)):
            parts.append(piece)
            parts.append(google_crc32c.value(piece).to_bytes(CRC_BYTES, "little"))
        return parts

    def read(self, store: Store, first_entry: int, out: np.ndarray) -> None:
        """Reads entries straight into `out`, which is uint8 [entries, entry_bytes]."""
        try:
            fault = self._read_checked(store, first_entry, out.reshape(-1))
        except FileNotFoundError:
            fault = "missing"
        if fault:
            raise damage_error(store.url, {self.key: fault})

    def _read_checked(self, store: Store, first_entry: int, out: np.ndarray) -> str | None:
        """Each chunk is checked while it is still in the processor's cache, and the disk reads ahead meanwhile."""
        first_chunk, unwanted_entries = divmod(first_entry, CHUNK_ENTRIES)
        starts = range(-unwanted_entries * self.entry_bytes, len(out), self.chunk_bytes)
        landings = [self._landing(start, out) for start in starts]
        crcs = np.empty((len(landings), CRC_BYTES), np.uint8)
        buffers = [(landing.memory, crc) for landing, crc in zip(landings, crcs)]
        versions = store.read_into(self.key, first_chunk * self.stride, buffers)
        expected_size = self.size
        for version, landing, crc in zip(versions, landings, crcs.view("<u4")[:, 0]):
            if version.size != expected_size:
                return wrong_size(version.size, expected_size)
            if google_crc32c.value(landing.memory) != crc:
                return "wrong checksum"
            if landing.is_scratch:
                begin = max(landing.start, 0)
                end = min(landing.start + self.chunk_bytes, len(out))
                out[begin:end] = landing.memory[begin - landing.start : end - landing.start]
        return None

    def _landing(self, start: int, out: np.ndarray) -> _Landing:
        if start >= 0 and start + self.chunk_bytes <= len(out):
            return _Landing(start, out[start : start + self.chunk_bytes], is_scratch=False)
        return _Landing(start, np.empty(self.chunk_bytes, np.uint8), is_scratch=True)
