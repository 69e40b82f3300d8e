"""Which samples are held out. Whole groups are, so that all answers to one prompt stay on the same side."""

import math
from dataclasses import dataclass

import numpy as np

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.prompts import prompt_keys
from dflash_pipeline.common.errors import UserError


@dataclass(frozen=True)
class Sibling:
    """The keys of the prompts on each side of the cache that --like names. The new cache must agree with it."""

    held_out: np.ndarray
    trained_on: np.ndarray

    @classmethod
    def of(cls, cache: FeatureCache) -> "Sibling":
        trained_on = prompt_keys(cache, cache.training_samples)
        return cls(np.setdiff1d(prompt_keys(cache, cache.held_out_samples), trained_on), trained_on)


NO_SIBLING = Sibling(np.empty(0, np.uint64), np.empty(0, np.uint64))


def choose_held_out(samples: np.ndarray, share: float, most_tokens: int, sibling: Sibling) -> np.ndarray:
    """bool [samples]. It takes the groups with the lowest hashes, so neither the seed nor the rows' order matters."""
    groups, group_of_sample = np.unique(samples["group"], return_inverse=True)
    tokens_of_group = np.bincount(group_of_sample, samples["length"])

    def groups_with(prompts: np.ndarray) -> np.ndarray:
        return np.bincount(group_of_sample, np.isin(samples["prompt"], prompts)) > 0

    chosen = groups_with(sibling.held_out)
    if chosen.all():
        raise UserError(
            "The cache that --like names holds out every prompt of this data, which leaves none to train on."
        )
    wanted = min(math.ceil(share * len(groups)), len(groups) - 1)  # one is always left to train on
    candidates = np.flatnonzero(~chosen & ~groups_with(sibling.trained_on))
    room = most_tokens - tokens_of_group[chosen].sum()
    for group in candidates[: max(wanted - chosen.sum(), 0)]:
        if tokens_of_group[group] <= room:
            chosen[group] = True
            room -= tokens_of_group[group]
    return chosen[group_of_sample]
