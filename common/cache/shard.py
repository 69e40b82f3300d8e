"""Shard files of a zarr v3 byte array, read and written directly because zarr's own reader is too slow.

A file is its chunks in order, each followed by its CRC-32C, then the index and the index's CRC-32C. Chunks past the
last row are left out, so a shard that is not full takes no extra room.
"""

from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from dflash_pipeline.common.storage.store import Store

CHUNK_ROWS = 32
CRC_BYTES = 4
ABSENT = 2**64 - 1  # zarr's index entry for a chunk that is not stored


def whole_chunks(rows: int) -> int:
    return -(-rows // CHUNK_ROWS) * CHUNK_ROWS


@dataclass(frozen=True)
class Shard:
    array: str
    number: int
    samples: range  # positions in the cache's index
    rows: int
    capacity: int
    row_bytes: int

    @property
    def key(self) -> str:
        return f"{self.array}/c/{self.number}/0"

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_ROWS * self.row_bytes

    @property
    def size(self) -> int:
        chunks = whole_chunks(self.rows) // CHUNK_ROWS
        return chunks * (self.chunk_bytes + CRC_BYTES) + self.capacity // CHUNK_ROWS * 16 + CRC_BYTES

    def file_parts(self, rows: np.ndarray) -> list[Any]:
        """The file's content as views of `rows`, which is uint8 [whole_chunks(self.rows), row_bytes]."""
        chunks = rows.reshape(-1, self.chunk_bytes)
        index = np.full((self.capacity // CHUNK_ROWS, 2), ABSENT, "<u8")
        index[: len(chunks), 0] = np.arange(len(chunks)) * (self.chunk_bytes + CRC_BYTES)
        index[: len(chunks), 1] = self.chunk_bytes + CRC_BYTES
        pieces = (*chunks, index.reshape(-1).view(np.uint8))
        return [part for piece in pieces for part in (piece, _crc(piece).to_bytes(CRC_BYTES, "little"))]

    def read(self, store: Store, start: int, out: np.ndarray) -> str | None:
        """Reads rows from `start` straight into `out` [rows, row_bytes]. Returns what is wrong with them, if any."""
        first, lead = divmod(start, CHUNK_ROWS)
        flat = out.reshape(-1)
        # Where each chunk begins in `flat`. The first and the last may stick out, and those go to scratch memory.
        begins = range(-lead * self.row_bytes, len(flat), self.chunk_bytes)
        inside = range(len(flat) - self.chunk_bytes + 1)
        chunks = [
            flat[at : at + self.chunk_bytes] if at in inside else np.empty(self.chunk_bytes, np.uint8) for at in begins
        ]
        crcs = np.empty((len(chunks), CRC_BYTES), np.uint8)
        sizes = store.read_into(self.key, first * (self.chunk_bytes + CRC_BYTES), list(zip(chunks, crcs)))
        try:  # Each chunk is checked while it is still in the processor's cache, and the disk reads ahead.
            for size, at, chunk, crc in zip(sizes, begins, chunks, crcs.view("<u4")):
                if size != self.size:
                    return wrong_size(size, self.size)
                if _crc(chunk) != crc[0]:
                    return "wrong checksum"
                if at not in inside:
                    flat[max(at, 0) : at + self.chunk_bytes] = chunk[max(-at, 0) : len(flat) - at]
        except FileNotFoundError:
            return "missing"
        except OSError as error:
            return f"unreadable ({error.strerror})"
        return None


def wrong_size(found: int, expected: int) -> str:
    return f"{'truncated' if found < expected else 'too long'} ({found:,} bytes instead of {expected:,})"


def _crc(data: Any) -> int:
    return google_crc32c.value(data)
