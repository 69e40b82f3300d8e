"""Reading a feature cache, and recording its files. Nothing is returned that has not passed its checksum."""

import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numcodecs import Blosc
from torch import Tensor

from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.checksums import checksum, json_checksum
from dflash_pipeline.common.storage.store import Store, open_store, read_whole

from . import manifest as layout
from .encoding import Codec
from .entries import row_tokens, token_words
from .manifest import CALIBRATION, COMMON_FILES, LENGTH, ROW, TRAINING, Manifest, record_key
from .shard import Shard, wrong_size

READERS = 8
NAMED_FILES = 20


class DamagedCache(UserError):
    """Files that were recorded as complete are missing or changed."""


def damage_error(url: str, faults: dict[str, str]) -> DamagedCache:
    lines = [f"  {key}: {fault}" for key, fault in list(faults.items())[:NAMED_FILES]]
    more = [f"  and {len(faults) - NAMED_FILES:,} more"] if len(faults) > NAMED_FILES else []
    remedy = "Run its `dflash extract` command again with --verify, which rebuilds only what is damaged."
    return DamagedCache("\n".join([f"The cache {url} is damaged:", *lines, *more, remedy]))


def file_record(parts: Sequence[Any]) -> dict[str, Any]:
    return {"size": sum(len(part) for part in parts), "xxh3": checksum(parts)}


def read_manifest(store: Store, key: str = layout.ROOT) -> Manifest | None:
    """None if no cache has been planned there."""
    try:
        attributes = json.loads(read_whole(store, key))["attributes"]
        content = attributes[layout.ATTRIBUTE]
        if content["version"] > layout.FORMAT_VERSION:
            raise UserError(
                f"{store.url} has cache format {content['version']}. Upgrade dflash-pipeline to read_whole it."
            )
        if attributes["xxh3"] != json_checksum(content):
            raise ValueError("wrong checksum")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise damage_error(store.url, {key: "not an intact dflash manifest"}) from None
    return Manifest(**content)


@dataclass(frozen=True)
class CachedSample:
    input_ids: Tensor  # [tokens]
    loss_mask: Tensor  # [tokens]
    features: Tensor  # [tokens, taps × hidden], float32


