"""What a cache says about itself. It is an attribute of the zarr group, and is stored twice."""

import json
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.storage.store import Store, read_whole

from .codecs import CODECS, EXACT, Codec, FeatureShape
from .damage import damage_error
from .entries import EntryFormat
from .index import SampleIndex
from .keys import ROOT, TRAINING, VALIDATION
from .ledger import Record
from .shard import Shard

FORMAT_VERSION = 1
ATTRIBUTE = "dflash_cache"


@dataclass(frozen=True)
class Manifest:
    target: str  # as the user named it
    target_config: dict[str, Any]  # the text model's
    tied_head: bool
    fingerprints: dict[str, str]  # of the target, data, template and vocabulary, and of a borrowed calibration
    settings: dict[str, Any]
    codec: str
    layers: list[int]
    top_k: int
    mask_token: int
    shard_tokens: dict[str, int]  # by array
    validation_samples: int
    sources: list[str]
    counts: dict[str, int]
    files: dict[str, Record]  # those that planning wrote
    version: int = FORMAT_VERSION

    @property
    def feature_shape(self) -> FeatureShape:
        return FeatureShape(len(self.layers), self.target_config["hidden_size"])

    @property
    def entry_format(self) -> EntryFormat:
        return EntryFormat(self.top_k)

    @property
    def borrows_calibration(self) -> bool:
        """Whether it came from another cache, through --like."""
        return "calibration" in self.fingerprints

    def codec_of(self, array: str = TRAINING) -> Codec:
        """Held-out samples are exact, so that validation sees the features that serving will."""
        return CODECS[self.codec] if array == TRAINING else EXACT

    def entry_bytes(self, array: str) -> int:
        return self.entry_format.features_start + self.codec_of(array).encoded_bytes(self.feature_shape)

    def shards(self, index: SampleIndex) -> list[Shard]:
        """Every shard in the order of filling, the held-out ones first."""
        entry_bytes = {array: self.entry_bytes(array) for array in (VALIDATION, TRAINING)}
        first_samples = np.flatnonzero(index.offsets == 0).tolist()
        shards = []
        for first, stop in pairwise([*first_samples, len(index)]):
            array = VALIDATION if first < self.validation_samples else TRAINING
            shard = Shard(
                array=array,
                number=int(index.shard_numbers[first]),
                samples=range(first, stop),
                tokens=int(index.offsets[stop - 1] + index.lengths[stop - 1]),
                capacity=self.shard_tokens[array],
                entry_bytes=entry_bytes[array],
            )
            shards.append(shard)
        return shards

    def to_bytes(self) -> bytes:
        """The zarr group's metadata file."""
        content = json.loads(json.dumps(asdict(self)))  # as it will be read back, which is what the checksum covers
        attributes = {ATTRIBUTE: content, "xxh3": json_checksum(content)}
        return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def read_manifest(store: Store, key: str = ROOT) -> Manifest | None:
    """None if no cache has been planned there."""
    try:
        attributes = json.loads(read_whole(store, key))["attributes"]
        content = attributes[ATTRIBUTE]
        if content["version"] > FORMAT_VERSION:
            raise UserError(f"{store.url} has cache format {content['version']}. Upgrade dflash-pipeline to read it.")
        if attributes["xxh3"] != json_checksum(content):
            raise ValueError("wrong checksum")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise damage_error(store.url, {key: "not an intact dflash manifest"}) from None
    content["files"] = {name: Record(**record) for name, record in content["files"].items()}
    return Manifest(**content)
