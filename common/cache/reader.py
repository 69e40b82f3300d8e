"""Reading a feature cache. Nothing is returned that has not passed its checksum."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numcodecs import Blosc
from torch import Tensor

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.checksums import checksum
from dflash_pipeline.common.storage.store import Store, open_store, read_whole
from dflash_pipeline.common.tokens import Tokens

from . import keys
from .codecs import EXACT
from .damage import damage_error
from .encoding import BandEncoding, Calibration, Encoding, ExactEncoding
from .entries import tokens_of
from .frozen import FrozenWeights
from .index import TOKEN_CHUNK, SampleIndex
from .ledger import Ledger
from .manifest import Manifest, read_manifest
from .shard import Shard

CPU = torch.device("cpu")


@dataclass(frozen=True)
class CachedSample:
    input_ids: Tensor  # [tokens]
    loss_mask: Tensor  # [tokens]
    features: Tensor  # [tokens, taps × hidden], float32


class Origin(NamedTuple):
    """The row of the data that a sample was made from."""

    source: str
    line: int


class FeatureCache:
    """The samples of a cache, held-out ones first. `open`, `len`, indexing, iteration and pickling are public."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store = store
        self.url = store.url
        self.manifest = manifest
        self.ledger = Ledger(store, manifest.files)
        self._token_chunk = lru_cache(2)(self._read_token_chunk)
        self._cpu_encoding = lru_cache(2)(lambda array: self.encoding(CPU, array))

    @classmethod
    def open(cls, url: Location) -> "FeatureCache":
        store = open_store(url)
        if manifest := read_manifest(store):
            return cls(store, manifest)
        if store.exists(keys.ROOT_COPY):
            raise damage_error(store.url, {keys.ROOT: "missing"})
        if store.exists(keys.LOCK):
            raise UserError(f"The cache {url} is unfinished: its `dflash extract` has not got through planning.")
        raise UserError(f"There is no cache at {url}. `dflash extract` makes one.")

    def __reduce__(self) -> tuple[type, tuple[Store, Manifest]]:
        return type(self), (self.store, self.manifest)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, sample: int) -> CachedSample:
        sample = range(len(self))[sample]  # which counts back from the end, and raises IndexError, as a list does
        shard = self.shard_of(sample)
        entries = np.empty((self.index.lengths[sample], shard.entry_bytes), np.uint8)
        self.read_entries(sample, entries)
        tokens = tokens_of(entries)
        encoded = self.manifest.entry_format.encoded(torch.from_numpy(entries))
        features = self._cpu_encoding(shard.array).decode(encoded)
        return CachedSample(torch.from_numpy(tokens.ids), torch.from_numpy(tokens.mask), features)

    def __iter__(self) -> Iterator[CachedSample]:
        return (self[sample] for sample in range(len(self)))

    # What planning wrote

    @cached_property
    def index(self) -> SampleIndex:
        return SampleIndex.from_table(self._read_compressed(keys.INDEX, "<i8"))

    @cached_property
    def shards(self) -> list[Shard]:
        return self.manifest.shards(self.index)

    @property
    def held_out_samples(self) -> range:
        return range(self.manifest.validation_samples)

    @property
    def training_samples(self) -> range:
        return range(self.manifest.validation_samples, len(self))

    def shard_of(self, sample: int) -> Shard:
        return self.shards[self.index.shard_places[sample]]

    def origin(self, sample: int) -> Origin:
        return Origin(self.manifest.sources[self.index.sources[sample]], int(self.index.lines[sample]))

    def planned_tokens(self, samples: range) -> Tokens:
        """The tokens of consecutive samples, end to end. They exist before their features do."""
        start = self.index.token_starts[samples.start]
        stop = self.index.token_starts[samples.stop]
        ids = []
        masks = []
        for number in range(start // TOKEN_CHUNK, (stop - 1) // TOKEN_CHUNK + 1):
            chunk = self._token_chunk(number)
            wanted = slice(max(start - number * TOKEN_CHUNK, 0), stop - number * TOKEN_CHUNK)
            ids.append(chunk.ids[wanted])
            masks.append(chunk.mask[wanted])
        return Tokens(np.concatenate(ids, dtype=np.int64), np.concatenate(masks))

    def _read_token_chunk(self, number: int) -> Tokens:
        ids = self._read_compressed(f"input_ids/c/{number}", "<i4")
        return Tokens(ids, self._read_compressed(f"loss_mask/c/{number}", "bool"))

    def _read_compressed(self, key: str, dtype: str) -> np.ndarray:
        return np.frombuffer(Blosc().decode(self.read(key)), dtype)

    # What the workers fill in

    def unfinished(self) -> list[str]:
        """The keys of the files that are still to be filled."""
        return self.ledger.unfinished([*keys.COMMON_FILES, *(shard.key for shard in self.shards)])

    def read_entries(self, sample: int, out: np.ndarray) -> None:
        shard = self.shard_of(sample)
        self.ledger.require_done(shard.key)
        shard.read(self.store, int(self.index.offsets[sample]), out)

    def calibration(self) -> Calibration:
        return Calibration.from_bytes(self.read(keys.CALIBRATION))

    def calibration_checksum(self) -> str:
        return self.ledger.record(keys.CALIBRATION).xxh3

    def frozen_weights(self) -> FrozenWeights:
        return FrozenWeights.from_bytes(self.read(keys.FROZEN))

    def encoding(self, device: torch.device, array: str = keys.TRAINING) -> Encoding:
        codec = self.manifest.codec_of(array)
        if codec is EXACT:
            return ExactEncoding()
        return BandEncoding(codec, self.manifest.feature_shape, self.calibration(), device)

    def read(self, key: str) -> bytes:
        """Any file, whole."""
        record = self.ledger.record(key)
        try:
            data = read_whole(self.store, key)
        except FileNotFoundError:
            raise damage_error(self.url, {key: "missing"}) from None
        if checksum([data]) != record.xxh3:
            raise damage_error(self.url, {key: "wrong checksum"})
        return data