class FeatureCache:
    """The samples of a cache, held-out ones first. `open`, `len`, indexing and iteration are the public part."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest, self.url = store, manifest, store.url
        self._chunk = lru_cache(4)(self._read_chunk)
        self._cpu_codec = lru_cache(2)(lambda array: self.codec(torch.device("cpu"), array))
        self._seen_done: set[str] = set()

    @classmethod
    def open(cls, url: Location) -> "FeatureCache":
        store = open_store(url)
        if (manifest := read_manifest(store)) is not None:
            return cls(store, manifest)
        if store.exists(layout.ROOT_COPY):
            raise damage_error(store.url, {layout.ROOT: "missing"})
        if store.exists(layout.LOCK):
            raise UserError(f"The cache {url} is unfinished: its `dflash extract` has not got through planning.")
        raise UserError(f"There is no cache at {url}. `dflash extract` makes one.")

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, sample: int) -> CachedSample:
        sample = range(len(self))[sample]
        shard = self.shard_of(sample)
        rows = np.empty((self.index[sample, LENGTH], shard.row_bytes), np.uint8)
        self.read_rows(sample, rows)
        input_ids, loss_mask = map(torch.from_numpy, row_tokens(rows))
        features = self._cpu_codec(shard.array).decode(self.manifest.layout.encoded(torch.from_numpy(rows)))
        return CachedSample(input_ids, loss_mask, features)

    def __iter__(self) -> Iterator[CachedSample]:
        return (self[sample] for sample in range(len(self)))

    # The plan

    @cached_property
    def index(self) -> np.ndarray:
        """int64 [samples, INDEX_COLUMNS]"""
        return self._read_chunk("index/c/0/0", "<i8").reshape(-1, len(layout.INDEX_COLUMNS))

    @cached_property
    def shards(self) -> list[Shard]:
        return self.manifest.shards(self.index)

    @cached_property
    def _shard_numbers(self) -> np.ndarray:
        return np.cumsum(self.index[:, ROW] == 0) - 1

    @cached_property
    def _token_starts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.index[:, LENGTH])])

    def shard_of(self, sample: int) -> Shard:
        return self.shards[self._shard_numbers[sample]]

    def planned_words(self, samples: range) -> np.ndarray:
        """The token words of consecutive samples, which exist before their features do."""
        start, stop, size = self._token_starts[samples.start], self._token_starts[samples.stop], layout.TOKEN_CHUNK
        parts = []
        for chunk in range(start // size, (stop - 1) // size + 1):
            part = slice(max(start - chunk * size, 0), stop - chunk * size)
            ids, mask = self._chunk(f"input_ids/c/{chunk}", "<i4"), self._chunk(f"loss_mask/c/{chunk}", "?")
            parts.append(token_words(ids[part], mask[part]))
        return np.concatenate(parts)

    def _read_chunk(self, key: str, dtype: str) -> np.ndarray:
        return np.frombuffer(Blosc().decode(self.read(key)), dtype)

    # What the workers fill in

    def read_rows(self, sample: int, out: np.ndarray) -> None:
        shard = self.shard_of(sample)
        self._require_done(shard.key)
        if fault := shard.read(self.store, int(self.index[sample, ROW]), out):
            raise damage_error(self.url, {shard.key: fault})

    def tensors(self, key: str) -> dict[str, Tensor]:
        return safetensors.torch.load(self.read(key))

    def codec(self, device: torch.device, array: str = TRAINING) -> Codec:
        name = self.manifest.codec_of(array)
        tensors = {} if name == "bf16" else self.tensors(CALIBRATION)
        return Codec(name, len(self.manifest.layers), self.manifest.hidden, tensors, device)

    # Files and their records

    def put(self, key: str, parts: Sequence[Any], **notes: Any) -> None:
        """Writes a file and then its record. A file without a record does not count."""
        with ThreadPoolExecutor(1) as pool:
            record = pool.submit(file_record, parts)
            self.store.write(key, parts)
        self.store.write(record_key(key), [json.dumps(record.result() | notes).encode()])

    def is_done(self, key: str) -> bool:
        if key not in self._seen_done and (key in self.manifest.files or self.store.exists(record_key(key))):
            self._seen_done.add(key)
        return key in self._seen_done

    def _require_done(self, key: str) -> None:
        if not self.is_done(key):
            raise UserError(f"The cache {self.url} is unfinished: {key} is not filled. Run its `dflash extract` again.")

    def record(self, key: str) -> dict[str, Any]:
        self._require_done(key)
        try:
            record = self.manifest.files.get(key) or json.loads(read_whole(self.store, record_key(key)))
            if not {"size", "xxh3"} <= set(record):
                raise ValueError("incomplete")
        except (ValueError, TypeError):
            raise damage_error(self.url, {record_key(key): "unreadable"}) from None
        return record

    def read(self, key: str) -> bytes:
        record = self.record(key)
        try:
            data = read_whole(self.store, key)
        except FileNotFoundError:
            raise damage_error(self.url, {key: "missing"}) from None
        if file_record([data])["xxh3"] != record["xxh3"]:
            raise damage_error(self.url, {key: "wrong checksum"})
        return data

    def unfinished(self) -> list[str]:
        """The files that the workers have yet to record."""
        records = self.store.sizes(layout.DONE)
        keys = [*COMMON_FILES, *(shard.key for shard in self.shards)]
        return [key for key in keys if record_key(key) not in records]

    def plan_faults(self, deep: bool) -> dict[str, str]:
        """As `faults`, for the files that planning wrote."""
        return self._faults(self.manifest.files, {}, deep)

    def faults(self, deep: bool) -> dict[str, str]:
        """What is wrong with each filled file. Sizes are always checked; `deep` reads every byte."""
        sizes, unfinished = {shard.key: shard.size for shard in self.shards}, set(self.unfinished())
        return self._faults([key for key in (*COMMON_FILES, *sizes) if key not in unfinished], sizes, deep)

    def _faults(self, keys: Iterable[str], known_sizes: dict[str, int], deep: bool) -> dict[str, str]:
        keys, faults = list(keys), {}
        folders = {key.rpartition("/")[0] if key.startswith("meta/") else key.partition("/")[0] for key in keys}
        sizes = {key: size for folder in folders for key, size in self.store.sizes(folder).items()}

        def fault(key: str) -> str | None:
            try:
                if key not in sizes:
                    return "missing"
                if sizes[key] != (expected := known_sizes.get(key) or self.record(key)["size"]):
                    return wrong_size(sizes[key], expected)
                return (
                    "wrong checksum" if deep and checksum(self.store.stream(key)) != self.record(key)["xxh3"] else None
                )
            except (DamagedCache, OSError):
                return "it or its record is unreadable"

        with (
            ThreadPoolExecutor(READERS) as pool,
            show_progress("Verifying", len(keys), "files", visible=deep) as progress,
        ):
            for done, (key, found) in enumerate(zip(keys, (pool.map if deep else map)(fault, keys)), 1):
                if found:
                    faults[key] = found
                if deep:
                    progress.update(done)
        return faults
