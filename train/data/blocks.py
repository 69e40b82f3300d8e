"""Where a pack's blocks stand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Part(NamedTuple):
    """A long pack with many supervised tokens is taken several times, each time with other anchors to draw from."""

    number: int = 0
    of: int = 1


WHOLE = Part()


class Blocks(NamedTuple):
    """Each field is int64 [blocks]. Places count the pack's tokens."""

    anchors: Tensor  # the place of the token that the block starts from
    starts: Tensor  # the place of the first token of its sample
    following: Tensor  # how many supervised tokens come straight after the anchor. A block of padding has none.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Blocks":
        return Blocks(*map(change, self))

    def padded_to(self, count: int) -> "Blocks":
        return self.map(lambda field: F.pad(field, (0, count - len(field))))


def draw_blocks(mask: np.ndarray, positions: np.ndarray, count: int, seed: Sequence[int], part: Part = WHOLE) -> Blocks:
    """Up to `count` anchors, evenly from the supervised tokens that another one follows.

    A sample's first token is never supervised, so no span of supervised tokens reaches into the next sample.
    """
    eligible = np.flatnonzero(mask[:-1] & mask[1:])[part.number :: part.of]
    anchors = np.sort(np.random.default_rng(seed).choice(eligible, min(count, len(eligible)), replace=False))
    unsupervised = np.flatnonzero(~np.append(mask, False))
    span_ends = unsupervised[np.searchsorted(unsupervised, anchors)]
    return Blocks(
        anchors=torch.from_numpy(anchors),
        starts=torch.from_numpy(anchors - positions[anchors]),
        following=torch.from_numpy(span_ends - anchors - 1),
    )
