"""Writing a cache, in an order that leaves it sound after a crash at any point."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from dflash_pipeline.common.storage.files import Bytes
from dflash_pipeline.common.storage.store import Store

from .keys import ROOT, ROOT_COPY
from .ledger import Ledger, Record, ShardNotes
from .manifest import Manifest


class PlannedFile(NamedTuple):
    key: str
    data: bytes


def write_plan(store: Store, manifest: Manifest, files: Iterable[PlannedFile]) -> Manifest:
    """Returns the manifest with the files' records. It is written last, so a cache exists only once it is whole."""
    records = {}
    for file in files:
        store.write(file.key, [file.data])
        records[file.key] = Record.of([file.data])
    manifest = replace(manifest, files=records).with_identity()
    write_manifest(store, manifest)
    return manifest


def write_manifest(store: Store, manifest: Manifest) -> None:
    data = manifest.to_bytes()
    store.write(ROOT, [data])
    store.write(ROOT_COPY, [data])


def write_recorded(ledger: Ledger, key: str, parts: Sequence[Bytes], notes: ShardNotes | None = None) -> None:
    """Writes one of the files that workers fill in, and then its record."""
    with ThreadPoolExecutor(1) as pool:
        record = pool.submit(Record.of, parts)  # the checksum is taken while the disk is busy
        ledger.store.write(key, parts)
    ledger.add(key, record.result(), notes)
