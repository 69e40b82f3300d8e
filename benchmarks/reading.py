"""Shuffled reads of a cache's samples, checksums included, against bare preadv of the same bytes."""

import os
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import click
import numpy as np
from shapes import ragged_lengths, report

from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape
from dflash_pipeline.common.cache.entry_fields import features_start
from dflash_pipeline.common.cache.shard import CHUNK_ENTRIES, CRC_BYTES, Shard, in_whole_chunks
from dflash_pipeline.common.storage.folder import FolderStore

SHARDS = 4
SAMPLES_IN_A_SHARD = 26
ROUNDS = 5
ENTRY_BYTES = features_start(top_k=32) + CODECS["q8"].encoded_bytes(FeatureShape(5, 5120))


def evict(paths: Iterable[Path]) -> None:
    """Drops files from the page cache, as a cache far larger than memory would be."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@click.command(help=__doc__)
@click.argument("folder")
def main(folder: str) -> None:
    store = FolderStore(folder)
    rng = np.random.default_rng(0)
    samples = []
    for number, lengths in enumerate(ragged_lengths(SHARDS * SAMPLES_IN_A_SHARD).reshape(SHARDS, -1)):
        entries = in_whole_chunks(int(lengths.sum()))
        shard = Shard("features", number, range(0), entries, entries, ENTRY_BYTES)
        store.write(
            shard.key,
            shard.file_parts(np.frombuffer(rng.bytes(entries * ENTRY_BYTES), np.uint8), bytes(shard.stamp_bytes)),
        )
        samples += [(shard, int(start), int(length)) for start, length in zip(np.cumsum(lengths) - lengths, lengths)]
    samples = [samples[n] for n in rng.permutation(len(samples))]
    buffer = np.ones((4096, ENTRY_BYTES), np.uint8)
    used = sum(length for _, _, length in samples) * ENTRY_BYTES

    def ours() -> None:
        for shard, start, length in samples:
            shard.read(store, start, buffer[:length])

    def bare() -> None:
        for shard, start, length in samples:
            with (store.root / shard.key).open("rb") as file:
                os.preadv(file.fileno(), [buffer[:length]], start * ENTRY_BYTES + start // CHUNK_ENTRIES * CRC_BYTES)

    for cold in (True, False):
        rates: dict = {ours: [], bare: []}
        for read in (ours, bare) * ROUNDS:
            evict(store.root.glob("features/c/*/0") if cold else [])
            began = time.perf_counter()
            read()
            rates[read].append(used / (time.perf_counter() - began) / 1e9)
        mine, theirs = map(statistics.median, rates.values())
        report(source="disk" if cold else "page cache", gb_per_second=mine, preadv=theirs, share=mine / theirs)
    with mock.patch("os.preadv", wraps=os.preadv) as calls:
        ours()
    report(bytes_read_per_byte_used=sum(part.nbytes for call in calls.call_args_list for part in call.args[1]) / used)


if __name__ == "__main__":
    main()
