"""What a cache says about itself, and where its files are. docs/cache-format.md is the specification."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .encoding import encoded_bytes
from .entries import RowLayout
from .shard import Shard

FORMAT_VERSION = 1
ATTRIBUTE = "dflash_cache"
ROOT, ROOT_COPY, LOCK, DONE = "zarr.json", "meta/root.json", "meta/lock", "meta/done"
CALIBRATION, FROZEN = "meta/calibration.safetensors", "meta/frozen.safetensors"
CALIBRATION_COPY = "meta/calibration-copy.safetensors"  # no shard decodes without it, and a GPU may not repeat it
COMMON_FILES = (FROZEN, CALIBRATION_COPY, CALIBRATION)  # in the order of writing
TARGET_FILES, REJECTED = "meta/target", "meta/rejected.jsonl"
TRAINING, VALIDATION = "features", "validation"
INDEX_COLUMNS = ("length", "shard", "row", "source", "line")
LENGTH, SHARD, ROW, SOURCE, LINE = range(len(INDEX_COLUMNS))
TOKEN_CHUNK = 1 << 22


@dataclass(frozen=True)
class Manifest:
    target: str  # as the user named it
    target_config: dict[str, Any]  # the text model's
    tied_head: bool
    fingerprints: dict[str, str]
    settings: dict[str, Any]
    codec: str
    layers: list[int]
    top_k: int
    mask_token: int
    shard_tokens: dict[str, int]  # by array
    validation_samples: int
    sources: list[str]
    counts: dict[str, int]
    files: dict[str, dict[str, Any]]  # size and checksum of each file of the plan
    version: int = FORMAT_VERSION

    @property
    def hidden(self) -> int:
        return self.target_config["hidden_size"]

    @property
    def layout(self) -> RowLayout:
        return RowLayout(self.top_k)

    def codec_of(self, array: str) -> str:
        return self.codec if array == TRAINING else "bf16"

    def row_bytes(self, array: str) -> int:
        return self.layout.features_at + encoded_bytes(self.codec_of(array), len(self.layers), self.hidden)

    def shards(self, index: np.ndarray) -> list[Shard]:
        """Every shard in the order of filling, validation first."""
        firsts = np.flatnonzero(index[:, ROW] == 0).tolist()
        shards = []
        for first, stop in zip(firsts, [*firsts[1:], len(index)]):
            array = VALIDATION if first < self.validation_samples else TRAINING
            number, rows = int(index[first, SHARD]), int(index[stop - 1, ROW] + index[stop - 1, LENGTH])
            shards.append(
                Shard(array, number, range(first, stop), rows, self.shard_tokens[array], self.row_bytes(array))
            )
        return shards


def record_key(key: str) -> str:
    """The file whose existence says that `key` is complete."""
    return f"{DONE}/{key.replace('/', '.')}.json"
