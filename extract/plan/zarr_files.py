"""Writes a plan into the store as a zarr group. The root comes last, so a cache exists only once it is whole."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from dflash_pipeline.common.cache import manifest as layout
from dflash_pipeline.common.cache.entries import split_words
from dflash_pipeline.common.cache.manifest import Manifest
from dflash_pipeline.common.cache.reader import file_record
from dflash_pipeline.common.cache.shard import CHUNK_ROWS
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.storage.store import Store

from .placement import Plan


def plan_files(plan: Plan, words: Iterator[np.ndarray]) -> Iterator[tuple[str, bytes]]:
    """Each file's key and content. zarr encodes them in memory, so that the store can write them durably."""
    encoded: dict[str, Any] = {}
    root = zarr.create_group(MemoryStore(encoded))
    del encoded[layout.ROOT]

    def drain() -> Iterator[tuple[str, bytes]]:
        yield from ((key, encoded.pop(key).to_bytes()) for key in sorted(encoded) if key != layout.ROOT)

    def compressed(name: str, shape: tuple[int, ...], chunks: tuple[int, ...], dtype: str, **more: Any) -> Any:
        codec = BloscCodec(cname="zstd", clevel=3, shuffle="shuffle", typesize=np.dtype(dtype).itemsize)
        config: Any = {"write_empty_chunks": True}
        return root.create_array(
            name, shape=shape, chunks=chunks, dtype=dtype, compressors=codec, config=config, **more
        )

    root.create_group("meta")
    shards = plan.manifest.shards(plan.index)
    for array, capacity in plan.manifest.shard_tokens.items():
        rows, width = capacity * sum(shard.array == array for shard in shards), plan.manifest.row_bytes(array)
        shapes: dict[str, Any] = {"shape": (rows, width), "shards": (capacity, width), "chunks": (CHUNK_ROWS, width)}
        root.create_array(array, dtype="uint8", compressors=Crc32cCodec(), **shapes)
    columns = {"columns": list(layout.INDEX_COLUMNS)}
    compressed("index", plan.index.shape, plan.index.shape, "int64", attributes=columns)[:] = plan.index
    total = int(plan.index[:, layout.LENGTH].sum())
    size = min(total, layout.TOKEN_CHUNK)
    arrays = compressed("input_ids", (total,), (size,), "int32"), compressed("loss_mask", (total,), (size,), "bool")
    for number, chunk in enumerate(_rechunk(words, size)):
        for target, values in zip(arrays, split_words(chunk)):
            target[number * size : number * size + len(chunk)] = values
        yield from drain()


def write_plan(store: Store, manifest: Manifest, files: Iterator[tuple[str, bytes]]) -> Manifest:
    records = {}
    for key, data in files:
        store.write(key, [data])
        records[key] = file_record([data])
    manifest = replace(manifest, files=records)
    write_root(store, manifest)
    return manifest


def write_root(store: Store, manifest: Manifest) -> None:
    content = json.loads(json.dumps(asdict(manifest)))
    attributes = {layout.ATTRIBUTE: content, "xxh3": json_checksum(content)}
    data = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()
    store.write(layout.ROOT, [data])
    store.write(layout.ROOT_COPY, [data])


def _rechunk(parts: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    held, count = [], 0
    for part in parts:
        held.append(part)
        count += len(part)
        while count >= size:
            joined = np.concatenate(held)
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield np.concatenate(held)
