"""A shard file gives back the entries that went in, or refuses."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_pipeline.common.cache.damage import DamagedCache
from dflash_pipeline.common.cache.shard import CHUNK_ENTRIES, Shard, in_whole_chunks
from dflash_pipeline.common.storage.folder import FolderStore
from support.properties import quick

thorough = settings(quick, max_examples=200)


@dataclass(frozen=True)
class Reading:
    """A shard, and the entries that are wanted of it."""

    shard: Shard
    wanted: range

    def entries(self):
        entries = np.zeros((self.shard.stored_entries, self.shard.entry_bytes), np.uint8)
        filled = entries[: self.shard.tokens]
        filled[:] = np.random.default_rng(0).integers(256, size=filled.shape)
        return entries

    def intact_file(self):
        return bytearray(b"".join(self.shard.file_parts(self.entries(), bytes(self.shard.stamp_bytes))))

    def read_from(self, file, folder):
        path = folder / self.shard.key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file)
        out = np.empty((len(self.wanted), self.shard.entry_bytes), np.uint8)
        self.shard.read(FolderStore(str(folder)), self.wanted.start, out)
        return out


@st.composite
def readings(draw):
    tokens = draw(st.integers(1, 5 * CHUNK_ENTRIES))
    capacity = in_whole_chunks(tokens + draw(st.integers(0, 2 * CHUNK_ENTRIES)))
    shard = Shard("features", 0, range(1), tokens, capacity, entry_bytes=draw(st.integers(1, 70)))
    start = draw(st.integers(0, tokens - 1))
    stop = draw(st.integers(start + 1, tokens))
    return Reading(shard, range(start, stop))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@thorough
@given(readings())
def test_any_range_of_entries_reads_back(folder, reading):
    file = reading.intact_file()
    assert len(file) == reading.shard.size
    assert np.array_equal(reading.read_from(file, folder), reading.entries()[reading.wanted])


@thorough
@given(readings(), st.data())
def test_any_flipped_bit_in_the_chunks_that_are_read_is_refused(folder, reading, data):
    chunk = data.draw(st.sampled_from(reading.wanted)) // CHUNK_ENTRIES
    stride = reading.shard.stride
    byte = chunk * stride + data.draw(st.integers(0, stride - 1))  # its checksum too
    file = reading.intact_file()
    file[byte] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(DamagedCache, match="features/c/0/0: wrong checksum"):
        reading.read_from(file, folder)


@thorough
@given(readings(), st.data())
def test_any_truncation_is_refused(folder, reading, data):
    size = data.draw(st.integers(0, reading.shard.size - 1))
    with pytest.raises(DamagedCache, match="features/c/0/0: truncated"):
        reading.read_from(reading.intact_file()[:size], folder)


@quick
@given(readings(), st.binary(min_size=1))
def test_anything_appended_is_refused(folder, reading, extra):
    with pytest.raises(DamagedCache, match="features/c/0/0: too long"):
        reading.read_from(reading.intact_file() + extra, folder)
