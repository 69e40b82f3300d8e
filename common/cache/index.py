"""Where each sample is in the cache, and where it came from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# The format's names for the fields below. The last is there only under --keep-context.
STORED_COLUMNS = ("length", "shard", "row", "source", "line", "read")
TOKEN_CHUNK = 1 << 22  # tokens in each file of the arrays input_ids and loss_mask


@dataclass(frozen=True)
class SampleIndex:
    """Each field is int64 [samples]. Held-out samples come first."""

    lengths: np.ndarray  # the tokens that have an entry
    shard_numbers: np.ndarray  # counted from 0 among the held-out samples, and from 0 again among the others
    offsets: np.ndarray  # the sample's first entry within its shard
    sources: np.ndarray  # places in the manifest's list
    lines: np.ndarray
    whole_lengths: np.ndarray | None = None  # if some tokens have none

    def __len__(self) -> int:
        return len(self.lengths)

    @classmethod
    def from_table(cls, table: np.ndarray, has_whole_lengths: bool) -> "SampleIndex":
        columns = len(STORED_COLUMNS) if has_whole_lengths else len(STORED_COLUMNS) - 1
        return cls(*table.reshape(-1, columns).T)

    def table(self) -> np.ndarray:
        columns = [self.lengths, self.shard_numbers, self.offsets, self.sources, self.lines, self.whole_lengths]
        return np.column_stack([column for column in columns if column is not None])

    @property
    def read_lengths(self) -> np.ndarray:
        """The tokens that the target reads, and the plan holds."""
        return self.lengths if self.whole_lengths is None else self.whole_lengths

    def read_lengths_of(self, samples: range) -> np.ndarray:
        return self.read_lengths[samples.start : samples.stop]

    def lengths_of(self, samples: range) -> np.ndarray:
        return self.lengths[samples.start : samples.stop]

    @cached_property
    def token_starts(self) -> np.ndarray:
        """[samples + 1]: where each sample begins among the tokens of all, and where the last ends."""
        return np.concatenate([[0], np.cumsum(self.read_lengths)])

    @cached_property
    def shard_places(self) -> np.ndarray:
        """Each sample's shard, counted through both arrays."""
        return np.cumsum(self.offsets == 0) - 1
