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

from dflash_pipeline.common.cache.encoding import encoded_bytes
from dflash_pipeline.common.cache.entries import RowLayout
from dflash_pipeline.common.cache.shard import CHUNK_ROWS, CRC_BYTES, Shard, whole_chunks
from dflash_pipeline.common.storage.folder import FolderStore

SHARDS, SAMPLES_IN_A_SHARD, ROUNDS = 4, 26, 5
ROW_BYTES = RowLayout(32).features_at + encoded_bytes("q8", 5, 5120)


def evict(paths: Iterable[Path]) -> None:
    """Drops files from the page cache, as a cache far larger than memory would be."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@click.command(help=__doc__)
@click.argument("folder")
def main(folder: str) -> None:
    store, rng, samples = FolderStore(folder), np.random.default_rng(0), []
    for number, lengths in enumerate(ragged_lengths(SHARDS * SAMPLES_IN_A_SHARD).reshape(SHARDS, -1)):
        rows = whole_chunks(int(lengths.sum()))
        shard = Shard("features", number, range(0), rows, rows, ROW_BYTES)
        store.write(shard.key, shard.file_parts(np.frombuffer(rng.bytes(rows * ROW_BYTES), np.uint8)))
        samples += [(shard, int(start), int(length)) for start, length in zip(np.cumsum(lengths) - lengths, lengths)]
    samples = [samples[n] for n in rng.permutation(len(samples))]
    buffer, used = np.ones((4096, ROW_BYTES), np.uint8), sum(length for _, _, length in samples) * ROW_BYTES

    def ours() -> None:
        for shard, start, length in samples:
            if fault := shard.read(store, start, buffer[:length]):
                raise RuntimeError(fault)

    def bare() -> None:
        for shard, start, length in samples:
            with (store.root / shard.key).open("rb") as file:
                os.preadv(file.fileno(), [buffer[:length]], start * ROW_BYTES + start // CHUNK_ROWS * CRC_BYTES)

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
